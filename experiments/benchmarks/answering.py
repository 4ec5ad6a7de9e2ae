"""`predict` with and without its start, and `serve` under load."""

import base64
import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bcn_keras.common.console import table
from bcn_keras.common.files import remove
from experiments.benchmarks import overload
from experiments.benchmarks.measurements import measure, median_and_range
from experiments.benchmarks.timing import serve

PHOTOS, CLIENTS, REQUESTS = 500, 16, 10_000
# The usual backbone, and a model so quick that the server's work shows.
MODELS = {
    "default": ["--backbone=dinov2_small"],
    "quick": ["--backbone=resnet18", "--image_size=96"],
}


def compare(data: Path, output: Path, repeats: int) -> str:
    photos = sorted(data.absolute().glob("grocery/test/**/*.jpg"))
    for count in (1, PHOTOS, len(photos)):
        (output / f"{count}.txt").write_text("\n".join(map(str, photos[:count])))
    runs = {name: _trained(data, output / name, flags) for name, flags in MODELS.items()}
    cache = output / "answering.cache"

    def predict(name: str, count: int, model: str = "default") -> float:
        flags = [f"--workdir={runs[model]}", f"--images={output / f'{count}.txt'}"]
        command = [sys.executable, "-m", "bcn_keras.predict", *flags, f"--output={output}/a.csv"]
        return measure(output / f"predict-{name}.json", command, BCN_KERAS_CACHE=cache)["seconds"]

    first, one = [], []
    for repeat in range(repeats):
        remove(cache)
        first.append(predict(f"first-{repeat}", PHOTOS))
        one.append(predict(f"one-{repeat}", 1))
    rows = [
        ("Work", "Result"),
        (f"{PHOTOS} photos, with an empty cache (s)", median_and_range(first)),
        ("One photo, after that (s)", median_and_range(one)),
    ]
    for model, count, requests in (("default", PHOTOS, PHOTOS), ("quick", len(photos), REQUESTS)):
        predict(f"{model}-conversion", 1, model)
        remove(cache / "features")  # Or it would time the reading of those that it has kept.
        seconds = predict(f"{model}-many", count, model) - predict(f"{model}-start", 1, model)
        command = [sys.executable, "-m", __name__, "load", runs[model], photos[0], requests]
        served = measure(output / f"serve-{model}.json", command, BCN_KERAS_CACHE=cache)
        memory = f"{served['early']:.0f}, {served['late']:.0f}"
        rows += [
            (f"{model}: predict without its start (pictures/s)", f"{count / seconds:.1f}"),
            (f"{model}: serve, {CLIENTS} clients (pictures/s)", f"{served['speed']:.1f}"),
            (f"{model}: MB after a tenth, and all, of {requests}", memory),
        ]
    command = [sys.executable, "-m", overload.__name__, "peaks", runs["default"], photos[0]]
    peaks = measure(output / "serve-overload.json", command, BCN_KERAS_CACHE=cache)
    sent = {name: peak for name, peak in peaks.items() if name not in ("seconds", "peak_gb")}
    return table(rows + [(f"Peak MB: {name}", f"{peak:.0f}") for name, peak in sent.items()])


def _trained(data: Path, run: Path, flags: list[str]) -> Path:
    photos = sorted(data.absolute().glob("grocery/train/Fruit/*/*_00[1-3].jpg"))
    rows = [f"{photo},{photo.parent.name}" for photo in photos]
    (manifest := run.with_suffix(".csv")).write_text("\n".join(["path,label", *rows]))
    given = [f"--data={manifest}", f"--workdir={run}", "--recipe=quick", "--head=average", *flags]
    measure(run.with_suffix(".json"), [sys.executable, "-m", "bcn_keras.train", *given])
    return run


def load(run: str, photo: str, requests: str) -> dict[str, float]:
    """The clients run on the server's own cores."""
    body = json.dumps({"instances": [{"b64": base64.b64encode(Path(photo).read_bytes()).decode()}]})
    each, megabytes = -(-int(requests) // CLIENTS), []
    with overload.serving(run) as (server, address, path):

        def client(number: int) -> None:
            connection = http.client.HTTPConnection(address)
            for _ in range(each):
                connection.request("POST", path, body)
                assert json.load(connection.getresponse())["predictions"][0]["valid"]
                if not number:
                    megabytes.append(overload.megabytes_of([server, *helpers]))

        helpers, start = server.children(), time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(client, range(CLIENTS)))
        speed = each * CLIENTS / (time.perf_counter() - start)
    return {"speed": speed, "early": megabytes[each // 10], "late": megabytes[-1]}


if __name__ == "__main__":
    serve(load)
