"""The `train` command's job: check, plan, fit, score once, and store."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.analysis import results
from bcn_keras.analysis.metrics import summarize
from bcn_keras.console import log
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.index import Index
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError
from bcn_keras.models.backbones import BACKBONES, build_backbone
from bcn_keras.models.heads import require_features
from bcn_keras.models.settings import RANDOM_WEIGHTS
from bcn_keras.runs import folder
from bcn_keras.runs.record import RunRecord
from bcn_keras.training import planning
from bcn_keras.training.fitting import fit
from bcn_keras.training.journal import Journal
from bcn_keras.training.plan import Plan
from bcn_keras.training.scoring import score
from bcn_keras.training.settings import TrainSettings
from bcn_keras.training.sources import FrozenBackbone
from bcn_keras.training.strategy import make_strategy


def train(given: dict[str, Any]) -> None:
    """Runs the job that the `given` flags describe, or goes on with it if it was cut off."""
    settings = TrainSettings.from_values(given)
    strategy = make_strategy(settings.hardware)
    if settings.dry_run:
        planning.dry_run(given, strategy)
        return
    if not settings.workdir:
        raise UserError("--workdir is missing. Give a new folder for the run.")
    workdir = Path(settings.workdir).expanduser()

    index = read_index(settings.source)
    planning.plan_for(given, index, strategy)  # Refuses bad flags before any picture is opened.
    index = check_pictures(index, settings.source.strict_pictures)
    plan = planning.plan_for(given, index, strategy)
    planning.announce(plan, index, strategy)
    frozen = load_backbone(plan.settings, strategy)

    flags = stored_flags(plan.settings)
    counts = index.counts().tolist()
    record = RunRecord(flags, flags, index.fingerprint(), list(index.class_names), counts)
    with folder.claim(workdir, record) as record:
        if record.finished:
            log.info("The run in %s is already finished.", workdir)
        else:
            _run(plan, index, frozen, workdir, record)
    log.info("%s", summarize(results.read_metrics(workdir)))


def load_backbone(settings: TrainSettings, strategy: tf.distribute.Strategy) -> FrozenBackbone:
    keras.utils.set_random_seed(settings.seed)
    with strategy.scope():
        backbone = build_backbone(settings.model, settings.pictures.image_size)
    require_features(backbone.output, settings.model)
    return FrozenBackbone(backbone, settings.pictures, strategy, settings.schedule.cache_features)


def stored_flags(settings: TrainSettings) -> dict[str, Any]:
    """The flags that repeat a job from any working directory."""
    flags = {k: v for k, v in settings.values().items() if k not in ("workdir", "dry_run")}
    for name in ("data", "weights", "backbone"):
        is_name = flags[name] in (None, RANDOM_WEIGHTS, *BACKBONES) and name != "data"
        if not is_name and (path := Path(flags[name]).expanduser()).exists():
            flags[name] = str(path.absolute())
    return flags


def _run(
    plan: Plan, index: Index, frozen: FrozenBackbone, workdir: Path, record: RunRecord
) -> None:
    began, journal = time.monotonic(), Journal(workdir)
    fitted = fit(plan, index, frozen, journal)
    scored = score(fitted)
    results.write_metrics(workdir, scored.metrics)
    results.write_predictions(
        workdir, scored.pictures, scored.ranking, fitted.calibration.unsure_below
    )
    journal.plot("final", 0, scored.metrics)
    record = dataclasses.replace(
        record,
        flags=stored_flags(fitted.settings),
        class_norms=np.round(fitted.classifier.class_norms(), 6).tolist(),
        history=journal.history,
        search=list(fitted.trials),
        **fitted.calibration._asdict(),
    )
    folder.finish(workdir, fitted.classifier.as_model(), record)
    log.info("Wrote %s after %.0f s.", workdir, time.monotonic() - began)
