"""Writing a run folder, without ever overwriting another run."""

import contextlib
import dataclasses
import glob
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from bcn_keras.common.errors import UserError
from bcn_keras.common.files import atomic, remove, write_text
from bcn_keras.common.options import Flags, as_flags
from bcn_keras.dataset.table import Dataset
from bcn_keras.models.backbones import RANDOM_WEIGHTS
from bcn_keras.models.backbones.presets import PRESETS
from bcn_keras.models.backbones.weights import UnavailableError
from bcn_keras.readers.corrections import files_in
from bcn_keras.readers.lists.paths import paths_in
from bcn_keras.readers.options import DataOptions
from bcn_keras.runs import cached_outputs
from bcn_keras.runs.migrate import read_record
from bcn_keras.runs.record import (
    CHECKPOINTS,
    FORMAT_VERSION,
    MODEL,
    NOVELTY,
    RECORD,
    RUN_FLAGS,
    SAVEPOINTS,
    TRADE_OFF,
    TWINS,
    RunRecord,
    write_arrays,
    write_pictures,
)
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.options import PoolOptions
from bcn_keras.training.recipe.recipe import Recipe

LOCK = ".lock"

# These may change between two starts of one job. Fingerprints stand in for `data` and `model`.
FREE_FLAGS = (
    *("data", "image_root", "corrections", "boxes", "strict_pictures", "checkpoint_minutes"),
    *("strategy", "cpu_replicas", "accumulation_steps", "xla", "model"),
    *("classes", "unlabelled", "max_unlabelled", "rename", "class_names", "find_groups"),
)
PATH_FLAGS = (
    *("data", "image_root", "backbone", "second_backbone", "weights"),
    *("init_from", "add_to", "model", "classes", "class_names", "unlabelled", "rename"),
)


@contextlib.contextmanager
def claim(folder: Path, record: RunRecord, flag: str = "workdir") -> Iterator[RunRecord]:
    """Locks `folder` for this job. Gives the stored record if the job has finished there."""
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
        for draft in list(folder.glob("**/.draft-*")):
            remove(draft)
        if stored := work_in(folder):
            if changed := differences(stored, record):
                raise UserError(
                    f"{folder} already holds another run: {'; '.join(changed)}. "
                    f"Give a new --{flag}, or delete that one."
                )
            yield stored if stored.finished else record
        else:
            record.write(folder)
            try:
                yield record
            except UnavailableError:  # Nothing has been done, so nothing is left behind.
                if is_new:
                    shutil.rmtree(folder, ignore_errors=True)
                raise


def work_in(folder: Path) -> RunRecord | None:
    """The stored record. A job that stopped before its first checkpoint left nothing to lose."""
    stored = read_record(folder) if (folder / RECORD).is_file() else None
    has_work = stored and (stored.finished or any((folder / CHECKPOINTS).glob("*.npz")))
    return stored if has_work else None


def differences(old: RunRecord, new: RunRecord) -> list[str]:
    """What makes `new` another job. The old one's `run.flags` count as the same job."""

    def changes(flags: dict[str, Any]) -> list[str]:
        return [
            f"--{name} was {value} and is now {now}"
            for name, value in flags.items()
            if name not in FREE_FLAGS
            and _placeless(name, now := new.request.get(name, value)) != _placeless(name, value)
        ]

    if old.model_fingerprint != new.model_fingerprint:
        return ["its model is another"]
    data = [_data_difference(old, new)] if old.data_fingerprint != new.data_fingerprint else []
    if not data and old.decisions_fingerprint not in (None, new.decisions_fingerprint):
        data = ["the corrections have changed"]
    if old.pool_fingerprint != new.pool_fingerprint:
        data.append("the unlabelled pictures" + " or the teacher" * bool(new.teacher) + " differ")
    idle = _idle(old.flags, Recipe.of(old.flags)) - {*new.given}
    taken = {name: value for name, value in old.flags.items() if name not in idle}
    return data + (changes(taken) and changes(old.request))


def _idle(flags: Flags, recipe: Recipe) -> set[str]:
    """The flags that neither the `recipe` nor the reading of the data has taken."""
    unread = DataOptions.of(flags).unread() | PoolOptions.of(flags).unread()
    return (Recipe.flags().keys() - recipe.values().keys()) | unread.keys()


def _placeless(name: str, value: Any) -> Any:
    """A file counts by its name alone, so that a job can move to another folder or machine."""
    return Path(value).name if name in PATH_FLAGS and value and Path(value).is_absolute() else value


def _data_difference(stored: RunRecord, new: RunRecord) -> str:
    before, after = (
        f"{sum(r.class_counts):,} training pictures in {len(r.class_names):,} classes"
        for r in (stored, new)
    )
    if before == after:
        return "the data's pictures, labels or splits have changed"
    return f"the data had {before} and now has {after}"


def finish(run: StoredRun, table: Dataset, recipe: Recipe) -> None:
    """Stores the model. The record comes last, since it is what marks the run as finished.

    `run.flags` leaves out the flags that the `recipe` has not taken.
    """
    folder, idle = run.folder, _idle(run.record.flags, recipe)
    with atomic(folder / MODEL, durable=True) as draft:
        run.model.save(draft)
    write_arrays(folder / NOVELTY, run.decision.novelty)
    write_arrays(folder / TRADE_OFF, run.decision.trade_off)
    write_arrays(folder / TWINS, run.twins)
    write_pictures(folder, table)
    flags = {name: value for name, value in run.record.flags.items() if name not in idle}
    write_text(folder / RUN_FLAGS, "\n".join(as_flags(flags)) + "\n")
    dataclasses.replace(run.record, finished=True, format_version=FORMAT_VERSION).write(folder)
    remove(folder / SAVEPOINTS)
    cached_outputs.prepare(run)


def with_absolute_paths(flags: Flags) -> Flags:
    """So that they repeat the job from any working directory."""
    flags = dict(flags)
    for name in filter(flags.get, PATH_FLAGS):
        takes_names = name.endswith(("backbone", "weights"))
        is_name = takes_names and flags[name] in (RANDOM_WEIGHTS, *PRESETS)
        if not is_name and (path := Path(flags[name]).expanduser()).exists():
            flags[name] = str(path.absolute())
    if flags.get("unlabelled"):
        flags["unlabelled"] = ",".join(map(_absolute_pattern, paths_in(flags["unlabelled"])))
    if flags.get("corrections"):
        flags["corrections"] = ",".join(map(str, files_in(flags["corrections"])))
    return flags


def _absolute_pattern(pattern: str) -> str:
    """Anchors a path or a pattern. A bracket in the working directory's name is no wildcard."""
    here = os.getcwd()
    return os.path.join(here if os.path.exists(pattern) else glob.escape(here), pattern)
