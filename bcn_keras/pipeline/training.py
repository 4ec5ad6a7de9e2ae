"""The `train` command's job: check, plan, fit, score once, and store."""

import contextlib
import dataclasses
import time
from pathlib import Path

import numpy as np

from bcn_keras.console import log
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.index import Index, Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import NotDownloadedError
from bcn_keras.distribute.strategy import make_strategy, uses_gpu
from bcn_keras.distribute.workers import Workers
from bcn_keras.errors import UserError
from bcn_keras.finetune.journal import Journal
from bcn_keras.metrics.scores import Scored, summarize
from bcn_keras.models.acceleration import has_bfloat16
from bcn_keras.pipeline import announcing
from bcn_keras.pipeline.building import Stores
from bcn_keras.pipeline.calibrating import calibrate
from bcn_keras.pipeline.faults import explained
from bcn_keras.pipeline.fitting import Fitted, fit
from bcn_keras.pipeline.gathering import gather, warn_of_dropped_classes
from bcn_keras.pipeline.racing import race
from bcn_keras.recipe.choices import Flags, Situation
from bcn_keras.recipe.plan import Plan
from bcn_keras.recipe.settings import Job
from bcn_keras.reports import results
from bcn_keras.runs import folder, own_data
from bcn_keras.runs.judge import Evidence
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.run import Run


def train(given: Flags) -> bool:
    """Runs the job of the `given` flags, or goes on with it. Gives whether its run is here."""
    job = Job.from_values(given)
    if not (job.workdir or job.dry_run):
        raise UserError("--workdir is missing. Give a new folder for the run.")
    workers, workdir = Workers(make_strategy(job.hardware)), Path(job.workdir).expanduser()

    with explained(workers), contextlib.ExitStack() as held:
        if workers.on_chief(lambda: _began_without_boxes(job)):
            job = Job.from_values(given := {"boxes": False} | given)
        index = _index_for_dry_run(job) if job.dry_run else gather(job)
        # Before any picture is opened, so that bad flags are refused at once.
        plan = Plan.make(given, situation_of(job, index, workers))
        announcing.warn_of_idle_flags(plan, list(given))
        if job.init_from and plan.situation.origin:
            warn_of_dropped_classes(plan.situation.origin, index)
        if job.dry_run:
            announcing.announce(plan, index)
            announcing.describe_models(plan)
            log.info("Dry run: no weights were downloaded, and nothing was trained or written.")
            return False

        index = check_pictures(index, job.dataset.strict_pictures)
        plan = Plan.make(given, plan.situation.with_data(_trainable(index, job.dataset)))
        announcing.announce(plan, index)
        record = new_record(plan, index)
        _require_one_job(workers, record)
        if workers.on_chief(lambda: held.enter_context(folder.claim(workdir, record)).finished):
            log.info("The run in %s is already finished.", workdir)
        else:
            if (job.add_to or job.corrections) and workers.is_chief:
                own_data.write(workdir, index)
            _run(plan, index, Journal(workdir, workers), record)
        log.info("%s", workers.on_chief(lambda: summarize(Run.open(workdir).metrics)))
    return workers.is_chief


def _job_so_far(job: Job) -> RunRecord | None:
    return folder.work_in(Path(job.workdir).expanduser()) if job.workdir else None


def _began_without_boxes(job: Job) -> bool:
    stored = _job_so_far(job)
    return stored is not None and "boxes" not in stored.request


def _index_for_dry_run(job: Job) -> Index:
    try:
        return gather(job)
    except NotDownloadedError as missing:
        log.warning("%s This dry run makes up one picture for each of its classes.", missing)
        return Index.from_records(Record("", str(i)) for i in range(missing.archive.num_classes))


def _trainable(index: Index, dataset: DataSettings) -> Index:
    trained = [index.class_names[i] for i in np.flatnonzero(index.counts())]
    if len(trained) < 2:
        found = f"only one class, {trained[0]}," if trained else "no pictures"
        raise UserError(
            f"--data={dataset.data} has {found} to train on. It needs two classes or more."
        )
    return index


def situation_of(job: Job, index: Index, workers: Workers) -> Situation:
    def job_so_far() -> tuple[int, Flags]:
        stored = _job_so_far(job)
        return (stored.format_version, stored.request) if stored else (0, {})

    version, request = workers.on_chief(job_so_far)
    old, flag = (job.add_to, "add_to") if job.add_to else (job.init_from, "init_from")
    origin = Run.open(old, flag) if old else None
    if origin:
        with workers.strategy.scope():
            origin.model  # noqa: B018  (its weights must be made on every replica)
    return Situation(
        on_gpu=uses_gpu(job.hardware),
        has_bfloat16=workers.is_alone and has_bfloat16(),  # Other machines may lack it.
        replicas=workers.strategy.num_replicas_in_sync,
        origin=origin,
        format_1=request if version == 1 else None,
        batch_so_far=request.get("batch_size", 0),
    ).with_data(_trainable(index, job.dataset))


def _require_one_job(workers: Workers, own: RunRecord) -> None:
    if workers.is_alone:
        return
    chiefs = RunRecord(**workers.on_chief(lambda: dataclasses.asdict(own)))
    differences = folder.differences(chiefs, own)
    if workers.anywhere(bool(differences)):
        details = f" Against the chief, {'; '.join(differences)}." if differences else ""
        raise UserError(f"Every worker needs the same flags and pictures.{details}")


def new_record(plan: Plan, index: Index) -> RunRecord:
    names, counts = list(index.class_names), plan.situation.counts.tolist()
    record = RunRecord(plan.flags, plan.flags, index.fingerprint(), names, counts)
    # A job of format 1 stays one until it ends, however often it stops.
    return dataclasses.replace(record, format_version=1) if plan.situation.format_1 else record


def conclude(fitted: Fitted, record: RunRecord) -> tuple[Run, Scored]:
    """The calibrated run, and its answers for the most independent pictures that there are."""
    record = dataclasses.replace(
        record,
        flags=fitted.plan.flags,
        class_norms=np.round(fitted.classifier.class_norms(), 6).tolist(),
        precision=fitted.store.precision,
        search=list(fitted.start.trials),
        class_lineages=list(map(list, fitted.index.lineages)) if any(fitted.index.lineages) else [],
        **fitted.start.lessons,
    )
    record, trust, novel = calibrate(fitted, record)
    run = Run(fitted.classifier.as_model(), record, trust=trust)
    return run, _score(run, fitted, novel)


def _run(plan: Plan, index: Index, journal: Journal, record: RunRecord) -> None:
    began = time.monotonic()
    stores = Stores(journal.workers.strategy)
    announcing.announce_race(plan, index)
    plan, raced = race(plan, stores, index.split("train"))
    store = stores.open(plan)
    stores.built.clear()  # The losers' weights.
    announcing.announce_work(plan, index, store)
    fitted = fit(plan, index, store, journal)
    run, scored = conclude(fitted, dataclasses.replace(record, history=journal.history, race=raced))
    if journal.workers.is_chief:
        results.write_results(journal.folder, run, scored)
        journal.plot("final", 0, scored.metrics)
        folder.finish(journal.folder, run, fitted.plan.idle)
        report = journal.folder / results.REPORT
        log.info("Finished after %.0f s. The report is %s.", time.monotonic() - began, report)


def _score(run: Run, fitted: Fitted, novel_in_folds: np.ndarray) -> Scored:
    """On the test split; failing that val, then the folds, then the training pictures."""
    split, start = fitted.index.reported_split(), fitted.start
    part = fitted.index.split(split)
    if split == "train" and (folds := start.held_out):
        logits = (
            start.estimate().logits * run.record.temperature if start.estimate else folds.logits
        )
        evidence = map(Evidence, logits, novel_in_folds)
        return run.judge.score("folds", part.take(np.asarray(folds.rows)), evidence)
    if split == "train":
        log.warning("No picture could be held out: the figures are those of the training pictures.")
    return run.score(split, part, fitted.outputs(part))
