"""The readers for the public benchmarks, as their official archives unpack."""

import dataclasses
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bcn_keras.common.console import caveat
from bcn_keras.dataset.names import unique_names
from bcn_keras.dataset.table import Record
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location, Reading
from bcn_keras.readers.lists.text import parsing_as, read_json, read_lines, read_text
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.walk import find_pictures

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
        num_classes: The number of classes, for a dry run before it is downloaded.
        num_pictures: The number of training pictures, for the same purpose.
        download: What to fetch, and from where.
        markers: Glob patterns of files, any of which marks its root.
        read_records: Lists the pictures under that root.
        required_pattern: A pattern that must match too. It rules out copies in which people have
            moved the pictures into class folders and left the lists behind.
        flags: The names of the user's flags that `read_records` reads.
    """

    name: str
    folder: str
    num_classes: int
    num_pictures: int
    download: str
    markers: tuple[str, ...]
    read_records: Callable[[Path, DataOptions], list[Record]]
    required_pattern: str = "*"
    flags: tuple[str, ...] = ()

    def find_root(self, folder: Path) -> Path | None:
        """Returns `folder` or its only subfolder, whichever holds the benchmark, or `None`."""
        inner = [path for path in folder.glob("*") if path.is_dir() and path.name[0] not in "._"]
        candidates = [folder, *inner] if len(inner) == 1 else [folder]
        for root in candidates:
            has_marker = any(next(root.glob(marker), None) for marker in self.markers)
            if has_marker and next(root.glob(self.required_pattern), None):
                return root
        return None

    def read(self, location: Location) -> Reading | None:
        """Lists the benchmark's pictures. Returns `None` if the folder does not hold it."""
        root = self.find_root(location.path)
        if not root:
            return None
        fault = "its lists are damaged or do not agree"
        with parsing_as(self.name, root, f"It needs {self.download}.", fault):
            return Reading(self.name, self.read_records(root, location.options), self.flags)


def _read_pairs(path: Path) -> dict[str, str]:
    """Reads a file whose lines each have a key, white space and a value."""
    return dict(line.split(maxsplit=1) for line in read_lines(path))


def _read_aircraft(root: Path, _: DataOptions) -> list[Record]:
    """Lists FGVC-Aircraft by variant. It trains on trainval, as the papers do."""
    data = root / "data" if (root / "data").is_dir() else root
    return [
        Record(str(data / "images" / f"{key}.jpg"), variant, split)
        for split, part in (("train", "trainval"), ("test", "test"))
        for key, variant in _read_pairs(data / f"images_variant_{part}.txt").items()
    ]


def _read_matlab_variable(path: Path, name: str) -> Any:
    import scipy.io  # Here, so that --help need not wait for it.

    try:
        return scipy.io.loadmat(io.BytesIO(path.read_bytes()), simplify_cells=True)[name]
    except scipy.io.matlab.MatReadError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _read_cars(root: Path, _: DataOptions) -> list[Record]:
    """Lists Stanford Cars. The test labels may lie in the devkit or beside it."""
    devkit = root / "devkit"
    names = _read_matlab_variable(devkit / "cars_meta.mat", "class_names")
    test_folder = devkit if (devkit / CARS_TEST_LABELS).exists() else root
    lists = {"train": devkit / "cars_train_annos.mat", "test": test_folder / CARS_TEST_LABELS}
    return [
        Record(str(root / f"cars_{split}" / row["fname"]), names[row["class"] - 1], split)
        for split, path in lists.items()
        for row in _read_matlab_variable(path, "annotations")
    ]


def _read_cub(root: Path, _: DataOptions) -> list[Record]:
    """Lists CUB-200-2011 in its official split."""
    names = _read_pairs(root / "classes.txt")
    labels = _read_pairs(root / "image_class_labels.txt")
    splits = {"1": "train", "0": "test"}
    is_training = _read_pairs(root / "train_test_split.txt")
    return [
        Record(str(root / "images" / path), names[labels[key]], splits[is_training[key]])
        for key, path in _read_pairs(root / "images.txt").items()
    ]


def _read_dtd(root: Path, options: DataOptions) -> list[Record]:
    """Lists one fold of DTD. As on the poster, one part trains and two are scored."""
    return [
        Record(str(root / "images" / path), path.split("/")[0], split)
        for part, split in (("train", "train"), ("val", "test"), ("test", "test"))
        for path in read_lines(root / "labels" / f"{part}{options.fold}.txt")
    ]


def _read_category_ids(root: Path, part: str) -> dict[str, int]:
    """Reads each picture's category from the long-tail papers' list file or the official JSON."""
    listed = root / f"iNaturalist18_{part}.txt"
    if listed.exists():
        return {path: int(category) for path, category in _read_pairs(listed).items()}
    if not (root / f"{part}2018.json").exists():
        caveat(f"{root} has no {part}2018.json, so that split is empty.")
        return {}
    contents = json.loads(read_text(root / f"{part}2018.json"))
    paths = {image["id"]: image["file_name"] for image in contents["images"]}
    return {paths[row["image_id"]]: row["category_id"] for row in contents["annotations"]}


def _read_inaturalist(root: Path, _: DataOptions) -> list[Record]:
    """Lists iNaturalist 2018.

    Its split files have only the classes' numbers. Their names and ranks are in `categories.json`.
    """
    categories_file = root / "categories.json"
    categories = read_json(categories_file) if categories_file.exists() else []
    names = unique_names({row["id"]: row["name"] for row in categories})
    lineages = {row["id"]: ranks.lineage_of_category(row) for row in categories}
    return [
        Record(
            f"{root}/{path}",
            names[category] if names else f"{category:04d}",
            split,
            lineage=lineages.get(category, ()),
        )
        for part, split in (("train", "train"), ("val", "test"))
        for path, category in _read_category_ids(root, part).items()
    ]


def _read_pets(root: Path, _: DataOptions) -> list[Record]:
    """Lists Oxford Pets by breed, which is a picture's name without its number."""
    return [
        Record(str(root / "images" / f"{stem}.jpg"), stem.rpartition("_")[0], split)
        for split, part in (("train", "trainval"), ("test", "test"))
        for stem in _read_pairs(root / "annotations" / f"{part}.txt")
    ]


def _read_places365(root: Path, options: DataOptions) -> list[Record]:
    """Lists Places365, whose pictures may lie under `--image_root`."""
    # "/b/bakery/shop 31" is the class bakery/shop.
    categories = _read_pairs(root / "categories_places365.txt")
    names = {number: path.split("/", 2)[2] for path, number in categories.items()}
    pictures = Path(options.image_root or root).expanduser().absolute()
    records = []
    for split, (listing, folders) in PLACES_PARTS.items():
        if not (root / listing).exists():
            caveat(f"{root} has no {listing}, so that split is empty.")
            continue
        candidates = (pictures / name for name in folders)
        folder = next(filter(Path.is_dir, candidates), pictures)
        records += [
            Record(f"{folder}/{path.lstrip('/')}", names[number], split)
            for path, number in _read_pairs(root / listing).items()
        ]
    return records


def _read_tiny_imagenet(root: Path, _: DataOptions) -> list[Record]:
    """Lists Tiny ImageNet. Its classes are WordNet ids, which `words.txt` gives names."""
    train = root / "train"
    by_id = [
        Record(str(path), path.relative_to(train).parts[0], "train")
        for path in find_pictures(train)
    ]
    for name, wordnet_id, *_box in map(str.split, read_lines(root / "val/val_annotations.txt")):
        by_id.append(Record(str(root / "val/images" / name), wordnet_id, "test"))
    words = _read_pairs(root / "words.txt") if (root / "words.txt").exists() else {}
    wordnet_ids = {record.label for record in by_id}
    names = unique_names({key: words.get(key, key).split(",")[0] for key in wordnet_ids})
    return [record._replace(label=names[record.label]) for record in by_id]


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
        read_records=_read_aircraft,
    ),
    Benchmark(
        name="Stanford Cars",
        folder="cars",
        num_classes=196,
        num_pictures=8144,
        download=f"cars_train.tgz, cars_test.tgz, car_devkit.tgz and {CARS_TEST_LABELS} from a "
        "mirror of Stanford Cars (its own site is gone)",
        markers=("devkit/cars_meta.mat",),
        read_records=_read_cars,
    ),
    Benchmark(
        name="CUB-200-2011",
        folder="cub200",
        num_classes=200,
        num_pictures=5994,
        download="the files of CUB_200_2011.tgz from "
        "https://www.vision.caltech.edu/datasets/cub_200_2011",
        markers=("image_class_labels.txt",),
        read_records=_read_cub,
    ),
    Benchmark(
        name="DTD",
        folder="dtd",
        num_classes=47,
        num_pictures=1880,
        download="the files of dtd-r1.0.1.tar.gz from https://www.robots.ox.ac.uk/~vgg/data/dtd",
        markers=("labels/train1.txt",),
        read_records=_read_dtd,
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
        read_records=_read_inaturalist,
    ),
    Benchmark(
        name="Oxford-IIIT Pet",
        folder="pets",
        num_classes=37,
        num_pictures=3680,
        download="the files of images.tar.gz and annotations.tar.gz from "
        "https://www.robots.ox.ac.uk/~vgg/data/pets",
        markers=("annotations/trimaps",),
        read_records=_read_pets,
        required_pattern="annotations/trainval.txt",
    ),
    Benchmark(
        name="Places365",
        folder="places365",
        num_classes=365,
        num_pictures=1_803_460,
        download="filelist_places365-standard.tar, train_256_places365standard.tar and val_256.tar "
        "from http://places2.csail.mit.edu",
        markers=tuple(listing for listing, _ in PLACES_PARTS.values()),
        read_records=_read_places365,
        flags=("image_root",),
    ),
    Benchmark(
        name="Tiny ImageNet",
        folder="tiny-imagenet-200",
        num_classes=200,
        num_pictures=100_000,
        download="the files of tiny-imagenet-200.zip from http://cs231n.stanford.edu",
        markers=("val/val_annotations.txt",),
        read_records=_read_tiny_imagenet,
        required_pattern="val/images/*.*",
    ),
)
