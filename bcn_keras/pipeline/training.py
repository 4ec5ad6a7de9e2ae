"""The `train` command's job: check, plan, fit, score once, and store."""

import contextlib
import dataclasses
import time
from pathlib import Path

import numpy as np

from bcn_keras.console import caveats, collecting_caveats, log
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.dataset import Dataset, Record, digest_of
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import NotDownloadedError
from bcn_keras.data.splits import Splits
from bcn_keras.distribute.strategy import make_strategy, uses_gpu
from bcn_keras.distribute.workers import Workers
from bcn_keras.errors import UserError
from bcn_keras.finetune.journal import Journal
from bcn_keras.metrics.scores import Scored, summarize
from bcn_keras.models.acceleration import has_bfloat16
from bcn_keras.pipeline import announcing, scoring
from bcn_keras.pipeline.building import Stores
from bcn_keras.pipeline.calibrating import calibrate
from bcn_keras.pipeline.faults import explained
from bcn_keras.pipeline.fitting import Fitted, fit
from bcn_keras.pipeline.gathering import gather
from bcn_keras.pipeline.racing import race
from bcn_keras.recipe.choices import Flags, Situation
from bcn_keras.recipe.plan import Plan
from bcn_keras.recipe.settings import Job
from bcn_keras.reports import results
from bcn_keras.runs import folder, migrate
from bcn_keras.runs.judge import Evidence
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.run import Run


def train(given: Flags) -> bool:
    """Runs the job of the `given` flags, or goes on with it. Gives whether its run is here."""
    job = Job.from_values(given)
    if not (job.workdir or job.dry_run):
        raise UserError("--workdir is missing. Give a new folder for the run.")
    workers, workdir = Workers(make_strategy(job.hardware)), Path(job.workdir).expanduser()

    with explained(workers), collecting_caveats(), contextlib.ExitStack() as held:
        if workers.on_chief(lambda: _began_without_boxes(job)):
            job = Job.from_values(given := {"boxes": False} | given)
        table = _table_for_dry_run(job) if job.dry_run else gather(job)
        # Before the pictures are checked, so that bad flags are refused at once.
        plan = Plan.make(given, situation_of(job, table.usable(), workers))
        announcing.warn_of_idle_flags(plan, list(given))
        if job.dry_run:
            announcing.announce(plan, table)
            announcing.describe_models(plan)
            log.info("Dry run: no weights were downloaded, and nothing was trained or written.")
            return False

        table = check_pictures(table, job.dataset.strict_pictures)
        if plan.search:  # It solves the head afresh, which forgets what the old one had learnt.
            table = dataclasses.replace(
                table, seen_by=np.where(table.seen_by == "head", "", table.seen_by)
            )
        dataset = _trainable(for_fitting(table), job.dataset)
        plan = Plan.make(given, plan.situation.with_data(dataset))
        announcing.announce(plan, dataset)
        record = new_record(plan, table)
        _require_one_job(workers, record)

        def is_finished() -> bool:
            comparable = migrate.comparable(record, _job_so_far(job), table)
            return held.enter_context(folder.claim(workdir, comparable)).finished

        if workers.on_chief(is_finished):
            log.info("The run in %s is already finished.", workdir)
        else:
            _run(plan, table, dataset, Journal(workdir, workers), record)
        log.info("%s", workers.on_chief(lambda: summarize(Run.open(workdir).metrics)))
    return workers.is_chief


def _job_so_far(job: Job) -> RunRecord | None:
    return folder.work_in(Path(job.workdir).expanduser()) if job.workdir else None


def _began_without_boxes(job: Job) -> bool:
    stored = _job_so_far(job)
    return stored is not None and "boxes" not in stored.request


def _table_for_dry_run(job: Job) -> Dataset:
    try:
        return gather(job)
    except NotDownloadedError as missing:
        log.warning("%s This dry run makes up one picture for each of its classes.", missing)
        return Dataset.from_records(Record("", str(i)) for i in range(missing.archive.num_classes))


def for_fitting(table: Dataset) -> Dataset:
    """The usable pictures, less any val or test one whose unit is trained on."""
    return table.take(table.is_usable & ~Splits.of(table).leaked())


def _trainable(dataset: Dataset, settings: DataSettings) -> Dataset:
    trained = [dataset.class_names[i] for i in np.flatnonzero(dataset.counts())]
    if len(trained) < 2:
        found = f"only one class, {trained[0]}," if trained else "no pictures"
        raise UserError(
            f"--data={settings.data} has {found} to train on. It needs two classes or more."
        )
    return dataset


def situation_of(job: Job, dataset: Dataset, workers: Workers) -> Situation:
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
    ).with_data(_trainable(dataset, job.dataset))


def _require_one_job(workers: Workers, own: RunRecord) -> None:
    if workers.is_alone:
        return
    chiefs = RunRecord(**workers.on_chief(lambda: dataclasses.asdict(own)))
    differences = folder.differences(chiefs, own)
    if workers.anywhere(bool(differences)):
        details = f" Against the chief, {'; '.join(differences)}." if differences else ""
        raise UserError(f"Every worker needs the same flags and pictures.{details}")


def new_record(plan: Plan, table: Dataset) -> RunRecord:
    names, counts = list(table.class_names), plan.situation.counts.tolist()
    decided = sorted(table.keys[table.labelled_by == "review"])
    decisions = digest_of(repr(decided).encode())
    record = RunRecord(plan.flags, plan.flags, table.fingerprint(), names, counts, decisions)
    # A job of format 1 stays one until it ends, however often it stops.
    return dataclasses.replace(record, format_version=1) if plan.situation.format_1 else record


def conclude(fitted: Fitted, record: RunRecord, table: Dataset) -> tuple[Run, Dataset, Scored]:
    """The calibrated run, its table, and its answers for the most independent pictures."""
    record = dataclasses.replace(
        record,
        flags=fitted.plan.flags,
        class_norms=np.round(fitted.classifier.class_norms(), 6).tolist(),
        precision=fitted.store.precision,
        search=list(fitted.start.trials),
        class_lineages=list(map(list, table.lineages)) if any(table.lineages) else [],
        **fitted.start.lessons,
    )
    record, trust, twins, novel = calibrate(fitted, record)
    run, table = (
        Run(fitted.classifier.as_model(), record, trust=trust, twins=twins),
        _after(fitted, table),
    )
    return run, table, _score(run, fitted, table, novel)


def _after(fitted: Fitted, table: Dataset) -> Dataset:
    """With what the model has now learnt from."""
    trained = {*fitted.dataset.split("train").keys}
    is_trained = np.array([key in trained for key in table.keys], bool)
    part = "backbone" if any(stage.trains_backbone for stage in fitted.plan.stages) else "head"
    is_deeper = is_trained & (table.seen_by != "backbone")
    return dataclasses.replace(table, seen_by=np.where(is_deeper, part, table.seen_by))


def _run(plan: Plan, table: Dataset, dataset: Dataset, journal: Journal, record: RunRecord) -> None:
    began = time.monotonic()
    stores = Stores(journal.workers.strategy)
    announcing.announce_race(plan, dataset)
    plan, raced = race(plan, stores, dataset.split("train"))
    store = stores.open(plan)
    stores.built.clear()  # The losers' weights.
    announcing.announce_work(plan, dataset, store)
    fitted = fit(plan, dataset, store, journal)
    record = dataclasses.replace(record, history=journal.history, race=raced)
    run, table, scored = conclude(fitted, record, table)
    if journal.workers.is_chief:
        results.write_results(journal.folder, run, scored)
        journal.plot("final", 0, scored.metrics)
        folder.finish(journal.folder, run, table, fitted.plan.idle)
        report = journal.folder / results.REPORT
        log.info("Finished after %.0f s. The report is %s.", time.monotonic() - began, report)


def _score(run: Run, fitted: Fitted, table: Dataset, novel_in_folds: np.ndarray) -> Scored:
    """On the test split; failing that val, then the folds, then the training pictures."""
    start, train = fitted.start, fitted.dataset.split("train")
    parts = [("test", table.split("test")), ("val", table.split("val"))]
    parts += [("val", fitted.dataset.split("val"))] * bool(fitted.plan.val_fraction)
    for split, part in parts:
        if scored := scoring.score(run, split, part, table, fitted.outputs):
            return scored
    if folds := start.held_out:
        logits = (
            start.estimate().logits * run.record.temperature if start.estimate else folds.logits
        )
        evidence = map(Evidence, logits, novel_in_folds)
        scored = run.judge.score("folds", train.take(np.asarray(folds.rows)), evidence)
        return dataclasses.replace(scored, caveats=caveats())
    log.warning("No picture could be held out: the figures are those of the training pictures.")
    scored = scoring.score(run, "train", train, table, fitted.outputs)
    assert scored
    return scored
