"""Folders of real photos at a chosen size, for the benchmarks of input and answering."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from bcn_keras.common.parallel import in_parallel

NUM_CLASSES = 4
SENSOR_NOISE = 6  # Of 255. Without it an enlarged photo would be far too easy to decode.


def make_photos(data: Path, output: Path, size: tuple[int, int], count: int) -> Path:
    """Returns a folder of class folders with `count` JPEGs of this size, which it makes once."""
    width, height = size
    folder = output / f"photos-{width}x{height}-{count}"
    sources = itertools.cycle(sorted(data.glob("grocery/train/**/*.jpg")))

    def make(job: tuple[int, Path]) -> None:
        number, source = job
        file = folder / f"class_{number % NUM_CLASSES}" / f"{number}.jpg"
        if not file.exists():
            rng = np.random.default_rng(number)
            noise = rng.integers(-SENSOR_NOISE, SENSOR_NOISE + 1, (height, width, 1), np.int16)
            pixels = np.asarray(Image.open(source).resize(size), np.int16) + noise
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, quality=90)

    list(in_parallel(make, zip(range(count), sources, strict=False)))
    return folder
