"""The columns of ranked labels and scores, which every CSV file of predictions has."""

from collections.abc import Iterable


def ranked_columns(top_k: int) -> list[str]:
    suffixes = ["", *(f"_{place}" for place in range(2, top_k + 1))]
    return [f"{column}{suffix}" for suffix in suffixes for column in ("label", "score")]


def ranked_cells(labels: Iterable[str], scores: Iterable[float]) -> list[str | float]:
    """What stands under `ranked_columns`."""
    return [cell for pair in zip(labels, map(float, scores), strict=True) for cell in pair]
