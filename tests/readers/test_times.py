"""Dates and times in a column, however they are spelt."""

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.readers.times import read_times


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-05-02T09:15:00+02:00"],
        ["2024:05:02 09:15:00"],
        ["2024/5/2 9:15"],
        ["02-May-2024 09:15:00"],
        ["5/2/2024 9:15 AM", "5/13/2024 9:15 AM"],
        ["02.05.2024 09:15", "13.05.2024 09:15"],
    ],
)
def test_spellings(cells):
    assert f"{read_times(cells)[cells[0]]:%Y-%m-%d %H:%M}" == "2024-05-02 09:15"


def test_what_is_no_whole_date_is_left_out():
    assert read_times(["2024", "2024-05", "09:15:00", "dusk", ""]) == {}


def test_a_date_that_could_be_two_is_asked_about():
    cell = "02/05/2024 09:15"
    with pytest.raises(UserError, match=r"--date_order=dmy +gives 2024-05-02"):
        read_times([cell])
    assert [read_times([cell], order)[cell].month for order in ("dmy", "mdy")] == [5, 2]
