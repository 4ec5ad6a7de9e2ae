"""The tables of large jobs: the input pipeline alone, a busy stand-in GPU, and a large season."""

import itertools
import sys
from collections import defaultdict
from pathlib import Path

from bcn_keras.common.console import table
from experiments.benchmarks.measurements import KEEP_HEAP, measure, median_and_range
from experiments.benchmarks.photos import make_photos

INAT_PHOTOS = ((800, 600), 4096)  # The size and the number.
PHOTOS = {"160 × 120": ((160, 120), 1024), "800 × 600": INAT_PHOTOS, "12 MP": ((4032, 3024), 64)}
# Each loader's module, workload and argument.
LOADERS = {
    "bcn_keras": ("input_workloads", "ours", "files"),
    "bcn_keras, --shrink_to=384": ("input_workloads", "ours", "shrunk"),
    "Plain tf.data": ("input_workloads", "plain", "aliased"),
    "Plain tf.data, antialiased": ("input_workloads", "plain", "antialiased"),
    "torchvision, as usual": ("peers", "pipeline", "usual"),
    "torchvision, at its fastest": ("peers", "pipeline", "fastest"),
}
REPLICAS = (2, 4, 8)
FLAGS_BY_INPUT = {"Originals": [], "Shrunk": ["--shrink_to=384"]}


def _command(module: str, *arguments: object, python: str = sys.executable) -> list[object]:
    return [python, "-m", f"experiments.benchmarks.{module}", *arguments]


def compare_input(data: Path, output: Path, peer_python: str, repeats: int) -> str:
    """Returns the table of each loader's speed, with its processor time for a picture."""
    folders = {title: make_photos(data, output, *kind) for title, kind in PHOTOS.items()}
    results = defaultdict(list)
    for repeat, title, loader in itertools.product(range(repeats), folders, LOADERS):
        module, workload, way = LOADERS[loader]
        is_peer = module == "peers"
        python = peer_python if is_peer else sys.executable
        environment = KEEP_HEAP if is_peer else {"BCN_KERAS_CACHE": output / "input-cache"}
        command = _command(module, workload, folders[title], way, python=python)
        file = output / f"input-{way}-{folders[title].name}-{repeat}.json"
        results[loader, title].append(measure(file, command, **environment))

    rows = [("Loader", *(f"{title}: {unit}" for title in PHOTOS for unit in ("pictures/s", "ms")))]
    for loader in LOADERS:
        cells = [
            median_and_range([figures[name] for figures in results[loader, title]], digits)
            for title in PHOTOS
            for name, digits in (("pictures_per_second", 0), ("milliseconds", 2))
        ]
        rows.append((loader, *cells))
    return table(rows)


def compare_busy_shares(data: Path, output: Path) -> str:
    """Returns the table of how busy `train` keeps a stand-in device, by the number of replicas."""
    photos = make_photos(data, output, *INAT_PHOTOS)
    rows: list[tuple[str, ...]] = [
        (
            "Pictures",
            "Replicas",
            "Busy (%)",
            "Between two steps (ms)",
            "With TensorFlow's launch (ms)",
        )
    ]
    for title, replicas in itertools.product(FLAGS_BY_INPUT, REPLICAS):
        figures = measure(
            output / f"busy-{title}-{replicas}.json",
            _command("stand_in", "train", photos, replicas, *FLAGS_BY_INPUT[title]),
            BCN_KERAS_CACHE=output / "input-cache",
        )
        values = 100 * figures["busy"], figures["between_calls_ms"], figures["idle_ms"]
        rows.append((title, str(replicas), *(f"{value:.1f}" for value in values)))
    return table(rows)


def compare_large_season(data: Path, output: Path) -> str:
    """Returns the table of `predict`'s costs at iNaturalist's number of classes."""
    photos, run = make_photos(data, output, *INAT_PHOTOS), output / "many-classes"
    cache = {"BCN_KERAS_CACHE": output / "season-cache"}
    measure(output / "many-classes.json", _command("many_classes", "prepare", run, photos), **cache)
    rows = [("Pictures", "Pictures/s", "Main thread (ms a picture)")]
    for title in ("New", "Cached"):
        command = _command("many_classes", "predict", run, photos)
        figures = measure(output / f"many-classes-{title}.json", command, **cache)
        speed, main_thread = figures["pictures_per_second"], figures["main_thread_ms"]
        rows.append((title, f"{speed:.0f}", f"{main_thread:.2f}"))
    return table(rows)
