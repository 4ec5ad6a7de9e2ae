"""What the readers of benchmark archives share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.layout import Reading, Request
from bcn_keras.data.sources.text import read_text
from bcn_keras.errors import UserError, first_line

Key = TypeVar("Key")


@dataclass(frozen=True)
class Archive:
    """A benchmark as its official archives unpack.

    Attributes:
        name: What people call it.
        folder: The folder under `data/` where the recipes look for it.
        num_classes: For a dry run before it is downloaded.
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
    download: str
    markers: tuple[str, ...]
    records: Callable[[Path, DataSettings], list[Record]]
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

    def read(self, request: Request) -> Reading | None:
        if not (root := self.find(request.path)):
            return None
        try:
            return Reading(self.name, self.records(root, request.settings), self.flags)
        except UserError:
            raise
        except FileNotFoundError as error:
            problem = f"{error.filename} is missing"
        except (KeyError, IndexError, TypeError, ValueError) as error:
            problem = f"its lists are damaged or do not agree ({first_line(error)})"
        raise UserError(
            f"{root} looks like {self.name}, but {problem}. It needs {self.download}."
        ) from None


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_pairs(path: Path) -> dict[str, str]:
    """Lines of a key, white space and a value."""
    return dict(line.split(maxsplit=1) for line in read_lines(path))


def told_apart(names: dict[Key, str]) -> dict[Key, str]:
    """Classes that share a name get their keys after it."""
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}
