import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).absolute().parents[1]
COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (210, 40, 40)}
TRAIN_COUNTS = {"blue": 24, "green": 10, "red": 4}
TEST_COUNTS = {"blue": 12, "green": 12, "red": 11}  # No batch size divides their sum.


def draw(path, colour=(128, 128, 128), seed=0, size=(48, 40)):
    """A noisy patch of one colour."""
    rng = np.random.default_rng([seed, *colour])
    pixels = colour + rng.normal(0, 12, 3) + rng.normal(0, 25, (*size[::-1], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def draw_classes(folder, counts, seed=0):
    for name, count in counts.items():
        for number in range(count):
            draw(folder / name / f"{number}.jpg", COLOURS[name], 1000 * seed + number)
    return folder


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def python(*arguments, check=True, cwd=None, **environment):
    """Runs a fresh interpreter that can import this checkout."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}
        | environment,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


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
