"""The `train` command's job: check, plan, fit, score once, and store."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.analysis import results
from bcn_keras.analysis.metrics import Scored, summarize
from bcn_keras.console import log
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.index import Index
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError
from bcn_keras.models.backbones import BACKBONES, build_backbone
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import require_features
from bcn_keras.models.settings import RANDOM_WEIGHTS
from bcn_keras.runs import folder
from bcn_keras.runs.loading import Run
from bcn_keras.runs.record import RunRecord
from bcn_keras.training import planning
from bcn_keras.training.faults import explained
from bcn_keras.training.fitting import Fitted, fit
from bcn_keras.training.journal import Journal
from bcn_keras.training.plan import Plan
from bcn_keras.training.scoring import score
from bcn_keras.training.settings import TrainSettings
from bcn_keras.training.sources import FrozenBackbone
from bcn_keras.training.strategy import make_strategy
from bcn_keras.training.team import Team
from bcn_keras.training.warm_start import with_inherited_flags


def train(given: dict[str, Any]) -> None:
    """Runs the job that the `given` flags describe, or goes on with it if it was cut off."""
    given = with_inherited_flags(given)
    settings = TrainSettings.from_values(given)
    if not (settings.workdir or settings.dry_run):
        raise UserError("--workdir is missing. Give a new folder for the run.")
    team = Team(make_strategy(settings.hardware))
    if settings.dry_run:
        planning.dry_run(given, team.strategy)
        return
    workdir = Path(settings.workdir).expanduser()

    with explained(team), contextlib.ExitStack() as held:
        index = read_index(settings.source)
        planning.plan_for(
            given, index, team.strategy
        )  # Refuses bad flags before any picture opens.
        index = check_pictures(index, settings.source.strict_pictures)
        plan = planning.plan_for(given, index, team.strategy)
        planning.announce(plan, index, team.strategy)
        flags, counts = stored_flags(plan.settings), index.counts().tolist()
        record = RunRecord(flags, flags, index.fingerprint(), list(index.class_names), counts)
        _require_one_job(team, record)

        frozen = load_backbone(plan.settings, team.strategy)
        if team.on_chief(lambda: held.enter_context(folder.claim(workdir, record)).finished):
            log.info("The run in %s is already finished.", workdir)
        else:
            _run(plan, index, frozen, Journal(workdir, team), record)
        log.info("%s", team.on_chief(lambda: summarize(results.read_metrics(workdir))))


def load_backbone(settings: TrainSettings, strategy: tf.distribute.Strategy) -> FrozenBackbone:
    keras.utils.set_random_seed(settings.seed)
    with strategy.scope():
        origin = Run.open(settings.init_from) if settings.init_from else None
        if origin:
            backbone = Classifier.from_model(origin.model).backbone
        else:
            backbone = build_backbone(settings.model, settings.pictures.image_size)
    require_features(backbone.output, settings.model)
    use_cache = settings.schedule.cache_features
    return FrozenBackbone(backbone, settings.pictures, strategy, use_cache, origin=origin)


def stored_flags(settings: TrainSettings) -> dict[str, Any]:
    """The flags that repeat a job from any working directory."""
    flags = {k: v for k, v in settings.values().items() if k not in ("workdir", "dry_run")}
    for name in folder.PATH_FLAGS:
        is_name = flags[name] in (RANDOM_WEIGHTS, *BACKBONES) and name in ("backbone", "weights")
        if flags[name] and not is_name and (path := Path(flags[name]).expanduser()).exists():
            flags[name] = str(path.absolute())
    return flags


def _require_one_job(team: Team, own: RunRecord) -> None:
    if team.is_alone:
        return
    chiefs = RunRecord(**team.on_chief(lambda: dataclasses.asdict(own)))
    differences = folder.differences(chiefs, own)
    if team.anywhere(bool(differences)):
        details = f" Against the chief, {'; '.join(differences)}." if differences else ""
        raise UserError(f"Every worker needs the same flags and pictures.{details}")


def _run(
    plan: Plan, index: Index, frozen: FrozenBackbone, journal: Journal, record: RunRecord
) -> None:
    began = time.monotonic()
    fitted = fit(plan, index, frozen, journal)
    scored = score(fitted)
    if journal.team.is_chief:
        _store(fitted, scored, journal, record)
        report = journal.folder / results.REPORT
        log.info("Finished after %.0f s. The report is %s.", time.monotonic() - began, report)


def _store(fitted: Fitted, scored: Scored, journal: Journal, record: RunRecord) -> None:
    record = dataclasses.replace(
        record,
        flags=stored_flags(fitted.settings),
        class_norms=np.round(fitted.classifier.class_norms(), 6).tolist(),
        history=journal.history,
        search=list(fitted.trials),
        **fitted.calibration._asdict(),
    )
    run = Run(fitted.classifier.as_model(), record)
    results.write_results(journal.folder, run, scored)
    journal.plot("final", 0, scored.metrics)
    folder.finish(journal.folder, run.model, record)
