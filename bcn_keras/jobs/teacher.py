"""What a run tells its student, and which pictures are kept from both.

A teacher passes on what it has learnt of a picture through that picture's unlabelled look-alikes.
So pictures can measure the student only if no guess owes anything to them.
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
from bcn_keras.jobs.train import request_of
from bcn_keras.runs import cached_outputs
from bcn_keras.runs.stored_run import StoredRun, all_of
from bcn_keras.training.fitting import fit_classifier
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer

ASKING = "Asking the teacher"


@dataclasses.dataclass(frozen=True)
class Teacher:
    """A `run`, and its `table`, which says what it has learnt from."""

    run: StoredRun
    table: Dataset

    @property
    def can_forget(self) -> bool:
        """Whether all that it has learnt lies in a head that can be solved again."""
        record = self.run.record
        is_solved = bool(record.search) and Recipe.of(record.flags).ends_with_probe
        return is_solved and "backbone" not in self.table.seen_by

    def with_own_hold_out(self, dataset: Dataset) -> Dataset:
        """With the training pictures that it has not learnt from as the val split."""
        is_unseen = (dataset.splits == "train") & ~np.isin(dataset.keys, self._learnt)
        return dataclasses.replace(dataset, splits=np.where(is_unseen, "val", dataset.splits))

    def guesses(self, pool: Dataset, train: Dataset) -> PseudoLabels:
        """From no labels but those of `train`, as far as it can forget the others."""
        if self.can_forget and not {*self._learnt} <= {*train.keys}:
            logits = self._logits_of_new_head(pool, train)
        else:
            outputs = all_of(
                records := pool.records(), cached_outputs.outputs(self.run, records, ASKING)
            )
            logits = np.stack([each["logits"] for each in outputs]) / self.run.record.temperature
        return PseudoLabels(pool, scipy.special.softmax(logits, axis=1))

    @property
    def _learnt(self) -> np.ndarray:
        return self.table.keys[self.table.seen_by != ""]

    def _logits_of_new_head(self, pool: Dataset, train: Dataset) -> np.ndarray:
        """Calibrated. It is the head that `--add_to` would fit, with no search."""
        record, workers = self.run.record, Workers()
        request = request_of({"add_to": str(self.run.folder)}, workers).with_data(train)
        named_share = np.mean(request.counts == 0) * bool(record.named_classes)
        request = dataclasses.replace(request, named_share=float(named_share))
        own_pool = pool if record.unlabelled_used else NO_PICTURES
        with tempfile.TemporaryDirectory() as scratch, in_silence():
            fitted = fit_classifier(
                request, train, Checkpointer(Path(scratch), workers), pool=own_pool
            )
        return fitted.logits(pool, ASKING) / fitted.temperature()
