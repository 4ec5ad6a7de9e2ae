"""What the tests of the formats share."""

import os

from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import list_images
from tests.readers.reading import read


def records(data, **flags):
    """Those whose pictures exist."""
    return [each for each in read(data, **flags).records() if os.path.exists(each.path)]


def labels(data, **flags):
    return {os.path.basename(each.path): each.label for each in records(data, **flags)}


def boxes(data, **flags):
    return [(os.path.basename(x.path), x.label, x.box, x.split) for x in records(data, **flags)]


def listed(images, **flags):
    return list_images(ImagesOptions(str(images), **flags))


def cells(pictures, name):
    return [dict(each.columns).get(name, "") for each in pictures]


def table(header, *rows, separator=","):
    """The header's names have spaces between them, and each row's cells commas."""
    lines = [header.split(), *(row.split(",") for row in rows)]
    return "".join(separator.join(line) + "\n" for line in lines)
