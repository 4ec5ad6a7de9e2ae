"""Any image classification set of TensorFlow Datasets.

Its encoded pictures are copied into the cache once, and from there read like any other files.
"""

import json
from pathlib import Path
from typing import Any

from bcn_keras.common.cache import cache_entry, cached_folder
from bcn_keras.common.console import progress
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.dataset.table import SPLIT_NAMES, Record

PREFIX = "tfds:"


def read_tfds(name: str) -> list[Record]:
    """Without labelled test pictures, the validation split is the one that is reported."""
    builder, image, label = _prepared(name)
    folder = cache_entry("tfds", builder.data_dir, str(builder.info.splits))
    cached_folder(folder, lambda draft: _copy_pictures(builder, image, label, draft))
    names = builder.info.features[label].names
    rows = json.loads((folder / "index.json").read_text())
    if not rows:
        raise UserError(f"--data=tfds:{name} has no labelled train, validation or test split.")
    reported = "test" if any(split == "test" for *_, split in rows) else "val"
    return [
        Record(
            *(str(folder / path), names[number], "test" if split == reported else split),
            archive=(PREFIX + name, path),
        )
        for path, number, split in rows
    ]


def class_order(name: str) -> list[str]:
    """Gives a set's class names in the order of its labels' numbers."""
    builder, _, label = _prepared(name)
    return list(builder.info.features[label].names)


def _prepared(name: str) -> tuple[Any, str, str]:
    """Gives a set's builder, and the names of its features that hold the picture and the class."""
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
    return builder, keys[0], keys[1]


def _copy_pictures(builder: Any, image: str, label: str, folder: Path) -> None:
    import tensorflow_datasets as tfds

    rows, undecoded = [], tfds.decode.SkipDecoding()
    for part, info in builder.info.splits.items():
        if part not in SPLIT_NAMES:
            continue
        examples = builder.as_dataset(part, decoders={image: undecoded}).as_numpy_iterator()
        for number, example in enumerate(progress(part, info.num_examples, iterable=examples)):
            if example[label] >= 0:  # Secret labels are -1.
                path = f"{part}-{number:07d}"
                (folder / path).write_bytes(example[image])
                rows.append((path, int(example[label]), SPLIT_NAMES[part]))
    (folder / "index.json").write_text(json.dumps(rows))
