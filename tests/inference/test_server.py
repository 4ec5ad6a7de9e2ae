"""`serve`, as its own process on a free loopback port."""

import asyncio
import base64
import json
import re
import shutil
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

import bcn_keras
from bcn_keras.inference.server import limits
from bcn_keras.inference.server.batching import Batcher, BusyError
from tests.browsing import fits, select, texts, until
from tests.helpers import finish, read_json, start_python

MODEL = "/v1/models/photos"
NAMES = ["<img src=x onerror=alert(1)>", "green", "red " + "w" * 90]
HAND_OVER = """
const files = new DataTransfer(), [kind, bytes] = arguments;
files.items.add(new File([new Uint8Array(bytes)], "<b>given.jpg"));
dispatchEvent(kind == "drop" ? new DragEvent(kind, {dataTransfer: files})
    : new ClipboardEvent(kind, {clipboardData: files}));
"""


def b64(contents):
    return {"b64": base64.b64encode(contents).decode()}


def test_it_stands_in_for_tf_serving_has_a_page_and_ends_cleanly(
    finished_run, photos, tmp_path, browser
):
    """One test, since a server takes seconds to start."""
    folder = shutil.copytree(finished_run, tmp_path / "photos")
    record = read_json(folder / "run.json") | {"class_names": NAMES}
    (folder / "run.json").write_text(json.dumps(record))
    process = start_python("-m", "bcn_keras.serve", f"--workdir={folder}", "--port=0")
    files, run = sorted(photos.glob("test/*/0.jpg")), bcn_keras.open_run(folder)
    try:
        exported = tf.saved_model.load(run.export()).signatures
        root = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
        with httpx.Client(base_url=root, trust_env=False, timeout=60) as client:
            check_descriptions(client, exported)
            check_answers(client, exported, files)
            check_uploads(client, run, files)
            check_refusals(client, files[0])
        check_page(browser, root, files)
        with pytest.raises(bcn_keras.UserError, match=r"--port=\d+: address already in use"):
            run.serve(port=client.base_url.port)
    finally:
        process.terminate()
    assert finish(process).stderr == ""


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
    assert ask(instances=[]) == {"predictions": []}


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
    predict, pixels = f"{MODEL}:predict", {"signature_name": "serving_pixels"}
    for status, response in [
        (404, client.get("/v1/models/other")),
        (404, client.post(f"{MODEL}/versions/2:predict", json={"instances": []})),
        (404, client.get("/run.json")),
        (400, client.post(predict, content=b"{")),
        (400, client.post(predict, json={"instances": [], "inputs": []})),
        (400, client.post(predict, json={"instances": [{"url": "a.jpg"}]})),
        (400, client.post(predict, json={"instances": [], "signature_name": "other"})),
        (400, client.post(predict, json=pixels | {"inputs": [[[[0, 0, 256]]]]})),
        (400, client.post(predict, json=pixels | {"inputs": [[[[0, 0, 0]], []]]})),
        (400, client.post("/predict", data={"path": str(file)})),
        (400, client.post("/explain", files={"a": b"text"})),
        (413, client.post(predict, json={"instances": [""] * (limits.MAX_PICTURES + 1)})),
        (413, client.post(predict, content=iter([bytes(2**20)] * (limits.MAX_BODY_MB + 1)))),
    ]:
        assert (response.status_code, list(response.json())) == (status, ["error"]), response.text

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):  # It reads only once it has sent all.
        direct.open(f"{client.base_url}{predict}", bytes(limits.MAX_BODY_MB * 2**20 + 1))
    with socket.create_connection((client.base_url.host, client.base_url.port), 4) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 999999999\r\n\r\n")
        assert b" 413 " in connection.recv(99)


def check_page(browser, root, files):
    browser.get(root)
    select(browser, "#files")[0].send_keys(str(files[0]))
    browser.execute_script(HAND_OVER, "drop", list(files[2].read_bytes()))
    browser.execute_script(HAND_OVER, "paste", list(b"text"))
    until(browser, lambda: texts(browser, ".where").count("Where the model looked") == 2)
    until(browser, lambda: texts(browser, ".verdict")[0] == "No answer: not a picture")
    assert texts(browser, "li:first-child span") == [NAMES[2], NAMES[0]]
    assert texts(browser, ".name") == ["<b>given.jpg", "<b>given.jpg", "0.jpg"]
    assert until(browser, lambda: select(browser, ".heat")[1].get_property("naturalWidth")) == 32
    assert select(browser, "#camera")[0].get_attribute("capture") == "environment"
    assert fits(browser, 360)
    assert fits(browser, 1280)


def test_requests_that_wait_share_a_batch_and_a_full_queue_refuses_at_once():
    batches, go_on = [], threading.Event()

    def work(pictures):
        batches.append(pictures)
        go_on.wait(10)
        return [picture.upper() for picture in pictures] if "!" not in pictures else 1 / 0

    async def clients():
        batcher = Batcher(work, limit=4)
        first = asyncio.ensure_future(batcher(["a"]))
        while not batches:
            await asyncio.sleep(0.001)
        others = [asyncio.ensure_future(batcher(each)) for each in (["b", "c"], ["d"])]
        await asyncio.sleep(0)
        with pytest.raises(BusyError):
            await batcher(["e"])
        go_on.set()
        answers = await asyncio.gather(first, *others)
        with pytest.raises(ZeroDivisionError):
            await batcher(["!"])
        return [*answers, await batcher(list("wxyz"))]

    assert asyncio.run(clients()) == [["A"], ["B", "C"], ["D"], list("WXYZ")]
    assert batches[:2] == [["a"], ["b", "c", "d"]]
