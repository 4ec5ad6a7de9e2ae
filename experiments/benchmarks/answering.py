"""`predict` beside the first release's, and `serve` under load."""

import base64
import http.client
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bcn_keras.console import table
from bcn_keras.files import remove
from experiments.benchmarks.measurements import measure, median_and_range
from experiments.benchmarks.timing import serve

RELEASE = "ef32b65fa2d4db7ea8e948ff797fb3fc16bbb343"
PHOTOS, CLIENTS, REQUESTS = 500, 16, 10_000
# The release's own choice, and a model so quick that the server's work shows.
MODELS = {"default": [], "quick": ["--backbone=resnet18", "--image_size=96"]}


def compare(data: Path, output: Path, repeats: int) -> str:
    release, photos = _release(output), sorted(data.absolute().glob("grocery/test/**/*.jpg"))
    for count in (1, PHOTOS, len(photos)):
        (output / f"{count}.txt").write_text("\n".join(map(str, photos[:count])))
    runs = {name: _trained(release, data, output / name, flags) for name, flags in MODELS.items()}
    cache = output / "answering.cache"

    def predict(name: str, count: int, model: str = "default", **environment: object) -> float:
        flags = [f"--workdir={runs[model]}", f"--images={output / f'{count}.txt'}"]
        command = [
            sys.executable,
            "-P",
            "-m",
            "bcn_keras.predict",
            *flags,
            f"--output={output}/a.csv",
        ]
        stored = output / f"predict-{name}.json"
        return measure(stored, command, BCN_KERAS_CACHE=cache, **environment)["seconds"]

    old, first, one = [], [], []
    for repeat in range(repeats):
        old.append(predict(f"release-{repeat}", PHOTOS, PYTHONPATH=release))
        remove(cache)
        first.append(predict(f"first-{repeat}", PHOTOS))
        one.append(predict(f"one-{repeat}", 1))
    rows = [
        ("Work", "Result"),
        (f"The release's predict, {PHOTOS} photos (s)", median_and_range(old)),
        ("Today's, the first time (s)", median_and_range(first)),
        ("Ratio", f"{statistics.median(old) / statistics.median(first):.2f}"),
        ("One photo, the second time (s)", median_and_range(one)),
    ]
    for model, count, requests in (("default", PHOTOS, PHOTOS), ("quick", len(photos), REQUESTS)):
        predict(f"{model}-conversion", 1, model)
        seconds = predict(f"{model}-many", count, model) - predict(f"{model}-start", 1, model)
        command = [sys.executable, "-m", __name__, "load", runs[model], photos[0], requests]
        served = measure(output / f"serve-{model}.json", command, BCN_KERAS_CACHE=cache)
        rows += [
            (f"{model}: predict without its start (pictures/s)", f"{count / seconds:.1f}"),
            (f"{model}: serve, {CLIENTS} clients (pictures/s)", f"{served['speed']:.1f}"),
            (
                f"{model}: MB after a tenth, and all, of {requests}",
                "{early:.0f}, {late:.0f}".format(**served),
            ),
        ]
    return table(rows)


def _release(output: Path) -> Path:
    packed = output / "release.zip"
    subprocess.run(["git", "archive", "-o", packed, RELEASE, "bcn_keras"], check=True)
    shutil.unpack_archive(packed, output / "release")
    return output / "release"


def _trained(release: Path, data: Path, run: Path, flags: list[str]) -> Path:
    """By the release, so that both sides can open it."""
    rows = [
        f"{x},{x.parent.name}" for x in data.absolute().glob("grocery/train/Fruit/*/*_00[1-3].jpg")
    ]
    (manifest := run.with_suffix(".csv")).write_text("\n".join(["path,label", *sorted(rows)]))
    given = [f"--data={manifest}", f"--workdir={run}", "--head=average", *flags]
    command = [sys.executable, "-P", "-m", "bcn_keras.train", *given]
    measure(run.with_suffix(".json"), command, PYTHONPATH=release)
    return run


def load(run: str, photo: str, requests: str) -> dict[str, float]:
    """The clients run on the server's own cores. Memory is read from Linux."""
    command = [sys.executable, "-m", "bcn_keras.serve", f"--workdir={run}", "--port=0"]
    body = json.dumps({"instances": [{"b64": base64.b64encode(Path(photo).read_bytes()).decode()}]})
    each, megabytes = -(-int(requests) // CLIENTS), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        address, path = re.findall(r"http://([^/]+)(\S+)", server.stdout.readline())[-1]

        def client(number: int) -> None:
            connection = http.client.HTTPConnection(address)
            for _ in range(each):
                connection.request("POST", path, body)
                assert json.load(connection.getresponse())["predictions"][0]["valid"]
                if not number:
                    status = Path(f"/proc/{server.pid}/status").read_text()
                    megabytes.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024)

        start = time.perf_counter()
        try:
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(client, range(CLIENTS)))
            speed = each * CLIENTS / (time.perf_counter() - start)
        finally:
            server.terminate()
    return {"speed": speed, "early": megabytes[each // 10], "late": megabytes[-1]}


if __name__ == "__main__":
    serve(load)
