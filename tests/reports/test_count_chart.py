"""The chart of `count`."""

import pytest

from bcn_keras.reports.count_chart import count_chart


def row(label, count, site=""):
    return {
        "site": site,
        "label": label,
        "predicted": count,
        "count": count,
        "low": 0,
        "high": count + 1,
    }


@pytest.mark.parametrize("by", [[], ["site"]])
def test_every_class_has_its_number_and_all_bars_have_one_scale(by):
    totals = [row(f"kind {count}", 2 * count) for count in range(90)]
    parts = [row(f"kind {count}", count, site) for site in "ab" for count in range(90)]
    figure = count_chart(totals, parts if by else totals, by, "pictures")
    words = [text.get_text() for axes in figure.axes for text in axes.texts]
    shown = dict(zip(words[::2], words[1::2], strict=True))
    assert all(shown[f"kind {n}"] == f"{2 * n} (0–{2 * n + 1})" for n in range(90))
    assert len(figure.axes) > 1
    assert (
        len({(axes.get_xlim(), round(axes.get_position().width, 6)) for axes in figure.axes}) == 1
    )
