"""One reader per kind of source, and the choice between them."""

from pathlib import Path

from bcn_keras.data.index import Index, Record
from bcn_keras.data.long_tail import cut_long_tail
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import aircraft, cars, cub, dtd, inaturalist
from bcn_keras.data.sources.archive import Archive
from bcn_keras.data.sources.folders import read_folders
from bcn_keras.data.sources.manifest import OnConflict, read_manifest
from bcn_keras.data.sources.tfds import read_tfds
from bcn_keras.errors import UserError

ARCHIVES: tuple[Archive, ...] = (
    aircraft.ARCHIVE,
    cars.ARCHIVE,
    cub.ARCHIVE,
    dtd.ARCHIVE,
    inaturalist.ARCHIVE,
)


class NotDownloadedError(UserError):
    """A benchmark is missing from the place where its recipe looks."""

    def __init__(self, archive: Archive, path: Path) -> None:
        super().__init__(
            f"{archive.name} is not in {path}. Download {archive.download}, and unpack them "
            "there. If you have it elsewhere, give --data=FOLDER."
        )
        self.archive = archive


def read_index(settings: DataSettings, on_conflict: OnConflict | None = None) -> Index:
    """Lists the pictures of `settings.data`, without opening any."""
    index = Index.from_records(_read_records(settings, on_conflict))
    if settings.imbalance_ratio > 1 and index.counts().any():
        index = cut_long_tail(index, settings.imbalance_ratio, settings.imbalance_seed)
    return index


def _read_records(settings: DataSettings, on_conflict: OnConflict | None) -> list[Record]:
    if not settings.data:
        raise UserError("--data is missing. Give it a folder of class folders, or a CSV file.")
    if settings.data.startswith("tfds:"):
        return read_tfds(settings.data.removeprefix("tfds:"))
    path = Path(settings.data).expanduser().absolute()
    if path.is_file():
        return read_manifest(path, settings, on_conflict)
    for archive in ARCHIVES:
        if root := archive.find(path):
            return archive.read(root, settings)
    if path.is_dir() and (records := read_folders(path)):
        return records

    for archive in ARCHIVES:
        if path.parts[-2:] == ("data", archive.folder):
            raise NotDownloadedError(archive, path)
    problem = "holds no class folders with pictures" if path.is_dir() else "does not exist"
    raise UserError(
        f"--data={settings.data} {problem}. Give a folder with one subfolder of pictures for each "
        "class, or a CSV file."
    )
