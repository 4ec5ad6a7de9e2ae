import contextlib
import json
import re
import shutil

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
