"""The public benchmarks, as their official archives unpack."""

import dataclasses
import io
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from bcn_keras.common.console import caveat
from bcn_keras.dataset.table import Record
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location, Reading
from bcn_keras.readers.lists.text import parsing_as, read_json, read_lines, read_text
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.walk import find_pictures

Key = TypeVar("Key")

CARS_TEST_LABELS = "cars_test_annos_withlabels.mat"

# Each list, and where its pictures unpack to in either size. torchvision adds "_standard".
PLACES_PARTS = {
    "train": (
        "places365_train_standard.txt",
        ("data_256", "data_large", "data_256_standard", "data_large_standard"),
    ),
    "test": ("places365_val.txt", ("val_256", "val_large")),
}


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A benchmark as its official archives unpack.

    Attributes:
        name: What people call it.
        folder: The folder under `data/` where the recipes look for it.
        num_classes: For a dry run before it is downloaded, as are its training `num_pictures`.
        download: What to fetch, and from where.
        markers: Glob patterns of files, any of which marks its root.
        records: Lists the pictures under that root.
        unless_rearranged: A pattern that must match too, where people move the pictures into
            class folders and leave the lists behind.
        flags: Those of the user's that `records` reads.
    """

    name: str
    folder: str
    num_classes: int
    num_pictures: int
    download: str
    markers: tuple[str, ...]
    records: Callable[[Path, DataOptions], list[Record]]
    unless_rearranged: str = "*"
    flags: tuple[str, ...] = ()

    def find(self, folder: Path) -> Path | None:
        """The root: `folder`, or the folder that the archive made inside it."""
        inner = [path for path in folder.glob("*") if path.is_dir() and path.name[0] not in "._"]
        for root in (folder, *inner) if len(inner) == 1 else (folder,):
            is_marked = any(next(root.glob(marker), None) for marker in self.markers)
            if is_marked and next(root.glob(self.unless_rearranged), None):
                return root
        return None

    def read(self, location: Location) -> Reading | None:
        if not (root := self.find(location.path)):
            return None
        fault = "its lists are damaged or do not agree"
        with parsing_as(self.name, root, f"It needs {self.download}.", fault):
            return Reading(self.name, self.records(root, location.options), self.flags)


def read_pairs(path: Path) -> dict[str, str]:
    """Lines of a key, white space and a value."""
    return dict(line.split(maxsplit=1) for line in read_lines(path))


def told_apart(names: dict[Key, str]) -> dict[Key, str]:
    """Classes that share a name get their keys after it."""
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def _aircraft(root: Path, _: DataOptions) -> list[Record]:
    """By variant. It trains on trainval, as the papers do."""
    data = root / "data" if (root / "data").is_dir() else root
    return [
        Record(str(data / "images" / f"{key}.jpg"), variant, split)
        for split, part in (("train", "trainval"), ("test", "test"))
        for key, variant in read_pairs(data / f"images_variant_{part}.txt").items()
    ]


def _variable(path: Path, name: str) -> Any:
    import scipy.io  # Here, so that --help need not wait for it.

    try:
        return scipy.io.loadmat(io.BytesIO(path.read_bytes()), simplify_cells=True)[name]
    except scipy.io.matlab.MatReadError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _cars(root: Path, _: DataOptions) -> list[Record]:
    devkit = root / "devkit"
    names = _variable(devkit / "cars_meta.mat", "class_names")
    lists = {
        "train": devkit / "cars_train_annos.mat",
        "test": (devkit if (devkit / CARS_TEST_LABELS).exists() else root) / CARS_TEST_LABELS,
    }
    return [
        Record(str(root / f"cars_{split}" / row["fname"]), names[row["class"] - 1], split)
        for split, path in lists.items()
        for row in _variable(path, "annotations")
    ]


def _cub(root: Path, _: DataOptions) -> list[Record]:
    names = read_pairs(root / "classes.txt")
    labels = read_pairs(root / "image_class_labels.txt")
    splits = {"1": "train", "0": "test"}
    is_training = read_pairs(root / "train_test_split.txt")
    return [
        Record(str(root / "images" / path), names[labels[key]], splits[is_training[key]])
        for key, path in read_pairs(root / "images.txt").items()
    ]


def _dtd(root: Path, options: DataOptions) -> list[Record]:
    """As on the poster, one part trains and two are scored."""
    return [
        Record(str(root / "images" / path), path.split("/")[0], split)
        for part, split in (("train", "train"), ("val", "test"), ("test", "test"))
        for path in read_lines(root / "labels" / f"{part}{options.fold}.txt")
    ]


def _category_ids(root: Path, part: str) -> dict[str, int]:
    """Each picture's category, from the official JSON or the long-tail papers' list file."""
    listed = root / f"iNaturalist18_{part}.txt"
    if listed.exists():
        return {path: int(category) for path, category in read_pairs(listed).items()}
    if not (root / f"{part}2018.json").exists():
        caveat(f"{root} has no {part}2018.json, so that split is empty.")
        return {}
    contents = json.loads(read_text(root / f"{part}2018.json"))
    paths = {image["id"]: image["file_name"] for image in contents["images"]}
    return {paths[row["image_id"]]: row["category_id"] for row in contents["annotations"]}


def _inaturalist(root: Path, _: DataOptions) -> list[Record]:
    """The split files hide the names and ranks of `categories.json` behind numbers."""
    categories = read_json(file) if (file := root / "categories.json").exists() else []
    names = told_apart({row["id"]: row["name"] for row in categories})
    lineages = {row["id"]: ranks.of_category(row) for row in categories}
    return [
        Record(
            f"{root}/{path}",
            names[category] if names else f"{category:04d}",
            split,
            lineage=lineages.get(category, ()),
        )
        for part, split in (("train", "train"), ("val", "test"))
        for path, category in _category_ids(root, part).items()
    ]


def _places365(root: Path, options: DataOptions) -> list[Record]:
    # "/b/bakery/shop 31" is the class bakery/shop.
    categories = read_pairs(root / "categories_places365.txt")
    names = {number: path.split("/", 2)[2] for path, number in categories.items()}
    pictures = Path(options.image_root or root).expanduser().absolute()
    records = []
    for split, (listing, folders) in PLACES_PARTS.items():
        if not (root / listing).exists():
            caveat(f"{root} has no {listing}, so that split is empty.")
            continue
        folder = next((pictures / f for f in folders if (pictures / f).is_dir()), pictures)
        records += [
            Record(f"{folder}/{path.lstrip('/')}", names[number], split)
            for path, number in read_pairs(root / listing).items()
        ]
    return records


def _tiny_imagenet(root: Path, _: DataOptions) -> list[Record]:
    train = root / "train"
    rows = [(path, path.relative_to(train).parts[0], "train") for path in find_pictures(train)]
    for name, key, *_box in map(str.split, read_lines(root / "val/val_annotations.txt")):
        rows.append((root / "val/images" / name, key, "test"))
    words = read_pairs(root / "words.txt") if (root / "words.txt").exists() else {}
    names = told_apart({key: words.get(key, key).split(",")[0] for _path, key, _split in rows})
    return [Record(str(path), names[key], split) for path, key, split in rows]


# Where the test labels are secret, the validation set is the test split.
BENCHMARKS = (
    Benchmark(
        name="FGVC-Aircraft",
        folder="aircraft",
        num_classes=100,
        num_pictures=6667,
        download="the files of fgvc-aircraft-2013b.tar.gz from "
        "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft",
        markers=("data/images_variant_*.txt", "images_variant_*.txt"),
        records=_aircraft,
    ),
    Benchmark(
        name="Stanford Cars",
        folder="cars",
        num_classes=196,
        num_pictures=8144,
        download=f"cars_train.tgz, cars_test.tgz, car_devkit.tgz and {CARS_TEST_LABELS} from a "
        "mirror of Stanford Cars (its own site is gone)",
        markers=("devkit/cars_meta.mat",),
        records=_cars,
    ),
    Benchmark(
        name="CUB-200-2011",
        folder="cub200",
        num_classes=200,
        num_pictures=5994,
        download="the files of CUB_200_2011.tgz from "
        "https://www.vision.caltech.edu/datasets/cub_200_2011",
        markers=("image_class_labels.txt",),
        records=_cub,
    ),
    Benchmark(
        name="DTD",
        folder="dtd",
        num_classes=47,
        num_pictures=1880,
        download="the files of dtd-r1.0.1.tar.gz from https://www.robots.ox.ac.uk/~vgg/data/dtd",
        markers=("labels/train1.txt",),
        records=_dtd,
        flags=("fold",),
    ),
    Benchmark(
        name="iNaturalist 2018",
        folder="inat2018",
        num_classes=8142,
        num_pictures=437_513,
        download="train_val2018.tar.gz (120 GB), train2018.json.tar.gz, val2018.json.tar.gz and "
        "categories.json.tar.gz from https://github.com/visipedia/inat_comp/tree/master/2018",
        markers=("train2018.json", "val2018.json", "iNaturalist18_*.txt"),
        records=_inaturalist,
    ),
    Benchmark(
        name="Places365",
        folder="places365",
        num_classes=365,
        num_pictures=1_803_460,
        download="filelist_places365-standard.tar, train_256_places365standard.tar and val_256.tar "
        "from http://places2.csail.mit.edu",
        markers=tuple(listing for listing, _ in PLACES_PARTS.values()),
        records=_places365,
        flags=("image_root",),
    ),
    Benchmark(
        name="Tiny ImageNet",
        folder="tiny-imagenet-200",
        num_classes=200,
        num_pictures=100_000,
        download="the files of tiny-imagenet-200.zip from http://cs231n.stanford.edu",
        markers=("val/val_annotations.txt",),
        records=_tiny_imagenet,
        unless_rearranged="val/images/*.*",
    ),
)
