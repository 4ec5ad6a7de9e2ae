import contextlib
import csv
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

ROOT = Path(__file__).absolute().parents[1]
COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (210, 40, 40)}
TRAIN_COUNTS = {"blue": 24, "green": 10, "red": 4}
TEST_COUNTS = {"blue": 12, "green": 12, "red": 11}  # No batch size divides their sum.
TWO_CPUS = """
import tensorflow as tf
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""


def draw(path, colour=(128, 128, 128), seed=0, size=(48, 40)):
    """A noisy patch of one colour."""
    rng = np.random.default_rng([seed, *colour])
    pixels = colour + rng.normal(0, 12, 3) + rng.normal(0, 25, (*size[::-1], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def draw_mosaics(folder, patterns, per_class, noise, seed):
    """A class folder for each 4 × 4 × 3 pattern. Each picture is its pattern, plus noise."""
    rng = np.random.default_rng(seed)
    for label, pattern in enumerate(patterns):
        (folder / str(label)).mkdir(parents=True)
        for number in range(per_class):
            tiles = 128 + 20 * (pattern + noise * rng.normal(size=pattern.shape))
            picture = Image.fromarray(tiles.clip(0, 255).astype(np.uint8))
            picture.resize((32, 32), Image.Resampling.NEAREST).save(
                folder / f"{label}/{number}.png"
            )
    return folder


def dated(path, time):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
    with Image.open(path) as picture:
        picture.copy().save(path, exif=exif)
    return path


def retag(path, *kinds):
    """Gives a JPEG new `xmp` or `exif`, as a tagging tool does: its image data stays."""
    contents = path.read_bytes()
    exif, note = Image.Exif(), f"tagged {len(contents)}"
    exif[ExifTags.Base.Artist] = note
    xmp = f'http://ns.adobe.com/xap/1.0/\0<x:xmpmeta xmlns:x="adobe:ns:meta/" note="{note}"/>'
    for kind in kinds:
        payload = {"xmp": xmp.encode(), "exif": exif.tobytes()}[kind]
        end_of_jfif = 4 + int.from_bytes(contents[4:6])
        segment = b"\xff\xe1" + (len(payload) + 2).to_bytes(2) + payload
        contents = contents[:end_of_jfif] + segment + contents[end_of_jfif:]
    path.write_bytes(contents)
    return path


def draw_classes(folder, counts, seed=0):
    for name, count in counts.items():
        for number in range(count):
            draw(folder / name / f"{number}.jpg", COLOURS[name], 1000 * seed + number)
    return folder


def copy_birds(real_data, folder):
    """Five species of CUB as class folders: a long tail of 30 pictures, and 30 to test on."""
    species = sorted((real_data / "birds/images").iterdir())[::5]
    for source, count in zip(species, (12, 8, 4, 3, 3), strict=True):
        files = sorted(source.iterdir())
        for split, part in {"train": files[:count], "test": files[-6:]}.items():
            (target := folder / split / source.name).mkdir(parents=True)
            for file in part:
                shutil.copy(file, target)
    return folder


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def start_python(*arguments, cwd=None, **environment):
    """Starts a fresh interpreter that can import this checkout."""
    path = os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | environment,
    )


def finish(process, check=True):
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.kill()
    assert not check or process.returncode == 0, stdout + stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def python(*arguments, check=True, **options):
    return finish(start_python(*arguments, **options), check)


def await_checkpoint(process, run, after=Path()):
    while not any(path.name > after.name for path in run.glob("checkpoints/[0-9]*")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def assert_same_state(one, other, **tolerance):
    """The last checkpoint holds the model, BCN's Â and the optimiser's state."""
    first, second = (np.load(max(run.glob("checkpoints/*.npz"))) for run in (one, other))
    for name in (set(first) & set(second)) - {"history"}:
        np.testing.assert_allclose(second[name], first[name], err_msg=name, **tolerance)


def top_scores(run):
    return [float(row["score"]) for row in read_csv(run / "predictions.csv")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def read_json(path):
    return json.loads(path.read_text())


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def to_numpy(tensor):
    import keras

    return np.asarray(keras.ops.convert_to_numpy(tensor))


def gradient(function, x):
    """Of a scalar function, on whichever back end Keras has."""
    import keras

    x = keras.ops.convert_to_tensor(x)
    if keras.backend.backend() == "jax":
        import jax

        return np.asarray(jax.grad(function)(x))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return tf.convert_to_tensor(tape.gradient(value, x)).numpy()


def cached_features(cache, name):
    """For each entry of the feature cache that has the named feature, the keys of its rows."""
    entries = []
    for file in cache.glob("features/*/table.sqlite"):
        with contextlib.closing(sqlite3.connect(file)) as database:
            keys = [key for [key] in database.execute("SELECT key FROM cached_values")]
        entries.append([key for key in keys if key.endswith(f".{name}".encode())])
    return list(filter(None, entries))
