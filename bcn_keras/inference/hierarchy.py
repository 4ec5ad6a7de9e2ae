"""The parents of classes. A parent's probability is the sum over the classes below it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import scipy.sparse

NO_PARENT = -1


class Hierarchy:
    """The tree of parents above a run's classes.

    A parent that all the classes share would say nothing, and is left out.

    Args:
        lineages: The names of each class's parents, from the root down.

    Attributes:
        names: Each parent's name. Namesakes are told apart by their whole lineage.
        ancestors: (classes, levels): each class's parents from the nearest up, as indices into
            `names`, padded with `NO_PARENT`.
    """

    def __init__(self, lineages: Sequence[Sequence[str]]) -> None:
        # A node is identified by its path from the root.
        chains = [_paths_from_nearest(lineage) for lineage in lineages]
        classes_below = Counter(node for chain in chains for node in chain)
        nodes = [node for node, count in classes_below.items() if count < len(chains)]

        namesakes = Counter(node[-1] for node in nodes)
        self.names = ["/".join(node) if namesakes[node[-1]] > 1 else node[-1] for node in nodes]

        indices = {node: index for index, node in enumerate(nodes)}
        rows = [[indices[node] for node in chain if node in indices] for chain in chains]
        levels = max(map(len, rows), default=0)
        self.ancestors = np.array([row + [NO_PARENT] * (levels - len(row)) for row in rows], int)

        # (parents, classes), with a one where the class lies below the parent.
        has_parent = self.ancestors != NO_PARENT
        places = self.ancestors[has_parent], np.nonzero(has_parent)[0]
        shape = len(nodes), len(rows)
        self._classes_below = scipy.sparse.csr_array((np.ones(has_parent.sum()), places), shape)

    def parent(self, label: int, level: int) -> str | None:
        """Returns the name of a class's parent at `level`, or `None` for `NO_PARENT`."""
        return None if level == NO_PARENT else self.names[self.ancestors[label, level]]

    def scores(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns the probability of each of the best class's `ancestors`, or 0 for `NO_PARENT`.

        Args:
            probabilities: (pictures, classes).

        Returns:
            (pictures, levels).
        """
        parents = self.ancestors[probabilities.argmax(axis=1)]
        totals = (self._classes_below @ probabilities.T).T
        of_parents = np.take_along_axis(totals, parents, axis=1)
        return np.where(parents == NO_PARENT, 0.0, of_parents.clip(max=1))

    def are_right(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns a mask, (pictures, levels), of the answers' `ancestors` that the labels share."""
        predicted, true = self.ancestors[answers], self.ancestors[labels]
        return (predicted != NO_PARENT) & (predicted[:, :, None] == true[:, None, :]).any(axis=2)


def _paths_from_nearest(lineage: Sequence[str]) -> list[tuple[str, ...]]:
    """Returns the path from the root to each parent in a lineage, the nearest parent's first."""
    return [tuple(lineage[:depth]) for depth in range(len(lineage), 0, -1)]
