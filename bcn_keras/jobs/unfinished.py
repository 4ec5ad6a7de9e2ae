"""Scores a job that has not finished, by its newest checkpoint."""

import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any

from bcn_keras.common.console import caveat, collecting_caveats
from bcn_keras.common.errors import UserError
from bcn_keras.inference.trade_off import Thresholds
from bcn_keras.reports.evaluation import evaluate, output_folder
from bcn_keras.reports.options import EvaluateOptions
from bcn_keras.runs.migrate import read_record
from bcn_keras.runs.record import FORMAT_VERSION, IN_TRAINING, MODEL, PICTURES
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.tuning.in_training import rebuild_model


def evaluate_checkpoint(folder: Path, options: EvaluateOptions) -> dict[str, Any]:
    """Does what `evaluate` does, on a temporary run that is made of the checkpoint."""
    if options.min_recall:
        raise UserError("--min_recall needs held-out scores, which a job has once it has finished.")
    model, flags, checkpoint = rebuild_model(folder)
    started = read_record(folder)
    record = dataclasses.replace(
        started,
        flags=started.flags | flags,
        history=checkpoint.history,
        format_version=FORMAT_VERSION,
        **Thresholds()._asdict(),
    )
    options = dataclasses.replace(options, output=str(output_folder(folder, options)))
    with tempfile.TemporaryDirectory() as scratch, collecting_caveats():
        run_folder = Path(scratch, folder.resolve().name)
        record.write(run_folder)
        model.save(run_folder / MODEL)
        shutil.copyfile(folder / IN_TRAINING / PICTURES, run_folder / PICTURES)
        caveat(
            f"The run has not finished. This is its checkpoint after {len(checkpoint.history)} "
            f"whole epochs, at step {checkpoint.step} of its stage. Its scores are not calibrated, "
            "so no answer is sure."
        )
        return evaluate(StoredRun(run_folder, record, record.decision(None, None), model), options)
