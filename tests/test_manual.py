"""The manual's commands and programs."""

import base64
import http.server
import json
import re
import shlex
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import bcn_keras
from bcn_keras.cli import command, flags
from bcn_keras.cli.reference import COMMANDS, reference
from tests.helpers import ROOT, TWO_CPUS, blocks, python, read_csv, read_json

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("experiments/**/*.md")),
]


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [shlex.split(c, comments=True) for c in re.findall(r"python (-m .*)", text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere_and_every_command_has_valid_flags(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
    for _, module, *arguments in commands(page):
        if settings := COMMANDS.get(module.removeprefix("bcn_keras.")):
            settings.of(flags.parse(settings, arguments, ROOT))


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference() + "\n"


def stand_in_servers(version):
    """TF Serving's two protocols, on free loopback ports."""
    signatures = tf.saved_model.load(version).signatures

    class Rest(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/models/beetles:predict"
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            contents = [base64.b64decode(row["b64"], validate=True) for row in request["instances"]]
            outputs = signatures["serving_default"](image_bytes=tf.constant(contents))
            columns = [tensor.numpy().tolist() for tensor in outputs.values()]
            rows = [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"predictions": rows}, default=bytes.decode).encode())

    class Grpc(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):  # noqa: N802
            assert request.model_spec.name == "beetles"
            inputs = {key: tf.constant(tf.make_ndarray(x)) for key, x in request.inputs.items()}
            outputs = signatures[request.model_spec.signature_name or "serving_default"](**inputs)
            protos = {key: tf.make_tensor_proto(x.numpy()) for key, x in outputs.items()}
            return predict_pb2.PredictResponse(outputs=protos)

    rest, rpc = http.server.HTTPServer(("127.0.0.1", 0), Rest), grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Grpc(), rpc)
    ports = {8501: rest.server_port, 8500: rpc.add_insecure_port("127.0.0.1:0")}
    rpc.start()
    threading.Thread(target=rest.serve_forever, daemon=True).start()
    return ports, lambda: (rest.shutdown(), rpc.stop(0))


def test_the_way_from_labelled_photos_and_the_programs_that_use_its_model(tmp_path):
    for line in "".join(blocks(ROOT / "docs/labelled.md", "sh")).splitlines():
        program, *arguments = shlex.split(line.replace("size=112", "size=56"))  # To save time.
        if program != "python":
            subprocess.run([program, *arguments], cwd=tmp_path, check=True)
            continue
        result = python(*arguments, cwd=tmp_path)
        # Nothing but progress bars: no line of TensorFlow's, and no warning.
        assert [line for line in result.stderr.splitlines() if line and "%|" not in line] == []
    assert read_json(tmp_path / "runs/beetles/metrics.json")["balanced_accuracy"] > 0.6
    assert len(list(tmp_path.glob("maps/*.png"))) == 1
    label = read_csv(tmp_path / "labels.csv")[0]["label"]

    ports, stop = stand_in_servers(tmp_path / "serving/beetles/1")
    programs = (
        blocks(ROOT / "docs/serving.md", "python") + blocks(ROOT / "docs/api.md", "python")[:1]
    )
    script = "\nprint('NEXT')\n".join(programs)
    for usual, port in ports.items():
        script = script.replace(f"localhost:{usual}", f"127.0.0.1:{port}")
    try:
        outputs = python("-c", script, cwd=tmp_path, no_proxy="127.0.0.1").stdout.split("NEXT")
    finally:
        stop()
    assert [label in output for output in outputs] == [True] * 4


def test_the_tutorial_goes_from_a_card_through_three_rounds_to_counts(
    tiny_siglip, tmp_path, monkeypatch
):
    """The tiny backbone is no good, so it is the audit that must make the counts true."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bcn_keras.reports.report.render", lambda *_: "")
    drawing, *steps = commands(ROOT / "docs/tutorial.md")
    python(*drawing, cwd=tmp_path)
    rows = read_csv(tmp_path / "season/truth.csv")
    truth = {str(tmp_path / "season" / row["path"]): row["label"] for row in rows}
    files = ["first.csv", "second.csv", "third.csv", "audit.csv"]
    for _, module, *arguments in steps:
        given = flags.parse(COMMANDS[name := module.removeprefix("bcn_keras.")], arguments)
        if name == "train":
            bcn_keras.fit(
                **given
                | ({"backbone": tiny_siglip, "image_size": 32} if "classes" in given else {})
            )
            continue
        result = command.on_run({"predict": "write_predictions"}.get(name, name))(given)
        if name == "review":
            shown = json.loads(re.search('json">(.*)</script>', result.read_text())[1])["pictures"]
            lines = [f"{x['path']},{truth[x['path']]}" for x in shown[: given.get("audit", 30)]]
            (tmp_path / files.pop(0)).write_text("\n".join(["path,label", *lines]))

    assert sum(bcn_keras.open_run("runs/season-4").record.class_counts) > 70
    true = Counter((Path(path).parent.name, label) for path, label in truth.items())
    counts = read_csv(tmp_path / "counts.csv")
    assert (len(counts), sum(int(row["count"]) for row in counts)) == (24, 300)
    assert (
        sum(int(x["low"]) <= true[x["folder"], x["label"]] <= int(x["high"]) for x in counts) >= 19
    )
    assert len(list(tmp_path.glob("sorted/**/*.jpg"))) == 300


def test_a_model_of_ones_own_goes_from_fit_on_two_replicas_to_a_request(tmp_path):
    page = ROOT / "docs/own-model.md"
    python(*commands(page)[0], cwd=tmp_path)
    subprocess.run(blocks(page, "sh")[0].splitlines()[1].split(), cwd=tmp_path, check=True)
    script = "".join(blocks(page, "python")).replace("64, 32, 30", "32, 32, 20")  # To save time.
    script = script.replace("Strategy()", "Strategy(['CPU:0', 'CPU:1'])")
    script = script.replace("photos = ", "keras.utils.set_random_seed(0)\nphotos = ")
    printed = python("-c", TWO_CPUS + script, cwd=tmp_path).stdout
    assert re.search(r"_red (True|False)\n$", printed)
    assert read_json(tmp_path / "runs/mine/run.json")["calibrated_on"] == "val"
    assert read_json(tmp_path / "runs/mine/metrics.json")["balanced_accuracy"] > 3 / 12
