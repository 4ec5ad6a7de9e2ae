"""A run as one .zip: what it gives away, and what a stranger's can do."""

import http.server
import io
import json
import shutil
import threading
import zipfile

import pytest

import bcn_keras
from bcn_keras import UserError
from tests.helpers import COLOURS, draw, python, read_csv

SECRETS = (b"lynx-den", b"Ada Secret", b"hidden-valley", b"ranger")


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hidden-valley")
    lines = ["path,label,site,ranger"]
    for number in range(30):
        name = list(COLOURS)[number % 3]
        draw(folder / f"lynx-den-{number}.jpg", COLOURS[name], number)
        lines.append(f"lynx-den-{number}.jpg,{name},lynx-den {number // 6},Ada Secret")
    (folder / "data.csv").write_text("\n".join(lines))
    flags = {"data": str(folder / "data.csv"), "head_epochs": 2, "keep_checkpoints": False}
    return bcn_keras.open_run(train(folder / "run", **flags))


@pytest.fixture(scope="module")
def archive(run, tmp_path_factory):
    return run.export(tmp_path_factory.mktemp("out"), format="run")


def members(file):
    with zipfile.ZipFile(file) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def packed(contents):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, data in contents.items():
            zipped.writestr(name, data)
    return file.getvalue()


def altered(archive, folder, **changes):
    (file := folder / "altered.zip").write_bytes(packed(members(archive) | changes))
    return file


def test_a_finished_run_has_dropped_its_checkpoints(run):
    assert (run.record.history != [], (run.folder / "checkpoints").exists()) == (True, False)


def test_it_holds_no_path_picture_or_column(run, archive):
    stored = b"".join(file.read_bytes() for file in run.folder.glob("*.json*"))
    assert all(secret in stored for secret in SECRETS)
    contents = members(archive)
    for name in [name for name in contents if name.endswith((".keras", ".npz"))]:
        contents |= {
            f"{name}/{inner}": data for inner, data in members(io.BytesIO(contents[name])).items()
        }
    for name, data in contents.items():
        assert not [secret for secret in (*SECRETS, b"/pytest-") if secret in data], name
    assert not [name for name in contents if "twins" in name or "checkpoint" in name]


def test_its_card_has_the_classes_the_figures_and_the_backbone(run, archive):
    card = (archive.parent / "README.md").read_text()
    assert card == members(archive)["README.md"].decode()
    assert f"{run.metrics['balanced_accuracy']:.1%}" in card
    assert all(f"| {name} " in card for name in COLOURS)
    assert "Its licence has not been checked" in card


def test_every_command_opens_it(run, archive, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bcn_keras.reports.report.render", lambda *_: "")
    before, opened, new = archive.read_bytes(), bcn_keras.open_run(archive), photos / "test"
    assert opened.predict(new) == run.predict(new)
    assert opened.evaluate(photos)["top1"] == run.evaluate(photos, output="theirs")["top1"]
    left_out = opened.evaluate(run.record.flags["data"], output="seen")["left_out"]
    assert left_out["seen_in_training"] == sum(run.dataset().seen_by != "") > 20
    assert sum(row["count"] for row in opened.count(new)) == 35
    assert len(read_csv(opened.review(new, "audit.csv", audit=5))) == 5
    assert "--init_from=" in opened.review(new).read_text()
    assert opened.explain(new / "red/0.jpg")[0].is_file()
    assert (opened.export(format="onnx").absolute() / "client.py").is_relative_to(tmp_path)
    again = bcn_keras.fit(photos, "again", init_from=archive, recipe="quick")
    assert again.class_names == run.class_names
    with pytest.raises(UserError, match="--add_to needs the old run's pictures"):
        bcn_keras.fit(photos, "more", add_to=archive)
    assert archive.read_bytes() == before


def test_a_strangers_files_and_paths_are_not_taken(archive, tmp_path, empty_cache):
    record = json.loads(members(archive)["run.json"])
    record["flags"]["data"] = str(tmp_path)
    extra = {"../../../out.txt": "", str(tmp_path / "out.txt"): "", "pictures.jsonl": "nonsense"}
    opened = bcn_keras.open_run(
        altered(archive, tmp_path, **extra, **{"run.json": json.dumps(record)})
    )
    assert not list(tmp_path.rglob("out.txt"))
    assert "data" not in opened.record.flags
    assert set(opened.dataset().paths) == {""}


@pytest.mark.parametrize(
    ("module", "name"),
    [("keras.layers", "Lambda"), ("keras.layers", "StringLookup"), ("keras.utils", "get_file")],
)
def test_a_model_that_could_run_code_or_read_files_is_refused(archive, tmp_path, module, name):
    model = members(io.BytesIO(members(archive)["model.keras"]))
    config = json.loads(model["config.json"])
    config["config"]["layers"].append({"module": module, "class_name": name, "config": {}})
    changed = packed(model | {"config.json": json.dumps(config)})
    with pytest.raises(UserError, match=f"its model holds {name}"):
        bcn_keras.open_run(altered(archive, tmp_path, **{"model.keras": changed}))


def test_a_large_or_foreign_or_damaged_file_is_refused(archive, tmp_path, monkeypatch):
    (foreign := tmp_path / "photos.zip").write_bytes(packed({"a.jpg": ""}))
    with pytest.raises(UserError, match="`export --format=run` has not made it"):
        bcn_keras.open_run(foreign)
    foreign.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(UserError, match="cannot be opened"):
        bcn_keras.open_run(foreign)
    monkeypatch.setattr("bcn_keras.runs.archive.MAX_GIGABYTES", 0.01)
    inner = packed({"centre.npy": bytes(20_000_000)})
    for changes in ({"model.keras": bytes(20_000_000)}, {"novelty.npz": inner}):
        with pytest.raises(UserError, match=r"more than the limit of 0\.01 GB"):
            bcn_keras.open_run(altered(archive, tmp_path, **changes))


HUB_CLIENT = """
import sys, bcn_keras
for name in sys.argv[1:]:
    try:
        print(bcn_keras.open_run(f"hf://ada/{name}").class_names)
    except bcn_keras.UserError as error:
        print(error)
"""


def test_it_opens_from_a_hub_and_each_refusal_names_its_cause(archive, tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.split("/")[2]
            self.send_response(int(name[1:]) if name[1:].isdecimal() else 200)
            size = 7 * 10**9 if name == "huge" else archive.stat().st_size
            headers = {"ETag": '"abc"', "X-Repo-Commit": "1" * 40, "Content-Length": size}
            for header, value in headers.items():
                self.send_header(header, value)
            self.end_headers()

        def do_GET(self):
            if not self.path.endswith("/model.zip"):
                self.send_error(404)
                return
            self.do_HEAD()
            with archive.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        hub["HF_HOME"] = str(tmp_path)
        names = ["colours", "e401", "e403", "e404", "e429", "huge"]
        lines = python("-c", HUB_CLIENT, *names, **hub).stdout.splitlines()
        offline = python("-c", HUB_CLIENT, "colours", "new", HF_HUB_OFFLINE="1", **hub).stdout
        server.shutdown()
    expected = ["['blue', 'green', 'red']", "valid token", "forbidden", "spelling", "too many"]
    expected += ["limit of 6 GB", "['blue', 'green', 'red']", "HF_HUB_OFFLINE is set"]
    for line, words in zip(lines + offline.splitlines(), expected, strict=True):
        assert words in line
