"""Answers a season on the devices that `--strategy` names, which may be those of several machines.

In a cluster the chief runs the command, and alone reads the labels and writes the results. Whenever
it needs answers, it tells the other workers for which subjects. All of them take turns through that
list, and exchange their answers as they go.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from bcn_keras.common.console import progress
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import file_digest
from bcn_keras.common.hardware import DeviceOptions
from bcn_keras.common.parallel import for_each_file
from bcn_keras.common.runtime import Deferred
from bcn_keras.dataset.pictures import warn_of_notes
from bcn_keras.dataset.table import Record
from bcn_keras.inference.decision import Decision, Prediction
from bcn_keras.inference.recall import RecallLimit
from bcn_keras.inference.trade_off import Thresholds
from bcn_keras.runs.deciding import for_subject
from bcn_keras.runs.record import MODEL
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.subjects import Subject

if TYPE_CHECKING:
    from bcn_keras.common.workers import Workers

Result = TypeVar("Result")
# Yields an answer for each subject, with so many labels, by a decision rule.
Answerer = Callable[[Sequence[Subject], int, Decision], Iterator[Prediction]]

SUBJECTS_PER_EXCHANGE = 64  # For each worker.
RESUME = "The answers so far are kept."

devices = Deferred("bcn_keras.common.devices")


def run_on_devices(
    job: Callable[[StoredRun, Answerer], Result],
    run: StoredRun,
    pictures: Sequence[Record],
    options: DeviceOptions,
) -> Result | None:
    """Runs a command's `job` on this machine, unless that is a worker which only helps the chief.

    Args:
        job: Takes the run on this machine's devices, and the way to answer the whole season.
        run: The model.
        pictures: The season's pictures, as this machine lists them.
        options: The user's flags.

    Returns:
        The job's result, or `None` on a worker other than the chief.
    """
    if options == DeviceOptions():  # The run takes any GPUs itself, and a CPU needs no TensorFlow.
        return job(run, run.answers)
    workers = devices.open_devices(options)
    if options.strategy != "multi_worker":
        run = run.on_devices(workers)
        return job(run, run.answers)

    season = _SharedSeason(run, pictures, workers)
    with workers.explaining_lost_worker(RESUME):
        season.require_same_everywhere()
        if not workers.is_chief:
            season.help_chief()
            return None
        with season.dismissing_workers():
            return job(run, season.answers)


class _SharedSeason:
    """A season that each worker has listed for itself. Messages name a picture by its position."""

    def __init__(self, run: StoredRun, pictures: Sequence[Record], workers: "Workers") -> None:
        self._run = run
        self._pictures = pictures
        self._workers = workers
        self._is_exchanging = False

    def require_same_everywhere(self) -> None:
        """Raises `UserError` on every worker if any has another run or other pictures."""
        sizes = for_each_file(_size_of_file, [picture.path for picture in self._pictures])
        listing = hashlib.sha256()
        for picture, size in zip(self._pictures, sizes, strict=True):
            listing.update(ascii((os.path.basename(picture.path), picture.box, size)).encode())
        model = file_digest(self._run.folder / MODEL), self._run.record.temperature
        for flag, description in (("workdir", model), ("images", listing.hexdigest())):
            chiefs, *others = self._workers.gather(description)
            differing = [index for index, other in enumerate(others, start=1) if other != chiefs]
            if differing:
                raise UserError(
                    f"Every worker needs the same run and the same pictures. The --{flag} of "
                    f"worker {differing[0]} differs from the chief's."
                )

    def answers(
        self, subjects: Sequence[Subject], top_k: int, decision: Decision
    ) -> Iterator[Prediction]:
        """Yields the subjects' answers on the chief, while all the workers compute them."""
        positions = {(picture.path, picture.box): i for i, picture in enumerate(self._pictures)}
        request = {
            "subjects": [
                [positions[picture.path, picture.box] for picture in subject]
                for subject in subjects
            ],
            "top_k": top_k,
            "thresholds": list(map(float, decision.thresholds)),
            "recall_limits": list(decision.recall_limits),
        }
        self._workers.gather(request)
        self._is_exchanging = True
        exchanged = self._exchange(subjects, top_k, decision)
        notes = []
        bar = progress("Predicting", len(subjects), iterable=exchanged)
        for fields, subject in zip(bar, subjects, strict=True):
            answer = for_subject(_as_prediction(fields), subject)
            if answer.note:
                notes.append((answer.path, answer.note))
            yield answer
        self._is_exchanging = False
        warn_of_notes(notes)

    @contextlib.contextmanager
    def dismissing_workers(self) -> Iterator[None]:
        """Tells the other workers when the chief's job has ended, and of any mistake in it."""
        try:
            yield
        except UserError as error:
            # In an exchange they expect answers, and learn of it as the chief ends.
            if not self._is_exchanging:
                self._workers.gather({"error": str(error)})
            raise
        self._workers.gather({})

    def help_chief(self) -> None:
        """Answers this worker's share of each of the chief's requests, until its job has ended."""
        while request := self._workers.gather(None)[0]:
            if "error" in request:
                raise UserError(request["error"])
            subjects = [[self._pictures[i] for i in subject] for subject in request["subjects"]]
            decision = dataclasses.replace(
                self._run.decision,
                thresholds=Thresholds(*request["thresholds"]),
                recall_limits=[RecallLimit(*limit) for limit in request["recall_limits"]],
            )
            for _ in self._exchange(subjects, request["top_k"], decision):
                pass

    def _exchange(
        self, subjects: Sequence[Subject], top_k: int, decision: Decision
    ) -> Iterator[dict[str, Any]]:
        """Answers every n-th subject, and yields the fields of everyone's answers in order."""
        workers = self._workers
        share = subjects[workers.index :: workers.count]
        answers = self._run.answers(share, top_k, decision, title=None)
        for _ in range(0, len(subjects), SUBJECTS_PER_EXCHANGE * workers.count):
            message = list(map(vars, itertools.islice(answers, SUBJECTS_PER_EXCHANGE)))
            for turn in itertools.zip_longest(*workers.gather(message)):
                yield from filter(None, turn)


def _as_prediction(fields: dict[str, Any]) -> Prediction:
    """Returns the prediction whose fields have come as JSON, which has lists for tuples."""
    fields = fields | {"labels": tuple(fields["labels"]), "scores": tuple(fields["scores"])}
    return Prediction(**fields)


def _size_of_file(path: str) -> int | None:
    return os.path.getsize(path) if os.path.isfile(path) else None
