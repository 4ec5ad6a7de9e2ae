"""The columns of ranked labels and scores, which every CSV file of predictions has."""

from collections.abc import Iterable


def ranked_columns(top_k: int) -> list[str]:
    """Returns the headers `label`, `score`, `label_2`, `score_2` and so on, up to `top_k`."""
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    return [f"{column}{suffix}" for suffix in suffixes for column in ("label", "score")]


def ranked_cells(labels: Iterable[str], scores: Iterable[float]) -> list[str | float]:
    """Returns one row's cells under `ranked_columns`: each label, followed by its score."""
    return [cell for pair in zip(labels, map(float, scores), strict=True) for cell in pair]
