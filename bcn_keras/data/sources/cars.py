"""Stanford Cars, from its devkit."""

import io
from pathlib import Path
from typing import Any

from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.archive import Archive

TEST_LABELS = "cars_test_annos_withlabels.mat"


def _variable(path: Path, name: str) -> Any:
    import scipy.io  # Here, so that --help need not wait for it.

    try:
        return scipy.io.loadmat(io.BytesIO(path.read_bytes()), simplify_cells=True)[name]
    except scipy.io.matlab.MatReadError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _records(root: Path, _: DataSettings) -> list[Record]:
    devkit = root / "devkit"
    names = _variable(devkit / "cars_meta.mat", "class_names")
    lists = {
        "train": devkit / "cars_train_annos.mat",
        "test": (devkit if (devkit / TEST_LABELS).exists() else root) / TEST_LABELS,
    }
    return [
        Record(str(root / f"cars_{split}" / row["fname"]), names[row["class"] - 1], split)
        for split, path in lists.items()
        for row in _variable(path, "annotations")
    ]


ARCHIVE = Archive(
    name="Stanford Cars",
    folder="cars",
    num_classes=196,
    download=f"cars_train.tgz, cars_test.tgz, car_devkit.tgz and {TEST_LABELS} from a mirror of "
    "Stanford Cars (its own site is gone)",
    markers=("devkit/cars_meta.mat",),
    records=_records,
)
