"""Between rows, one for each picture, and batches. A row is an array, or a dict of them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

Arrays = dict[str, Any]


def stacked(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    return np.stack(rows)


def in_batches(rows: Iterable[Any], size: int) -> Iterator[Any]:
    """The last may be smaller."""
    rows = iter(rows)
    while batch := list(itertools.islice(rows, size)):
        yield stacked(batch)


def each_row(batch: Any) -> Iterator[Any]:
    if isinstance(batch, dict):
        return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
    return iter(batch)


def by_name(inputs: Any) -> Arrays:
    """A model's inputs. One that stands alone is its `pixels`."""
    return inputs if isinstance(inputs, dict) else {"pixels": inputs}
