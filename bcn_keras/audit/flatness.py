"""Pictures that show nothing: a lens cap, a failed export, or a wrong range of values."""

from collections.abc import Iterator

import numpy as np

from bcn_keras.audit.findings import Finding
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.feeds import picture_feed
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.features.inference import Inference

THUMBNAIL = PictureSettings(64, "stretch")
FLAT = 3  # Of 255: the most that any channel of the thumbnail may vary.


def flat_pictures(dataset: Dataset) -> Iterator[Finding]:
    batches = Inference(None)(picture_feed(dataset.files, THUMBNAIL), "Looking for flat pictures")
    for row, pixels in enumerate(picture for batch in batches for picture in batch):
        if np.ptp(pixels, axis=(0, 1)).max() <= FLAT:
            colour = ", ".join(f"{value:.0f}" for value in pixels.mean(axis=(0, 1)))
            yield Finding.at("flat", dataset, row, detail=f"red, green and blue are {colour}")
