"""Places365-Standard. Its test labels are secret, so its validation set is the test split."""

from pathlib import Path

from bcn_keras.console import caveat
from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.archive import Archive, read_pairs

# Each list, and where its pictures unpack to in either size. torchvision adds "_standard".
PARTS = {
    "train": (
        "places365_train_standard.txt",
        ("data_256", "data_large", "data_256_standard", "data_large_standard"),
    ),
    "test": ("places365_val.txt", ("val_256", "val_large")),
}


def _records(root: Path, settings: DataSettings) -> list[Record]:
    # "/b/bakery/shop 31" is the class bakery/shop.
    categories = read_pairs(root / "categories_places365.txt")
    names = {number: path.split("/", 2)[2] for path, number in categories.items()}
    pictures = Path(settings.image_root or root).expanduser().absolute()
    records = []
    for split, (listing, folders) in PARTS.items():
        if not (root / listing).exists():
            caveat(f"{root} has no {listing}, so that split is empty.")
            continue
        folder = next((pictures / f for f in folders if (pictures / f).is_dir()), pictures)
        records += [
            Record(f"{folder}/{path.lstrip('/')}", names[number], split)
            for path, number in read_pairs(root / listing).items()
        ]
    return records


ARCHIVE = Archive(
    name="Places365",
    folder="places365",
    num_classes=365,
    download="filelist_places365-standard.tar, train_256_places365standard.tar and val_256.tar "
    "from http://places2.csail.mit.edu",
    markers=tuple(listing for listing, _ in PARTS.values()),
    records=_records,
    flags=("image_root",),
)
