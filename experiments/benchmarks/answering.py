"""Times `predict` with and without its start-up, and `serve` under load."""

import http.client
import json
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bcn_keras.common.console import table
from bcn_keras.common.files import remove
from experiments.benchmarks import overload
from experiments.benchmarks.measurements import measure, median_and_range, without_costs
from experiments.benchmarks.timing import run_workload

NUM_PHOTOS = 500
NUM_CLIENTS = 16
NUM_QUICK_REQUESTS = 10_000
# The usual backbone, and a model so quick that the server's work shows.
MODELS = {
    "default": ["--backbone=dinov2_small"],
    "quick": ["--backbone=resnet18", "--image_size=96"],
}

TableRow = tuple[str, str]


def compare(data: Path, output: Path, repeats: int) -> str:
    """Returns the table of `predict`'s and `serve`'s times, speeds and memory."""
    photos = sorted(data.absolute().glob("grocery/test/**/*.jpg"))
    for count in (1, NUM_PHOTOS, len(photos)):
        (output / f"{count}.txt").write_text("\n".join(map(str, photos[:count])))
    for model, flags in MODELS.items():
        _train(data, output / model, flags)

    rows = [("Work", "Result")]
    rows += _start_up_rows(output, repeats)
    rows += _speed_rows(output, "default", photos[0], NUM_PHOTOS, NUM_PHOTOS)
    rows += _speed_rows(output, "quick", photos[0], len(photos), NUM_QUICK_REQUESTS)
    rows += _overload_rows(output, photos[0])
    return table(rows)


def _train(data: Path, run: Path, flags: list[str]) -> None:
    """Trains a run on three photos of each fruit."""
    photos = sorted(data.absolute().glob("grocery/train/Fruit/*/*_00[1-3].jpg"))
    rows = [f"{photo},{photo.parent.name}" for photo in photos]
    manifest = run.with_suffix(".csv")
    manifest.write_text("\n".join(["path,label", *rows]))
    given = [f"--data={manifest}", f"--workdir={run}", "--recipe=quick", "--head=average", *flags]
    measure(run.with_suffix(".json"), [sys.executable, "-m", "bcn_keras.train", *given])


def _cache_folder(output: Path) -> Path:
    return output / "answering.cache"


def _time_predict(output: Path, name: str, model: str, num_photos: int) -> float:
    """Returns the seconds that `predict` takes, start-up included. They are stored under `name`."""
    flags = [
        f"--workdir={output / model}",
        f"--images={output / f'{num_photos}.txt'}",
        f"--output={output}/a.csv",
    ]
    command = [sys.executable, "-m", "bcn_keras.predict", *flags]
    costs = measure(output / f"predict-{name}.json", command, BCN_KERAS_CACHE=_cache_folder(output))
    return costs["seconds"]


def _start_up_rows(output: Path, repeats: int) -> list[TableRow]:
    """Times `predict` on many photos with an empty cache, and then on one photo."""
    with_empty_cache = []
    one_photo = []
    for repeat in range(repeats):
        remove(_cache_folder(output))
        with_empty_cache.append(_time_predict(output, f"first-{repeat}", "default", NUM_PHOTOS))
        one_photo.append(_time_predict(output, f"one-{repeat}", "default", 1))
    return [
        (f"{NUM_PHOTOS} photos, with an empty cache (s)", median_and_range(with_empty_cache)),
        ("One photo, after that (s)", median_and_range(one_photo)),
    ]


def _speed_rows(
    output: Path, model: str, photo: Path, num_photos: int, num_requests: int
) -> list[TableRow]:
    """Measures a model in `predict` on so many photos, and in `serve` on requests for `photo`."""
    cache = _cache_folder(output)
    _time_predict(output, f"{model}-conversion", model, 1)
    remove(cache / "features")  # Or it would time the reading of those that it has kept.
    in_all = _time_predict(output, f"{model}-many", model, num_photos)
    start_up = _time_predict(output, f"{model}-start", model, 1)
    predict_speed = num_photos / (in_all - start_up)

    command = [sys.executable, "-m", __name__, "load", output / model, photo, num_requests]
    served = measure(output / f"serve-{model}.json", command, BCN_KERAS_CACHE=cache)
    memory = f"{served['early']:.0f}, {served['late']:.0f}"
    return [
        (f"{model}: predict without its start (pictures/s)", f"{predict_speed:.1f}"),
        (f"{model}: serve, {NUM_CLIENTS} clients (pictures/s)", f"{served['speed']:.1f}"),
        (f"{model}: MB after a tenth, and all, of {num_requests}", memory),
    ]


def _overload_rows(output: Path, photo: Path) -> list[TableRow]:
    """Measures the server's peak memory under each of the requests that cost it most."""
    command = [sys.executable, "-m", overload.__name__, "peaks", output / "default", photo]
    peaks = measure(output / "serve-overload.json", command, BCN_KERAS_CACHE=_cache_folder(output))
    return [(f"Peak MB: {name}", f"{peak:.0f}") for name, peak in without_costs(peaks).items()]


def load(run: str, photo: str, requests: str) -> dict[str, float]:
    """Serves a run, and sends it so many `requests` for one photo from several clients.

    The clients run on the server's own cores.

    Returns:
        The `speed` in pictures a second, and the server's megabytes after a tenth of the requests
        (`early`) and after all of them (`late`).
    """
    body = overload.picture_request(Path(photo).read_bytes())
    requests_per_client = math.ceil(int(requests) / NUM_CLIENTS)
    megabytes = []
    with overload.serving(run) as server:
        processes = server.processes()

        def run_client(number: int) -> None:
            connection = http.client.HTTPConnection(server.address)
            for _ in range(requests_per_client):
                connection.request("POST", server.predict_path, body)
                assert json.load(connection.getresponse())["predictions"][0]["valid"]
                if number == 0:
                    megabytes.append(overload.resident_megabytes(processes))

        start = time.perf_counter()
        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            list(pool.map(run_client, range(NUM_CLIENTS)))
        speed = requests_per_client * NUM_CLIENTS / (time.perf_counter() - start)
    return {"speed": speed, "early": megabytes[requests_per_client // 10], "late": megabytes[-1]}


if __name__ == "__main__":
    run_workload(load)
