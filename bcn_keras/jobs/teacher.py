"""The run that teaches a student: its pseudo-labels, and the pictures that are kept from both.

A teacher passes on what it has learnt of a picture through that picture's unlabelled look-alikes.
So a picture can measure the student only if no pseudo-label owes anything to it.
"""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import scipy.special

from bcn_keras.common.console import in_silence
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pool import NO_PICTURES, PseudoLabels
from bcn_keras.dataset.table import Dataset
from bcn_keras.jobs.requests import make_request
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.fitting import fit_classifier
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.resolving import resolve_recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer

PROGRESS_TITLE = "Asking the teacher"


@dataclasses.dataclass(frozen=True)
class Teacher:
    """A finished run, and its table of pictures, which says what it has learnt from."""

    run: StoredRun
    table: Dataset

    @property
    def can_forget(self) -> bool:
        """Whether all that it has learnt lies in a head that can be solved again."""
        record = self.run.record
        is_solved = bool(record.search) and Recipe.of(record.flags).ends_with_probe
        return is_solved and "backbone" not in self.table.seen_by

    @property
    def has_learnt_any(self) -> bool:
        """Whether it has learnt from any of the table's pictures, which a stranger's has not."""
        return len(self._learnt_keys) > 0

    def hold_out_unseen(self, dataset: Dataset) -> Dataset:
        """Moves the training pictures that the teacher has not learnt from to the val split."""
        is_unseen = (dataset.splits == "train") & ~np.isin(dataset.keys, self._learnt_keys)
        return dataclasses.replace(dataset, splits=np.where(is_unseen, "val", dataset.splits))

    def pseudo_label(self, pool: Dataset, train: Dataset) -> PseudoLabels:
        """Returns calibrated probabilities for the `pool`.

        If the teacher can forget, they come from no labels but those of `train`.
        """
        if self.can_forget and not {*self._learnt_keys} <= {*train.keys}:
            logits = self._logits_of_new_head(pool, train)
        else:
            logits = self.run.calibrated_logits(pool.records(), PROGRESS_TITLE)
        return PseudoLabels(pool, scipy.special.softmax(logits, axis=1))

    @property
    def _learnt_keys(self) -> np.ndarray:
        return self.table.keys[self.table.seen_by != ""]

    def _logits_of_new_head(self, pool: Dataset, train: Dataset) -> np.ndarray:
        """Solves the teacher's head on `train` alone, and returns its calibrated logits of `pool`.

        It is the head that `--add_to` would fit, with no search.
        """
        record, workers = self.run.record, Workers()
        request = make_request({"add_to": str(self.run.folder)}, workers).with_data(train)
        if record.named_classes:
            request = dataclasses.replace(request, named_share=float(np.mean(request.counts == 0)))
        with tempfile.TemporaryDirectory() as scratch, in_silence():
            fitted = fit_classifier(
                resolve_recipe(request),
                train,
                Backbones(workers, request.origin),
                Checkpointer(Path(scratch), workers),
                pool=pool if record.unlabelled_used else NO_PICTURES,
            )
        return fitted.logits(pool, PROGRESS_TITLE) / fitted.temperature()
