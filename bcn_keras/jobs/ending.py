"""The ending that all jobs share: claim the run folder, make the run, store it, and sum it up."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import log
from bcn_keras.common.files import atomic, remove, write_text
from bcn_keras.common.options import as_flags
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pool import NO_PICTURES
from bcn_keras.dataset.table import Dataset
from bcn_keras.jobs.finalize import NewRun
from bcn_keras.jobs.records import pool_fingerprint, unused_flags
from bcn_keras.jobs.run_folder import claim, stored_work
from bcn_keras.reports.report import write_results, write_untested
from bcn_keras.reports.summary import summarize_job
from bcn_keras.runs.migrate import as_known_to, comparable_record, read_metrics
from bcn_keras.runs.record import (
    CHECKPOINTS,
    CLASS_SCORES,
    FORMAT_VERSION,
    IN_TRAINING,
    MODEL,
    NEAR_DUPLICATES,
    NOVELTY,
    RUN_FLAGS,
    SAVEPOINTS,
    TRADE_OFF,
    RunRecord,
    write_arrays,
    write_pictures,
)


class Job(NamedTuple):
    """A job's run folder, and all that tells the job from another one in that folder.

    Attributes:
        record: The run's record, as it stands before any training.
        table: The checked pictures.
        pool: The unlabelled pictures.
        teacher_digest: For a student, the digest of its teacher's model.
        flag: The flag that names the folder, for messages.
    """

    folder: Path
    record: RunRecord
    table: Dataset
    pool: Dataset = NO_PICTURES
    teacher_digest: str = ""
    flag: str = "workdir"


def complete(job: Job, make_run: Callable[[], NewRun], workers: Workers | None = None) -> None:
    """Makes and stores the job's run, unless it has finished before, and prints its summary.

    Args:
        job: The folder, and what identifies the job.
        make_run: Does the job's own work. Every worker calls it, while the chief locks the folder.
        workers: The job's workers. Only the chief touches the folder.

    Raises:
        UserError: If the folder holds another run, or another job is running in it.
    """
    workers = workers or Workers()
    with contextlib.ExitStack() as lock:

        def claim_folder() -> bool:
            record = _as_stored_release_would_record(job)
            return lock.enter_context(claim(job.folder, record, job.flag)).finished

        is_finished = workers.on_chief(claim_folder)
        if is_finished:
            log.info("The run in %s is already finished.", job.folder)
        else:
            began = time.monotonic()
            new_run = make_run()
            if workers.is_chief:
                _store(new_run)
                log.info("Finished after %.0f s.", time.monotonic() - began)
        log.info(
            "%s", workers.on_chief(lambda: summarize_job(job.folder, read_metrics(job.folder)))
        )


def _as_stored_release_would_record(job: Job) -> RunRecord:
    """Returns the job's record, with fingerprints that can be compared with any stored job's.

    An older release may have begun that job, and have identified its pictures in another way.
    """
    stored = stored_work(job.folder)
    if stored is None:
        return job.record
    pool = pool_fingerprint(as_known_to(stored, job.pool), job.teacher_digest)
    return dataclasses.replace(
        comparable_record(job.record, stored, job.table), pool_fingerprint=pool
    )


def _store(new_run: NewRun) -> None:
    """Writes the run's files. The record comes last, since it marks the run as finished."""
    run, table, recipe, scored = new_run
    folder = run.folder
    if scored:
        write_results(folder, run, scored)
    else:
        write_untested(run)
    with atomic(folder / MODEL, durable=True) as draft:
        run.model.save(draft)
    write_arrays(folder / NOVELTY, run.decision.novelty)
    write_arrays(folder / TRADE_OFF, run.decision.trade_off)
    write_arrays(folder / CLASS_SCORES, run.decision.class_scores)
    write_arrays(folder / NEAR_DUPLICATES, run.near_duplicates)
    write_pictures(folder, table)
    unused = unused_flags(run.record.flags, recipe)
    flags = {name: value for name, value in run.record.flags.items() if name not in unused}
    write_text(folder / RUN_FLAGS, "\n".join(as_flags(flags)) + "\n")
    dataclasses.replace(run.record, finished=True, format_version=FORMAT_VERSION).write(folder)
    if not run.record.flags.get("keep_checkpoints"):
        remove(folder / CHECKPOINTS)
    remove(folder / SAVEPOINTS)
    remove(folder / IN_TRAINING)
    run.convert_head()
