"""Requests are read by TF Serving's rules, and counted before they are parsed."""

import base64
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bcn_keras.server import questions
from bcn_keras.server.questions import MalformedError, TooManyError

PIXELS = {"signature_name": "serving_pixels"}


def parse(request):
    return questions.parse(bytearray(json.dumps(request), "utf-8")).pictures


@given(st.binary(max_size=99))
def test_base64_may_lack_its_padding_and_hold_line_breaks(contents):
    plain, lines = base64.b64encode(contents).decode(), base64.encodebytes(contents).decode()
    texts = plain, plain.rstrip("="), lines, lines.replace("\n", " \r\n")
    assert parse({"instances": [{"b64": text} for text in texts]}) == [contents] * 4


@pytest.mark.parametrize(
    "text", ["QU*JD", "QUJD=", "QUJD====", "QQ=", "Q", "QQ==QQ==", "a-b_", "QUJé", "data:,QUJD"]
)
def test_any_other_base64_is_refused(text):
    with pytest.raises(MalformedError, match="Unable to base64 decode"):
        parse({"instances": [{"b64": text}]})


@given(arrays(np.uint8, st.tuples(*[st.integers(1, 3)] * 3, st.just(3))))
def test_pixels_come_as_rows_or_as_a_column(batch):
    named = [{"pixels": each} for each in batch.tolist()]
    for request in ({"instances": named}, {"inputs": {"pixels": batch.tolist(), "other": 1}}):
        np.testing.assert_array_equal(parse(PIXELS | request), batch)


@pytest.mark.parametrize(
    "request_",
    [
        [],
        {"instances": []},
        {"instances": [""], "inputs": [""]},
        {"instances": [""], "signature_name": None},
        {"instances": [""], "signature_name": "other"},
        {"instances": [{"url": "a.jpg"}]},
        {"instances": [{"b64": "", "name": "a.jpg"}]},
        {"instances": [{"b64": 1}]},
        {"instances": [{"image_bytes": ""}, ""]},
        {"instances": ["", {"image_bytes": ""}]},
        {"instances": [{"image_bytes": "", "other": ""}]},
        {"instances": [[""]]},
        {"inputs": {"b64": ""}},
        *(PIXELS | {"inputs": [[[[0, 0, odd]]]]} for odd in (256, -1, 1.0, True, "0", None, [0])),
        *(PIXELS | {"inputs": [odd]} for odd in (1, "abc", [], [[]], [["abc"]], [[[0, 0, 0]], []])),
        PIXELS | {"inputs": [[[[0, 0, 0]]], [[[0, 0, 0]] * 2]]},
    ],
)
def test_what_is_malformed_is_refused(request_):
    with pytest.raises(MalformedError):
        parse(request_)


@pytest.mark.parametrize(
    ("values", "error"),
    [
        (lambda: b"[]," * 5_000_000, TooManyError),
        (lambda: b"{}," * 1_000_000, TooManyError),
        (lambda: b'"ab",' * 1_000_000, TooManyError),
        (lambda: b"1e9," * 12_000_001, TooManyError),
        (lambda: b'[[["%s",0,0]%s]],' % (b"a" * 10**5, b",[0,0,0]" * 10**4), MalformedError),
    ],
)
def test_a_small_request_takes_little_memory(values, error):
    body = bytearray(b'{"signature_name": "serving_pixels", "instances": [%s0]}' % values())
    tracemalloc.start()
    try:
        with pytest.raises(error):
            questions.parse(body)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
