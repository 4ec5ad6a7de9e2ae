"""Guards a user's files: an output replaces a file only if that is as a command left it.

A hidden ledger in each output folder lists the digests of what the commands have written there.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from bcn_keras.common.errors import UserError
from bcn_keras.common.files import file_digest

LEDGER = ".bcn_keras_outputs"


def is_unedited_output(file: Path) -> bool:
    """Returns whether a command has written the file, and nobody has changed it since."""
    ledger = file.with_name(LEDGER)
    return ledger.is_file() and _ledger_line(file) in ledger.read_bytes().splitlines(keepends=True)


def unedited_outputs_in(folder: Path) -> list[Path]:
    """Lists the files of a folder for which `is_unedited_output` holds."""
    if not os.path.isfile(folder / LEDGER):
        return []
    lines = (folder / LEDGER).read_bytes().splitlines()
    files = {folder / os.fsdecode(line.partition(b" ")[2]) for line in lines}
    return [file for file in files if file.is_file() and is_unedited_output(file)]


def require_replaceable(
    paths: Iterable[Path], inputs: Sequence[str | None] = (), flag: str = "output"
) -> None:
    """Checks that a command may write `paths`. Call it first, so that no work is done in vain.

    Args:
        paths: The files that the command is to write.
        inputs: The files that it reads.
        flag: The flag that the message tells the user to change.

    Raises:
        UserError: If a path is no regular file, is an input, or holds what no command left there.
    """
    for path in filter(Path.exists, paths):
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "no regular file"
            raise UserError(f"{path} is {kind}. Give another --{flag}.")
        if any(file and os.path.isfile(file) and path.samefile(file) for file in inputs):
            raise UserError(f"{path} is this command's own input. Give another --{flag}.")
        if path.stat().st_size and not is_unedited_output(path):
            raise UserError(
                f"{path} holds something else than this command left there, such as your edits. "
                f"Move or delete it, or give another --{flag}."
            )


@contextlib.contextmanager
def replacing(*paths: Path, flag: str = "output") -> Iterator[None]:
    """Guards a block that writes `paths`, and then enters them in the ledger.

    They are checked again first, since the user may have saved one while the command ran.
    """
    require_replaceable(paths, flag=flag)
    yield
    for path in paths:
        with path.with_name(LEDGER).open("ab") as ledger:
            ledger.write(_ledger_line(path))


@contextlib.contextmanager
def claimed(path: Path, flag: str = "output") -> Iterator[None]:
    """Keeps any other job from writing the same output."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.with_name(f".{path.name}.lock")
    try:
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another job is writing {path}. Wait for it, or give another --{flag}."
        ) from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows deletes it on release.
                lock_file.unlink()


def _ledger_line(path: Path) -> bytes:
    return os.fsencode(f"{file_digest(path)} {path.name}\n")
