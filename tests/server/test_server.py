"""`serve`, as its own process on a free loopback port."""

import asyncio
import base64
import gzip
import io
import json
import os
import socket
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import tensorflow as tf
from google.protobuf import json_format
from PIL import ExifTags, Image
from starlette.responses import Response
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

import bcn_keras
from bcn_keras.server import limits, pictures
from bcn_keras.server.admission import Admission
from bcn_keras.server.batching import Batcher
from bcn_keras.server.helper import Helper, OverwhelmedError
from tests.server.serving import serving

MODEL = "/v1/models/photos"
GZIP = {"Content-Encoding": "gzip"}


def b64(contents):
    return {"b64": base64.b64encode(contents).decode()}


def encoded(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_it_stands_in_for_tf_serving_and_ends_cleanly(finished_run, photos, tmp_path):
    """One test, since a server takes seconds to start."""
    files = sorted(photos.glob("test/*/0.jpg"))
    with (
        serving(finished_run, tmp_path / "photos") as (root, process),
        httpx.Client(base_url=root, trust_env=False, timeout=60) as client,
    ):
        run = bcn_keras.open_run(tmp_path / "photos")
        exported = tf.saved_model.load(run.export()).signatures
        check_descriptions(client, exported)
        check_refusals(client, files[0])
        check_strangers(client)
        check_large_pictures(client)
        check_views(client)
        check_answers(client, exported, files)
        check_uploads(client, run, files)
        with pytest.raises(bcn_keras.UserError, match=r"--port=\d+: address already in use"):
            run.serve(port=client.base_url.port)
        server = psutil.Process(process.pid)
        [helper] = server.children()
        if sys.platform == "linux":
            assert not [each for each in server.memory_maps() if "tensorflow" in each.path]
    assert not helper.is_running()


def check_descriptions(client, exported):
    status = get_model_status_pb2.GetModelStatusResponse()
    [version] = json_format.Parse(client.get(MODEL).text, status).model_version_status
    assert version.state == version.AVAILABLE
    described = client.get(f"{MODEL}/versions/1/metadata").json()["metadata"]["signature_def"]
    signatures = json_format.ParseDict(described, get_model_metadata_pb2.SignatureDefMap())
    for name, function in exported.items():
        own = signatures.signature_def[name]
        real = function.structured_input_signature[1] | function.structured_outputs
        assert {key: (x.dtype.as_datatype_enum, x.shape.rank) for key, x in real.items()} == {
            key: (x.dtype, len(x.tensor_shape.dim))
            for key, x in {**own.inputs, **own.outputs}.items()
        }


def check_answers(client, exported, files):
    def ask(**request):
        return client.post(f"{MODEL}:predict", json=request).raise_for_status().json()

    def assert_same(columns, expected):
        assert columns.keys() == expected.keys()
        assert list(map(bool, columns.pop("note"))) == list(map(bool, expected["note"].numpy()))
        np.testing.assert_allclose(columns.pop("scores"), expected["scores"], atol=1e-4)
        for key, column in columns.items():
            real = json.dumps(expected[key].numpy().tolist(), default=bytes.decode)
            assert column == json.loads(real)

    # A path is only text, which is no picture.
    contents = [files[0].read_bytes(), b"broken", files[2].read_bytes(), bytes(files[0])]
    values = [*map(b64, contents[:3]), str(files[0])]
    expected = exported["serving_default"](image_bytes=tf.constant(contents))
    assert expected["valid"].numpy().tolist() == [True, False, True, False]
    for given in (values, [{"image_bytes": value} for value in values]):
        rows = ask(instances=given)["predictions"]
        assert_same({key: [row[key] for row in rows] for key in rows[0]}, expected)
    for given in (values, {"image_bytes": values}):
        assert_same(ask(inputs=given)["outputs"], expected)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 9, 12, 3), np.uint8)
    columns = ask(signature_name="serving_pixels", inputs=pixels.tolist())["outputs"]
    assert columns["novel"] == columns["unsure"] == [True, True]
    assert_same(columns, exported["serving_pixels"](pixels=pixels))
    assert ask(inputs=[])["outputs"]["labels"] == []

    many = gzip.compress(json.dumps({"instances": values * 25}).encode())
    rows = client.post(f"{MODEL}:predict", content=many, headers=GZIP).json()["predictions"]
    assert [row["valid"] for row in rows] == [True, False] * 50


def check_uploads(client, run, files):
    def upload(file):
        parts = [("a", (file.name, file.read_bytes())), ("b", ("notes.txt", b"text"))]
        return client.post("/predict", files=parts).json()["predictions"]

    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(upload, files * 8))
    for (good, bad), answer in zip(replies, run.predict(files) * 8, strict=True):
        assert good["scores"] == pytest.approx(answer.scores, abs=1e-4)
        assert (bad["file"], bad["valid"], bad["error"]) == ("notes.txt", False, "not a picture")


def check_refusals(client, file):
    predict, too_much = f"{MODEL}:predict", limits.MAX_BODY_MB * 2**20 + 1
    zipped = gzip.compress(b'{"inputs": []}')
    for status, response in [
        (404, client.get("/v1/models/other")),
        (404, client.post(f"{MODEL}/versions/2:predict", json={"instances": []})),
        (404, client.get("/run.json")),
        (400, client.post(predict, content=b"{")),
        (400, client.post(predict, json={"instances": []})),
        (400, client.post(predict, content=b'{"inputs": []}', headers=GZIP)),
        (400, client.post(predict, content=zipped[:-4], headers=GZIP)),
        (400, client.post(predict, content=zipped + b"more", headers=GZIP)),
        (413, client.post(predict, content=gzip.compress(bytes(too_much), 1), headers=GZIP)),
        (400, client.post("/predict", data={"path": str(file)})),
        (400, client.post("/explain", files={"a": b"text"})),
        (413, client.post(predict, json={"instances": [""] * (limits.MAX_PICTURES + 1)})),
        (413, client.post(predict, content=iter([bytes(2**20)] * (limits.MAX_BODY_MB + 1)))),
    ]:
        assert (response.status_code, list(response.json())) == (status, ["error"]), response.text

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):  # It reads only once it has sent all.
        direct.open(f"{client.base_url}{predict}", bytes(too_much))
    with socket.create_connection((client.base_url.host, client.base_url.port), 4) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 999999999\r\n\r\n")
        assert b" 413 " in connection.recv(99)


def check_strangers(client):
    root = str(client.base_url).rstrip("/")
    for status, headers in [
        (403, {"Host": "photos.example"}),
        (403, {"Host": "localhost.example", "Origin": "http://localhost.example"}),
        (403, {"Origin": "http://photos.example"}),
        (403, {"Origin": "http://127.0.0.1:1"}),
        (403, {"Origin": "null"}),
        (200, {"Origin": root}),
        (200, {"Host": "LOCALHOST:1", "Origin": "http://localhost:1"}),
        (200, {"Host": "[::1]:8501"}),
    ]:
        assert client.get(MODEL, headers=headers).status_code == status, headers
        sent = client.post(f"{MODEL}:predict", json={"instances": [""]}, headers=headers)
        assert sent.status_code == status, headers


def check_large_pictures(client):
    def notes(*contents):
        rows = client.post("/predict", files=[("a", each) for each in contents]).json()
        return [(row["valid"], row["note"]) for row in rows["predictions"]]

    wide = Image.new("1", (16_000, 4000))
    assert notes(encoded(wide, "PNG"), encoded(wide, "JPEG")) == [
        (False, "over the server's limit of 52 megapixels"),
        (True, pictures.SHRUNK),
    ]
    assert client.post("/view", files={"a": encoded(wide, "PNG")}).status_code == 400


def check_views(client):
    """Stored on its side, with blue at what is shown as the top."""
    picture, exif = Image.new("RGB", (90, 30), "white"), Image.Exif()
    picture.paste("blue", (0, 0, 15, 30))
    exif[ExifTags.Base.Orientation] = 6
    for kind in ("WEBP", "TIFF"):
        reply = client.post("/view", files={"a": encoded(picture, kind, exif=exif)})
        view = Image.open(io.BytesIO(reply.content))
        assert view.size == (160, 480)
        above, seen, below = (view.getpixel((80, y)) for y in (20, 240, 400))
        np.testing.assert_allclose([above, seen, below], [(0, 0, 85), [255] * 3, [85] * 3], atol=9)


def test_requests_that_wait_share_a_batch():
    batches, go_on = [], threading.Event()

    def work(pictures):
        batches.append(pictures)
        go_on.wait(10)
        return [picture.upper() for picture in pictures] if "!" not in pictures else 1 / 0

    async def clients():
        batcher = Batcher(work, size=3)
        first = asyncio.ensure_future(batcher(["a"]))
        while not batches:
            await asyncio.sleep(0.001)
        others = [asyncio.ensure_future(batcher(each)) for each in (["b", "c"], ["d", "e"])]
        await asyncio.sleep(0)
        go_on.set()
        answers = await asyncio.gather(first, *others)
        with pytest.raises(ZeroDivisionError):
            await batcher(["!"])
        return [*answers, await batcher(["z"])]

    assert asyncio.run(clients()) == [["A"], ["B", "C"], ["D", "E"], ["Z"]]
    assert batches[:3] == [["a"], ["b", "c", "d"], ["e"]]


def test_a_helper_outlives_too_much_memory_a_crash_and_a_stall():
    with Helper(seconds=30, megabytes=50) as helper:
        assert helper(len, "ab") == 2
        with pytest.raises(ZeroDivisionError):
            helper(divmod, 1, 0)
        for call in [(os._exit, 1), *[(bytearray, 2**26)] * (sys.platform == "linux")]:
            with pytest.raises(OverwhelmedError):
                helper(*call)
            assert len(helper(bytearray, 2**20)) == 2**20
        helper.seconds = 0.1
        with pytest.raises(OverwhelmedError):
            helper(time.sleep, 30)


def test_open_requests_share_one_allowance(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_MB", 1)

    async def statuses():
        go_on = asyncio.Event()

        async def app(scope, receive, send):
            await go_on.wait()
            await Response()(scope, receive, send)

        transport = httpx.ASGITransport(Admission(app, None))
        async with httpx.AsyncClient(transport=transport, base_url="http://any.name") as client:
            first = asyncio.ensure_future(client.post("/", content=bytes(500_000)))
            await asyncio.sleep(0.05)
            zipped = {"content": gzip.compress(bytes(500_000)), "headers": GZIP}
            refused = await client.post("/", **zipped)
            go_on.set()
            return [x.status_code for x in (await first, refused, await client.post("/", **zipped))]

    assert asyncio.run(statuses()) == [200, 429, 200]
