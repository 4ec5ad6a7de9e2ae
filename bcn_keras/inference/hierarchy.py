"""The probability of an answer's parents, which is the sum over the classes below each."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

NO_PARENT = -1


class Hierarchy:
    """A parent of every class would say nothing, and is left out.

    Attributes:
        names: Each parent's. Namesakes are told apart by their own parents.
        ancestors: (classes, levels): each class's parents from the nearest up, then `NO_PARENT`.
    """

    def __init__(self, lineages: Sequence[Sequence[str]]) -> None:
        chains = [[(*each[:n],) for n in range(len(each), 0, -1)] for each in lineages]
        sizes = Counter(node for chain in chains for node in chain)
        numbers = {node: i for i, node in enumerate(n for n in sizes if sizes[n] < len(chains))}
        namesakes = Counter(node[-1] for node in numbers)
        self.names = ["/".join(node) if namesakes[node[-1]] > 1 else node[-1] for node in numbers]
        rows = [[numbers[node] for node in chain if node in numbers] for chain in chains]
        levels = max(map(len, rows), default=0)
        self.ancestors = np.array([row + [NO_PARENT] * (levels - len(row)) for row in rows], int)

    def parent(self, label: int, level: int) -> str | None:
        return None if level == NO_PARENT else self.names[self.ancestors[label, level]]

    def scores(self, probabilities: np.ndarray) -> np.ndarray:
        """Those of the best class's `ancestors`, from one picture's. `NO_PARENT` scores 0."""
        own = self.ancestors[probabilities.argmax()]
        weights = np.repeat(probabilities, len(own))
        totals = np.bincount(self.ancestors.ravel() - NO_PARENT, weights)
        return np.where(own == NO_PARENT, 0.0, totals[own - NO_PARENT].clip(max=1))

    def are_right(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(pictures, levels): whether each of an answer's `ancestors` is one of the label's."""
        given, true = self.ancestors[answers], self.ancestors[labels]
        return (given != NO_PARENT) & (given[:, :, None] == true[:, None, :]).any(axis=2)
