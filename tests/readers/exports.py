"""Helpers that the tests of the formats share."""

import os

from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import list_images
from tests.readers.reading import read


def records(data, **flags):
    """Reads `data`, and returns the records whose pictures exist."""
    return [record for record in read(data, **flags).records() if os.path.exists(record.path)]


def labels(data, **flags):
    """Returns the label of each existing picture, by its file's name."""
    return {os.path.basename(record.path): record.label for record in records(data, **flags)}


def boxes(data, **flags):
    """Returns the file name, label, box and split of each record whose picture exists."""
    return [
        (os.path.basename(record.path), record.label, record.box, record.split)
        for record in records(data, **flags)
    ]


def listed(images, **flags):
    """Returns the pictures that `--images` gives."""
    return list_images(ImagesOptions(str(images), **flags))


def cells(pictures, name):
    """Returns each picture's cell in the further column `name`."""
    return [dict(record.columns).get(name, "") for record in pictures]


def table(header, *rows, separator=","):
    """Returns a table's text, from headings with spaces between and rows with commas between."""
    lines = [header.split(), *(row.split(",") for row in rows)]
    return "".join(separator.join(line) + "\n" for line in lines)
