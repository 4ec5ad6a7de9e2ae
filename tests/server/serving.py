import base64
import contextlib
import json
import re
import shutil

from starlette.testclient import TestClient

from bcn_keras.server.app import Server
from tests.helpers import finish, read_json, start_python

NAMES = ["<img src=x onerror=alert(1)>", "green", "red " + "w" * 90]


@contextlib.contextmanager
def serving(run, folder):
    """The address and the process of `serve`, on a copy of the run whose classes have odd names."""
    shutil.copytree(run, folder)
    record = read_json(folder / "run.json") | {"class_names": NAMES}
    record["flags"]["target_precision"] = 0  # It has too few pictures to prove a higher one.
    (folder / "run.json").write_text(json.dumps(record))
    process = start_python("-m", "bcn_keras.serve", f"--workdir={folder}", "--port=0")
    try:
        yield re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0], process
    finally:
        process.terminate()
    assert finish(process).stderr == ""


def served(run, files):
    """The server's predictions for some files, from within this process."""
    rows = [{"b64": base64.b64encode(file.read_bytes()).decode()} for file in files]
    with (server := Server(run, 5, bytes)).reader:
        reply = TestClient(server.app(None)).post(
            f"/v1/models/{run.name}:predict", json={"instances": rows}
        )
    return reply.json()["predictions"]
