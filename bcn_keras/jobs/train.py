"""The `train` command's job: read the data, check it, fit a classifier, score it and store it."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.console import caveat, collecting_caveats, log, some
from bcn_keras.common.devices import open_devices
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.pool import NO_PICTURES, check_pool
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.splits import without_leaks
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.inference.recall import wanted_recalls
from bcn_keras.jobs import dry_run, run_folder
from bcn_keras.jobs.ending import Job, complete
from bcn_keras.jobs.failures import explaining_failures
from bcn_keras.jobs.finalize import NewRun, finalize
from bcn_keras.jobs.plan import announce_plan, warn_of_idle_flags
from bcn_keras.jobs.records import as_trained, new_record
from bcn_keras.jobs.requests import make_request
from bcn_keras.jobs.training_data import FROM_NAMES_FLAGS, TrainingData, gather_training_data
from bcn_keras.readers.layouts import tfds
from bcn_keras.readers.long_tail import cut_long_tail
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import NotDownloadedError
from bcn_keras.reports.evaluation import with_comparison
from bcn_keras.reports.scores import Scored
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import inherit_draws
from bcn_keras.training.fitting import fit_classifier
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.options import PoolOptions, TrainOptions
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.resolving import idle_flags, resolve_recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer


class _Setup(NamedTuple):
    """A job's data, and how it will be trained on.

    Attributes:
        table: All the pictures, with those that are discarded or unreadable.
        dataset: The pictures to train, calibrate and test on.
        pool: The unlabelled pictures.
        named_classes: The classes that `--classes` has named, here or in an earlier run.
        renames: The renames of `--rename`, from the oldest run on.
    """

    request: Request
    recipe: Recipe
    table: Dataset
    dataset: Dataset
    pool: Dataset
    named_classes: list[str]
    renames: list[dict[str, str]]


def train(given: Flags) -> bool:
    """Runs the job of the `given` flags, or goes on with it.

    Returns:
        Whether the run is on this machine. After a dry run it is not, and in a cluster only the
        chief has it.
    """
    options = TrainOptions.of(given)
    options.require_workdir()
    if options.class_names:
        raise UserError("--class_names names the outputs of a --model. Did you mean --classes?")
    workers = open_devices(options.devices)
    workdir = Path(options.workdir).expanduser()

    with explaining_failures(workers), collecting_caveats():
        # Checking the pictures can take an hour, so bad flags and long jobs are told of first.
        setup = _read_data(given, options, workers)
        if options.dry_run:
            dry_run.rehearse(setup.recipe, setup.request, setup.dataset, len(setup.pool), workers)
            return False
        is_long = dry_run.is_long(setup.recipe, setup.request.num_pictures + len(setup.pool))
        if is_long and workers.is_alone and not run_folder.stored_work(workdir):
            dry_run.forecast(setup.recipe, setup.request, setup.dataset, len(setup.pool), workers)

        setup = _check_data(setup, options)
        record = dataclasses.replace(
            new_record(setup.request, setup.table, setup.pool),
            named_classes=setup.named_classes,
            renames=setup.renames,
        )
        _require_same_job_everywhere(record, workers)
        job = Job(workdir, record, setup.table, setup.pool)
        complete(job, lambda: _make_run(setup, record, Checkpointer(workdir, workers)), workers)
    return workers.is_chief


def _read_data(given: Flags, options: TrainOptions, workers: Workers) -> _Setup:
    """Lists the pictures without checking them, and refuses flags that cannot work on them."""
    request = make_request(given, workers)
    table, named_classes, renames = _gather_or_invent(options, request.origin)
    if not request.origin and _classes_without_pictures(table).intersection(named_classes):
        request = dataclasses.replace(request, given=FROM_NAMES_FLAGS | request.given)
    dataset = table.usable()
    _require_two_classes(dataset, options)
    request = request.with_data(dataset)
    recipe = resolve_recipe(request)
    vocabulary = Vocabulary(dataset.class_names, renames)
    wanted_recalls(recipe.min_recall, vocabulary)  # It checks the names.

    idle = idle_flags(request, recipe)
    warn_of_idle_flags(options.pool.unread() | idle | options.dataset.unread(), given)
    pool = NO_PICTURES
    if "unlabelled" not in idle:
        pool = PoolOptions.of(request.given).listed(request.given, table)
    return _Setup(request, recipe, table, dataset, pool, named_classes, renames)


def _check_data(setup: _Setup, options: TrainOptions) -> _Setup:
    """Decodes every picture once, and resolves the recipe for those that can be used."""
    table = check_pictures(setup.table, options.dataset.strict_pictures)
    if setup.recipe.probe:  # It solves the head afresh, which forgets what an old one had learnt.
        seen_by = np.where(table.seen_by == "head", "", table.seen_by)
        table = dataclasses.replace(table, seen_by=seen_by)
    dataset = without_leaks(table)
    _require_two_classes(dataset, options)

    without_pictures = _classes_without_pictures(dataset)
    by_name = without_pictures & {*setup.named_classes} if setup.recipe.reads_names else set()
    if by_name:
        caveat(f"These classes are known by their names alone: {some(sorted(by_name))}.")
    unlearnable = sorted(without_pictures - by_name)
    if unlearnable:
        caveat(
            f"These classes have no training picture, and cannot be learnt: {some(unlearnable)}."
        )

    named_share = len(by_name) / len(dataset.class_names)
    request = dataclasses.replace(setup.request.with_data(dataset), named_share=named_share)
    return setup._replace(
        request=request,
        recipe=resolve_recipe(request),
        table=table,
        dataset=dataset,
        pool=check_pool(setup.pool, table),
    )


def _make_run(setup: _Setup, record: RunRecord, checkpointer: Checkpointer) -> NewRun:
    """Fits the classifier, calibrates it and scores it."""
    origin, workers = setup.request.origin, checkpointer.workers
    announce_plan(setup.recipe, setup.request.replicas)
    backbones = Backbones(workers, origin)
    fitted = fit_classifier(setup.recipe, setup.dataset, backbones, checkpointer, setup.pool)
    record = as_trained(record, fitted.recipe, checkpointer)
    new_run = finalize(fitted, record, setup.table, checkpointer.folder, origin)

    scored = new_run.scored
    if scored and workers.is_chief:
        if origin and record.flags["add_to"]:
            scored = _compare_with_old_run(scored, origin, record.flags["data"])
            inherit_draws(origin.folder, checkpointer.folder)
        checkpointer.log_to_tensorboard("final", 0, scored.metrics)
    return new_run._replace(scored=scored)


def _compare_with_old_run(scored: Scored, origin: StoredRun, data: str) -> Scored:
    """Adds how the run of `--add_to` does on the same pictures, where they are new to both."""
    if scored.split in ("test", "val", "folds"):
        # Opened again, since tuning has changed the weights that are loaded.
        scored = with_comparison(scored, StoredRun.open(origin.folder), data)
    if not scored.comparison:
        log.info(
            "No test picture is new to both runs. `evaluate --against` compares them on others."
        )
    return scored


def _gather_or_invent(options: TrainOptions, origin: StoredRun | None) -> TrainingData:
    """Gathers the job's pictures. A dry run makes up those of a benchmark that is not here."""
    sizes = tfds.size_if_not_downloaded(options.dataset.data) if options.dry_run else None
    if sizes:
        log.warning(
            "%s is not downloaded yet. This dry run makes up its pictures.", options.dataset.data
        )
        return _invented(*sizes, options.dataset)
    try:
        return gather_training_data(options, origin)
    except NotDownloadedError as missing:
        if not options.dry_run:
            raise UserError(f"{missing} --dry_run says how long the job would take.") from None
        log.warning("%s This dry run makes up its pictures.", missing)
        benchmark = missing.benchmark
        return _invented(benchmark.num_classes, benchmark.num_pictures, options.dataset)


def _invented(num_classes: int, num_pictures: int, options: DataOptions) -> TrainingData:
    """Returns a table of pictures that have no files, cut to any long tail that is asked for."""
    one_of_each = Dataset.from_records(Record("", str(label)) for label in range(num_classes))
    table = one_of_each.take(np.arange(num_pictures) % num_classes)
    if options.imbalance_ratio > 1:
        table = cut_long_tail(table, DataOptions(imbalance_ratio=options.imbalance_ratio))
    return TrainingData(table, [], [])


def _classes_without_pictures(dataset: Dataset) -> set[str]:
    return {dataset.class_names[label] for label in np.flatnonzero(dataset.counts() == 0)}


def _require_two_classes(dataset: Dataset, options: TrainOptions) -> None:
    trained = [dataset.class_names[label] for label in np.flatnonzero(dataset.counts())]
    if len(trained) < 2:
        found = f"only one class, {trained[0]}," if trained else "no pictures"
        data = options.dataset.data
        source = f"--data={data}" if data else f"--add_to={options.add_to}, as it is changed,"
        raise UserError(f"{source} has {found} to train on. It needs two classes or more.")


def _require_same_job_everywhere(record: RunRecord, workers: Workers) -> None:
    """Raises `UserError` on every worker if any has other flags or pictures than the chief."""
    if workers.is_alone:
        return
    chiefs_record = RunRecord(**workers.on_chief(lambda: dataclasses.asdict(record)))
    differences = run_folder.differences(chiefs_record, record)
    if workers.anywhere(bool(differences)):
        details = f" Against the chief, {'; '.join(differences)}." if differences else ""
        raise UserError(f"Every worker needs the same flags and pictures.{details}")
