"""The `train` command's job: check, plan, fit, score once, and store."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from bcn_keras.checks.options import CheckOptions
from bcn_keras.common.console import caveat, collecting_caveats, log, some
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import NO_ROOM
from bcn_keras.common.options import Flags
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers, make_strategy
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.pool import NO_PICTURES, check_pool, fingerprint
from bcn_keras.dataset.splits import for_fitting
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.jobs import run_folder
from bcn_keras.jobs.dry_run import is_long, tell_time
from bcn_keras.jobs.finalize import finalize
from bcn_keras.jobs.training_data import BY_NAMES, Gathered, gather
from bcn_keras.models.graphs import has_bfloat16
from bcn_keras.readers.reading import NotDownloadedError
from bcn_keras.reports.evaluation import compared
from bcn_keras.reports.report import REPORT, write_results
from bcn_keras.reports.scores import Scored, summarize
from bcn_keras.runs.migrate import as_known_to, comparable, read_metrics
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import inherit_draws
from bcn_keras.training.fitting import fit_classifier
from bcn_keras.training.messages import tell_idle_flags, tell_plan, tell_sizes
from bcn_keras.training.probe.race import ROUNDS, Race, entrants
from bcn_keras.training.recipe.automatic import Request
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.inheritance import inherited_flags
from bcn_keras.training.recipe.options import PoolOptions, TrainOptions
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer

RESUME = "The same command goes on from the last checkpoint, and only the work since is lost."
LOST_WORKER = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


def train(given: Flags) -> bool:
    """Runs the job of the `given` flags, or goes on with it. Gives whether its run is here."""
    job = TrainOptions.of(given)
    if not (job.workdir or job.dry_run):
        raise UserError("--workdir is missing. Give a new folder for the run.")
    if job.class_names:
        raise UserError("--class_names names the outputs of a --model. Did you mean --classes?")
    workers = Workers(make_strategy(job.devices.strategy, job.devices.cpu_replicas))
    workdir = Path(job.workdir).expanduser()
    with explained(workers), collecting_caveats(), contextlib.ExitStack() as held:
        request = request_of(given, workers)
        table, named, renames = _gathered(job, request.origin)
        if not request.origin and _without_pictures(table).intersection(named):
            request = dataclasses.replace(request, given=BY_NAMES | request.given)
        # Before the pictures are checked, so that bad flags are refused at once.
        request = request.with_data(_trainable(table.usable(), job))
        recipe = request.recipe()
        idle = request.idle(recipe)
        tell_idle_flags(job.pool.unread() | idle | job.dataset.unread(), given)
        contests = [name for name in ROUNDS if entrants(request, recipe, name, {})]
        pool = NO_PICTURES if "unlabelled" in idle else _listed_pool(request.flags(), table)
        if job.dry_run:
            tell_plan(request, recipe, contests)
            tell_sizes(recipe, request.origin, len(table.class_names))
            tell_time(recipe, request, table.usable(), len(pool), workers)
            log.info("Dry run: no weights were downloaded, and nothing was trained or written.")
            return False

        is_worth_timing = is_long(recipe, request.counts.sum() + len(pool))
        if is_worth_timing and workers.is_alone and not run_folder.work_in(workdir):
            # Before the check, which alone can take an hour.
            tell_time(recipe, request, table.usable(), len(pool), workers)
        table = check_pictures(table, job.dataset.strict_pictures)
        if recipe.probe:  # It solves the head afresh, which forgets what the old one had learnt.
            seen_by = np.where(table.seen_by == "head", "", table.seen_by)
            table = dataclasses.replace(table, seen_by=seen_by)
        dataset = _trainable(for_fitting(table), job)
        by_name = _without_pictures(dataset).intersection(named if recipe.reads_names else ())
        named_share = len(by_name) / len(dataset.class_names)
        request = dataclasses.replace(request.with_data(dataset), named_share=named_share)
        if by_name:
            caveat(f"These classes are known by their names alone: {some(sorted(by_name))}.")
        if absent := sorted(_without_pictures(dataset) - by_name):
            caveat(f"These classes have no training picture, and cannot be learnt: {some(absent)}.")
        pool = check_pool(pool, table)
        record = new_record(request, table, pool)
        record = dataclasses.replace(record, named_classes=named, renames=renames)
        _require_one_job(workers, record)

        def is_finished() -> bool:
            stored = run_folder.work_in(workdir)
            same_way = _with_pool(comparable(record, stored, table), as_known_to(stored, pool))
            return held.enter_context(run_folder.claim(workdir, same_way)).finished

        if workers.on_chief(is_finished):
            log.info("The run in %s is already finished.", workdir)
        else:
            tell_plan(request, request.recipe(), contests)
            _run(request, table, dataset, pool, Checkpointer(workdir, workers), record)
        log.info("%s", workers.on_chief(lambda: summarize(read_metrics(workdir))))
    return workers.is_chief


def request_of(given: Flags, workers: Workers) -> Request:
    """All but the facts of the data."""

    def begun() -> Flags:
        """A finished job is compared with what would be chosen now, on whatever devices."""
        workdir = given.get("workdir")
        if not (stored := workdir and run_folder.work_in(Path(workdir).expanduser())):
            return {}
        names = {"batch_size"} if stored.finished else stored.request.keys()
        return {name: stored.request[name] for name in names - {*stored.given}}

    flag = "add_to" if given.get("add_to") else "init_from"
    origin = StoredRun.open(given[flag], flag) if given.get(flag) else None
    if origin and origin.record.is_adopted:
        raise UserError(
            f"--{flag}={given[flag]} holds a model that your own script has trained. Go on with it "
            "there, and adopt it again."
        )
    if origin:
        with workers.strategy.scope():
            origin.model  # noqa: B018  (its weights must be made on every replica)
    inherited = inherited_flags(given, origin) if origin else {}
    chosen_before = inherited.keys() - given.keys() - {*(origin.record.given if origin else ())}
    return Request(
        inherited | given,
        chosen_before=frozenset(chosen_before),
        on_gpu=has_gpu(),
        has_bfloat16=workers.is_alone and has_bfloat16(),  # Other machines may lack it.
        replicas=workers.strategy.num_replicas_in_sync,
        origin=origin,
        begun=workers.on_chief(begun),
    )


def new_record(request: Request, table: Dataset, pool: Dataset = NO_PICTURES) -> RunRecord:
    flags = run_folder.with_absolute_paths(request.flags())
    del flags["workdir"], flags["dry_run"]
    given = sorted((request.given.keys() - request.chosen_before) & flags.keys())
    decisions = table.decisions_fingerprint()
    classes = list(table.class_names), request.counts.tolist()
    record = RunRecord(flags, flags, table.fingerprint(), *classes, decisions, given)
    return _with_pool(record, pool)


def _with_pool(record: RunRecord, pool: Dataset) -> RunRecord:
    return dataclasses.replace(record, pool_fingerprint=fingerprint(pool) if len(pool) else None)


def as_trained(record: RunRecord, recipe: Recipe, checkpointer: Checkpointer) -> RunRecord:
    """With the flags that the job has ended on, and its epochs' figures."""
    flags = record.request | run_folder.with_absolute_paths(recipe.values())
    return dataclasses.replace(record, flags=flags, history=checkpointer.history)


def _listed_pool(flags: Flags, table: Dataset) -> Dataset:
    return PoolOptions.of(flags).listed(flags, table)


def vectors_to_check(options: CheckOptions, dataset: Dataset) -> np.ndarray:
    """For `check_data`. The pass caches all that `train` will read, which saves it one."""
    named = {x: getattr(options, x) for x in ("recipe", "backbone", "weights", "image_size")}
    request = request_of(TrainOptions.given(named), Workers()).with_data(dataset)
    backbones = Backbones()
    if np.count_nonzero(request.counts) < 2:
        return backbones.open(request.recipe()).vectors(dataset)
    return backbones.open(Race(request, backbones, dataset.split("train")).run()).vectors(dataset)


def _run(
    request: Request,
    table: Dataset,
    dataset: Dataset,
    pool: Dataset,
    checkpointer: Checkpointer,
    record: RunRecord,
) -> None:
    began = time.monotonic()
    fitted = fit_classifier(request, dataset, checkpointer, pool=pool)
    record = as_trained(record, fitted.recipe, checkpointer)
    run, table, scored = finalize(fitted, record, table, checkpointer.folder, request.origin)
    if checkpointer.workers.is_chief:
        if (old := request.origin) and record.flags["add_to"]:
            scored = _before_and_after(scored, old, record.flags["data"])
            inherit_draws(old.folder, run.folder)
        write_results(run.folder, run, scored)
        checkpointer.plot("final", 0, scored.metrics)
        run_folder.finish(run, table, fitted.recipe)
        seconds = time.monotonic() - began
        log.info("Finished after %.0f s. The report is %s.", seconds, run.folder / REPORT)


def _before_and_after(scored: Scored, origin: StoredRun, data: str) -> Scored:
    if scored.split in ("test", "val", "folds"):
        # Opened again, since tuning has changed the weights that are loaded.
        scored = compared(scored, StoredRun.open(origin.folder), data)
    if not scored.comparison:
        log.info(
            "No test picture is new to both runs. `evaluate --against` compares them on others."
        )
    return scored


def _without_pictures(dataset: Dataset) -> set[str]:
    return {dataset.class_names[i] for i in np.flatnonzero(dataset.counts() == 0)}


def _gathered(job: TrainOptions, origin: StoredRun | None) -> Gathered:
    try:
        return gather(job, origin)
    except NotDownloadedError as missing:
        if not job.dry_run:
            raise UserError(f"{missing} --dry_run says how long the job would take.") from None
        log.warning("%s This dry run makes up its pictures.", missing)
        classes, pictures = missing.benchmark.num_classes, missing.benchmark.num_pictures
        one_each = Dataset.from_records(Record("", str(i)) for i in range(classes))
        return Gathered(one_each.take(np.arange(pictures) % classes), [], [])


def _trainable(dataset: Dataset, job: TrainOptions) -> Dataset:
    trained = [dataset.class_names[i] for i in np.flatnonzero(dataset.counts())]
    if len(trained) < 2:
        found = f"only one class, {trained[0]}," if trained else "no pictures"
        data = job.dataset.data
        source = f"--data={data}" if data else f"--add_to={job.add_to}, as it is changed,"
        raise UserError(f"{source} has {found} to train on. It needs two classes or more.")
    return dataset


def _require_one_job(workers: Workers, own: RunRecord) -> None:
    if workers.is_alone:
        return
    chiefs = RunRecord(**workers.on_chief(lambda: dataclasses.asdict(own)))
    differences = run_folder.differences(chiefs, own)
    if workers.anywhere(bool(differences)):
        details = f" Against the chief, {'; '.join(differences)}." if differences else ""
        raise UserError(f"Every worker needs the same flags and pictures.{details}")


@contextlib.contextmanager
def explained(workers: Workers) -> Iterator[None]:
    """Gives plain messages for what goes wrong under a running job."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise UserError(
            f"There is no room on the disk for {error.filename or 'the run'}. Free some. {RESUME}"
        ) from None
    except tf.errors.ResourceExhaustedError:
        raise UserError(
            "The device's memory is full. Double --accumulation_steps, and the job goes on where "
            "it was. Or, in a new --workdir, lower --batch_size or --image_size, or give "
            "--precision=mixed_float16."
        ) from None
    except LOST_WORKER as error:
        if workers.is_alone:
            raise
        raise UserError(
            f"Another worker has stopped ({first_line(error)}). Start them all again. {RESUME}"
        ) from None
