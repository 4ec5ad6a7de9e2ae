"""Claims a run folder for a job, without ever overwriting another run."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from bcn_keras.common.errors import UserError
from bcn_keras.common.files import remove
from bcn_keras.common.options import Flags
from bcn_keras.jobs.records import PATH_FLAGS, unused_flags
from bcn_keras.models.backbones.weights import UnavailableError
from bcn_keras.runs.migrate import read_record
from bcn_keras.runs.record import CHECKPOINTS, RECORD, RunRecord
from bcn_keras.training.recipe.recipe import Recipe

LOCK = ".lock"

# These may change between two starts of one job. Fingerprints stand in for `data` and `model`.
FREE_FLAGS = (
    *("data", "image_root", "corrections", "boxes", "strict_pictures"),
    *("detections", "min_confidence"),
    *("checkpoint_minutes", "score_every", "keep_checkpoints"),
    *("strategy", "cpu_replicas", "accumulation_steps", "xla", "model"),
    *("classes", "unlabelled", "max_unlabelled", "rename", "class_names", "find_groups"),
)


@contextlib.contextmanager
def claim(folder: Path, record: RunRecord, flag: str = "workdir") -> Iterator[RunRecord]:
    """Locks `folder` for the job of `record`, and makes it if need be.

    Yields:
        The stored record if the job has already finished there, and otherwise `record`.

    Raises:
        UserError: If the folder holds other files or another run, or a job is running in it.
            The message names the folder by its `flag`.
    """
    if folder.is_file():
        raise UserError(f"--{flag}={folder} is a file. Give a new folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / RECORD).exists() and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds other files, and is no run folder. Give a new --{flag}.")
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another job is running in {folder}. Give a new --{flag}.") from None
    with lock:
        for draft in list(folder.glob("**/.draft-*")):  # A killed job has left these half written.
            remove(draft)
        stored = stored_work(folder)
        if stored:
            changes = differences(stored, record)
            if changes:
                raise UserError(
                    f"{folder} already holds another run: {'; '.join(changes)}. "
                    f"Give a new --{flag}, or delete that one."
                )
            yield stored if stored.finished else record
            return
        record.write(folder)
        try:
            yield record
        except UnavailableError:  # No weights, so nothing was done, and nothing is left behind.
            if is_new:
                shutil.rmtree(folder, ignore_errors=True)
            raise


def stored_work(folder: Path) -> RunRecord | None:
    """Returns the folder's record, if its job has finished or has saved a checkpoint.

    A job that stopped before its first checkpoint has left nothing to lose.
    """
    if not (folder / RECORD).is_file():
        return None
    stored = read_record(folder)
    has_work = stored.finished or any((folder / CHECKPOINTS).glob("*.npz"))
    return stored if has_work else None


def differences(old: RunRecord, new: RunRecord) -> list[str]:
    """Lists, in words, what makes `new` another job than `old`."""
    if old.model_fingerprint != new.model_fingerprint:
        return ["its model is another"]
    found = []
    if old.data_fingerprint != new.data_fingerprint:
        found.append(_data_difference(old, new))
    elif old.decisions_fingerprint not in (None, new.decisions_fingerprint):
        found.append("the corrections have changed")
    if old.pool_fingerprint != new.pool_fingerprint:
        teacher = " or the teacher" if new.teacher else ""
        found.append(f"the unlabelled pictures{teacher} differ")

    # The flags that the old job ended on, which its `run.flags` holds, are the same job too.
    unused = unused_flags(old.flags, Recipe.of(old.flags)) - {*new.given}
    ended_on = {name: value for name, value in old.flags.items() if name not in unused}
    if _changed_flags(ended_on, new.request):
        found += _changed_flags(old.request, new.request)
    return found


def _changed_flags(old: Flags, new: Flags) -> list[str]:
    changes = []
    for name, before in old.items():
        now = new.get(name, before)
        if name not in FREE_FLAGS and _without_folder(name, now) != _without_folder(name, before):
            changes.append(f"--{name} was {before} and is now {now}")
    return changes


def _without_folder(flag: str, value: Any) -> Any:
    """Cuts a path to its file's name, so that a job can move to another folder or machine."""
    return Path(value).name if flag in PATH_FLAGS and value and Path(value).is_absolute() else value


def _data_difference(old: RunRecord, new: RunRecord) -> str:
    before, after = (
        f"{sum(record.class_counts):,} training pictures in {len(record.class_names):,} classes"
        for record in (old, new)
    )
    if before == after:
        return "the data's pictures, labels or splits have changed"
    return f"the data had {before} and now has {after}"
