"""Commands that can be pasted into a shell."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bcn_keras.common.shell import command_line
from bcn_keras.readers.questions import format_flag, parse_flags


def test_windows_gets_double_quotes(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    flags = {"workdir": r"C:\runs\a", "images": "D:\\My photos\\", "by": "site,month"}
    assert command_line("count", flags) == (
        r'python -m bcn_keras.count --workdir=C:\runs\a --images="D:\My photos\\" --by="site,month"'
    )


@pytest.mark.parametrize("platform", ["linux", "win32"])
@settings(max_examples=200)
@given(value=st.text("ab \\\"',=é&"))
def test_an_offered_flag_is_read_back_as_it_was_meant(platform, value):
    with mock.patch("sys.platform", platform):
        line = f"{format_flag('data', value)} {format_flag('label_column', value)}"
        assert parse_flags(line) == {"data": value, "label_column": value}
