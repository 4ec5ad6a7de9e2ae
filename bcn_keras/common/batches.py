"""Converts between batches and rows. A row is one picture's array, or a dict of its arrays."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bcn_keras.common.parallel import in_lists

Arrays = dict[str, Any]


def stacked(rows: Sequence[Any]) -> Any:
    """Stacks rows into one batch."""
    if isinstance(rows[0], dict):
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    return np.stack(rows)


def in_batches(rows: Iterable[Any], size: int) -> Iterator[Any]:
    """Yields the rows in batches of `size`. The last may be smaller."""
    return map(stacked, in_lists(rows, size))


def unbatched(batch: Any) -> Iterator[Any]:
    """Returns an iterator over the rows of a batch."""
    if isinstance(batch, dict):
        return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
    return iter(batch)


def by_name(inputs: Any) -> Arrays:
    """Returns a model's inputs as a dict. An input that stands alone is named `pixels`."""
    return inputs if isinstance(inputs, dict) else {"pixels": inputs}
