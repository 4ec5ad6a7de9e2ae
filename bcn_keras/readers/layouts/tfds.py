"""The reader for any image classification set of TensorFlow Datasets.

Its encoded pictures are copied into the cache once, and from there read like any other files.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from bcn_keras.common.cache import cache_entry, cached_folder
from bcn_keras.common.console import progress
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.dataset.table import SPLIT_NAMES, Record

PREFIX = "tfds:"


class _PreparedSet(NamedTuple):
    """A downloaded set's builder, and the names of the features for the picture and the class."""

    builder: Any
    image_key: str
    label_key: str

    @property
    def class_names(self) -> list[str]:
        """The class names, in the order of the labels' numbers."""
        return list(self.builder.info.features[self.label_key].names)


def read_tfds(name: str) -> list[Record]:
    """Lists a set's labelled pictures, as files in the cache.

    Without labelled test pictures, the validation split becomes the test split.
    """
    prepared = _prepare(name)
    folder = cache_entry("tfds", prepared.builder.data_dir, str(prepared.builder.info.splits))
    cached_folder(folder, lambda draft: _copy_pictures(prepared, draft))
    class_names = prepared.class_names
    rows = json.loads((folder / "index.json").read_text())
    if not rows:
        raise UserError(f"--data=tfds:{name} has no labelled train, validation or test split.")
    reported = "test" if any(split == "test" for *_, split in rows) else "val"
    return [
        Record(
            path=str(folder / path),
            label=class_names[label],
            split="test" if split == reported else split,
            archive=(PREFIX + name, path),
        )
        for path, label, split in rows
    ]


def class_order(name: str) -> list[str]:
    """Returns a set's class names in the order of its labels' numbers."""
    return _prepare(name).class_names


def _prepare(name: str) -> _PreparedSet:
    """Downloads a set if need be, and checks that each example has one picture and one class."""
    try:
        import tensorflow_datasets as tfds
    except ImportError:
        raise UserError(
            "--data=tfds:NAME needs `pip install tensorflow-datasets importlib_resources`."
        ) from None
    try:
        builder = tfds.builder(name, try_gcs=False)
        if not builder.is_prepared():
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
    except Exception as error:  # Builders fail in ways of their own.
        raise UserError(f"--data=tfds:{name} could not be prepared: {first_line(error)}.") from None

    features = builder.info.features
    keys = builder.info.supervised_keys or ("image", "label")
    kinds = (tfds.features.Image, tfds.features.ClassLabel)
    if not all(
        isinstance(key, str) and key in features and isinstance(features[key], kind)
        for key, kind in zip(keys, kinds, strict=False)
    ):
        raise UserError(f"--data=tfds:{name} does not give one picture and one class per example.")
    return _PreparedSet(builder, image_key=keys[0], label_key=keys[1])


def _copy_pictures(prepared: _PreparedSet, folder: Path) -> None:
    """Writes the labelled pictures into `folder`, and an index of each one's label and split."""
    import tensorflow_datasets as tfds

    builder, image_key, label_key = prepared
    undecoded = tfds.decode.SkipDecoding()
    rows = []
    for part, info in builder.info.splits.items():
        if part not in SPLIT_NAMES:
            continue
        examples = builder.as_dataset(part, decoders={image_key: undecoded}).as_numpy_iterator()
        for number, example in enumerate(progress(part, info.num_examples, iterable=examples)):
            if example[label_key] >= 0:  # Secret labels are -1.
                path = f"{part}-{number:07d}"
                (folder / path).write_bytes(example[image_key])
                rows.append((path, int(example[label_key]), SPLIT_NAMES[part]))
    (folder / "index.json").write_text(json.dumps(rows))
