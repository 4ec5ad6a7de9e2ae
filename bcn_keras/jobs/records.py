"""Makes a new run's record, whose flags repeat the job from any working directory."""

import dataclasses
import glob
import os
from pathlib import Path

from bcn_keras.common.options import Flags
from bcn_keras.dataset.pool import NO_PICTURES, fingerprint
from bcn_keras.dataset.table import Dataset
from bcn_keras.models.backbones import RANDOM_WEIGHTS
from bcn_keras.models.backbones.presets import PRESETS
from bcn_keras.readers.corrections import correction_files
from bcn_keras.readers.lists.paths import paths_in
from bcn_keras.readers.options import DataOptions
from bcn_keras.runs.record import RunRecord
from bcn_keras.training.recipe.defaults import Draft
from bcn_keras.training.recipe.options import PoolOptions
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.tuning.checkpoints import Checkpointer

PATH_FLAGS = (
    *("data", "image_root", "backbone", "second_backbone", "weights"),
    *("init_from", "add_to", "model", "classes", "class_names", "unlabelled", "rename"),
)


def new_record(
    request: Request, table: Dataset, pool: Dataset = NO_PICTURES, teacher_digest: str = ""
) -> RunRecord:
    """Returns a job's record as it stands before the race and the search.

    Args:
        request: The user's flags and the job's facts.
        table: The checked pictures.
        pool: The checked unlabelled pictures.
        teacher_digest: For a student, the digest of its teacher's model.
    """
    flags = with_absolute_paths(dict(Draft(request).flags))
    del flags["workdir"], flags["dry_run"]
    return RunRecord(
        request=flags,
        flags=flags,
        data_fingerprint=table.fingerprint(),
        class_names=list(table.class_names),
        class_counts=request.counts.tolist(),
        decisions_fingerprint=table.decisions_fingerprint(),
        given=sorted((request.given.keys() - request.chosen_before) & flags.keys()),
        pool_fingerprint=pool_fingerprint(pool, teacher_digest),
    )


def pool_fingerprint(pool: Dataset, teacher_digest: str) -> str | None:
    """Returns a digest of the unlabelled pictures and the teacher, or `None` without either."""
    return fingerprint(pool, teacher_digest) if len(pool) or teacher_digest else None


def as_trained(record: RunRecord, recipe: Recipe, checkpointer: Checkpointer) -> RunRecord:
    """Returns the record with the flags that training has ended on, and its epochs' figures."""
    flags = record.request | with_absolute_paths(recipe.values())
    return dataclasses.replace(record, flags=flags, history=checkpointer.history)


def unused_flags(flags: Flags, recipe: Recipe) -> set[str]:
    """Returns the names of the flags that play no part in the recipe or in reading the data."""
    unread = DataOptions.of(flags).unread() | PoolOptions.of(flags).unread()
    return (Recipe.flags().keys() - recipe.values().keys()) | unread.keys()


def with_absolute_paths(flags: Flags) -> Flags:
    """Returns the flags with every path made absolute."""
    flags = dict(flags)
    for name in filter(flags.get, PATH_FLAGS):
        takes_presets = name.endswith(("backbone", "weights"))
        is_preset = takes_presets and flags[name] in (RANDOM_WEIGHTS, *PRESETS)
        path = Path(flags[name]).expanduser()
        if not is_preset and path.exists():
            flags[name] = str(path.absolute())
    if flags.get("unlabelled"):
        flags["unlabelled"] = ",".join(map(_absolute_pattern, paths_in(flags["unlabelled"])))
    if flags.get("detections"):
        flags["detections"] = ",".join(map(os.path.abspath, paths_in(flags["detections"])))
    if flags.get("corrections"):
        flags["corrections"] = ",".join(map(str, correction_files(flags["corrections"])))
    return flags


def _absolute_pattern(pattern: str) -> str:
    """Anchors a path or a pattern. A bracket in the working directory's name is no wildcard."""
    here = os.getcwd()
    return os.path.join(here if os.path.exists(pattern) else glob.escape(here), pattern)
