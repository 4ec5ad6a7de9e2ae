"""The Python API. Each command is one call of it, with its flags as keywords.

A mistake raises `UserError`. Nothing is printed but warnings, which go through the logger
`bcn_keras`, and a progress bar, which `progress=False` turns off.
"""

import contextlib
import functools
import html
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bcn_keras.checks.findings import Finding
from bcn_keras.checks.options import CheckOptions
from bcn_keras.common.console import collecting_caveats, showing_progress
from bcn_keras.common.errors import as_user_errors
from bcn_keras.common.runtime import Deferred, in_float32, load_tensorflow
from bcn_keras.export.options import ExportOptions
from bcn_keras.inference.decision import Prediction
from bcn_keras.jobs.options import CompressOptions, DistillOptions
from bcn_keras.readers.unlabelled import Images, iterate_pictures
from bcn_keras.reports.options import EvaluateOptions, ExplainOptions
from bcn_keras.reports.summary import summarize
from bcn_keras.runs.archive import is_archive
from bcn_keras.runs.migrate import read_record
from bcn_keras.runs.stored_run import StoredRun, require_readable
from bcn_keras.season import prediction
from bcn_keras.season.options import CountOptions, PredictOptions, ReviewOptions
from bcn_keras.server.options import ServeOptions
from bcn_keras.training.recipe.options import BatchOptions, TrainOptions

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def _job(progress: bool, tensorflow: bool = True) -> Iterator[None]:
    """Sets up one call of the API: its progress bars, its errors, and TensorFlow if it needs that.

    A job's module is imported inside, so that answering need not wait for TensorFlow to load.
    """
    with contextlib.ExitStack() as restored:
        if tensorflow:
            load_tensorflow()
            from bcn_keras.common.seeding import keeping_random_state

            restored.enter_context(keeping_random_state())
        with showing_progress(progress), as_user_errors(), in_float32():
            yield


class Run(StoredRun):
    """A trained classifier, from `fit` or `open_run`.

    Attributes:
        class_names: In the order of the model's outputs.
        metrics: What `metrics.json` holds.

    Example:
        >>> run = bcn_keras.open_run("runs/photos")
        >>> run.metrics["balanced_accuracy"], run.predict("wren.jpg")[0].label
    """

    def __repr__(self) -> str:
        return f"{self.source}: {len(self.class_names):,} classes.\n{summarize(self.metrics)}"

    def _repr_html_(self) -> str:
        title, *lines = map(html.escape, repr(self).splitlines())
        return f"<p><b>{title}</b><br>{'<br>'.join(lines)}</p>"

    def predict(
        self,
        images: Images,
        top_k: int = 5,
        *,
        progress: bool = True,
        target_precision: float | None = None,
        min_recall: str | None = None,
    ) -> list[Prediction]:
        """Returns an answer for each picture, in order.

        One that cannot be read gets an `error`. Files go through the feature cache.

        Args:
            images: A path, folder, pattern, list file, file's bytes, PIL picture or array, or many
                of them. An array is (height, width), (height, width, channels) or a batch of the
                latter, from 0 to 255. One of floats may run from 0 to 1 instead. If the run has
                a `value_range`, that holds for any array but one of bytes.
            top_k: How many labels and scores each picture gets.
            progress: Whether to show a progress bar.
            target_precision: The precision wanted of sure answers and of parents. By default the
                run's.
            min_recall: Such as `"defect:0.95"`, as for `predict`. By default the run's.
        """
        with _job(progress, tensorflow=False):
            pictures = iterate_pictures(images, bool(self.pictures.levels))
            decision = self.with_min_recall(min_recall).decision.at_precision(target_precision)
            return list(self.answers([[picture] for picture in pictures], top_k, decision))

    def embed(self, images: Images, *, progress: bool = True) -> np.ndarray:
        """Returns the backbone's vector of each of the `images`, (pictures, width)."""
        with _job(progress, tensorflow=False):
            pictures = list(iterate_pictures(images, bool(self.pictures.levels)))
            if not pictures:
                return np.empty((0, self.answering_model().output["vector"].shape[1]), np.float32)
            outputs = require_readable(pictures, self.outputs(pictures, "Embedding"))
            return np.stack([output["vector"] for output in outputs])

    def write_predictions(
        self,
        images: PathLike = "",
        output: PathLike | None = None,
        *,
        progress: bool = True,
        **flags: Any,
    ) -> None:
        """Writes the answers to a CSV file as they come, as the `predict` command does."""
        options = PredictOptions.from_keywords(flags | {"images": images, "output": output})
        with _job(progress, tensorflow=False):
            prediction.predict(self, options)

    def review(
        self,
        images: PathLike = "",
        output: PathLike | None = None,
        *,
        progress: bool = True,
        **flags: Any,
    ) -> Path:
        """Writes a page for labelling the most useful pictures, or an audit. Returns its path."""
        options = ReviewOptions.from_keywords(flags | {"images": images, "output": output})
        with _job(progress, tensorflow=False):
            from bcn_keras.season.review import review

            return review(self.without_min_recall(), options)

    def count(
        self,
        images: PathLike = "",
        output: PathLike | None = None,
        *,
        progress: bool = True,
        **flags: Any,
    ) -> list[dict[str, Any]]:
        """Writes how many there are of each class, as a table and a plot, and returns the rows.

        Example:
            >>> run.count("season", audited="audit.csv", by="site")[0]
            {'site': 'north', 'label': 'fox', 'predicted': 41, 'count': 36, 'low': 30, 'high': 43}
        """
        options = CountOptions.from_keywords(flags | {"images": images, "output": output})
        with _job(progress, tensorflow=False):
            from bcn_keras.season.counting import count

            return count(self.without_min_recall(), options)

    def evaluate(
        self, data: PathLike | None = None, *, progress: bool = True, **flags: Any
    ) -> dict[str, Any]:
        """Scores labelled pictures, writes a report to `output`, and returns the figures."""
        options = EvaluateOptions.from_keywords(flags | {"data": data})
        with _job(progress), collecting_caveats():
            from bcn_keras.reports.evaluation import evaluate

            return evaluate(self.with_min_recall(options.min_recall), options)

    def explain(self, images: PathLike = "", *, progress: bool = True, **flags: Any) -> list[Path]:
        """Draws where the model finds each picture's answer, and returns the PNG files' paths."""
        options = ExplainOptions.from_keywords(flags | {"images": images})
        with _job(progress):
            from bcn_keras.reports.explanation import explain

            return explain(self, options)

    def distill(self, output: PathLike = "", *, progress: bool = True, **flags: Any) -> "Run":
        """Trains a small, fast network to answer as this run does, and returns the new run.

        Example:
            >>> small = run.distill("runs/small", unlabelled="season")
        """
        options = DistillOptions.from_keywords(flags | {"output": output, "workdir": self.folder})
        with _job(progress):
            from bcn_keras.jobs.distill import distill

            distill(self, options)
            return Run.open(output)

    def compress(self, output: PathLike = "", *, progress: bool = True, **flags: Any) -> "Run":
        """Turns a full bilinear head into a low-rank one, and returns the new run in `output`."""
        options = CompressOptions.from_keywords(flags | {"output": output, "workdir": self.folder})
        with _job(progress):
            from bcn_keras.jobs.compress import compress

            compress(self, options)
            return Run.open(output)

    def export(
        self, export_dir: PathLike | None = None, *, progress: bool = True, **flags: Any
    ) -> Path:
        """Writes a SavedModel, or the `format` asked for, and returns its folder or its .zip."""
        options = ExportOptions.from_keywords(flags | {"export_dir": export_dir})
        with _job(progress):
            from bcn_keras.export.job import export_run

            return export_run(self.with_min_recall(options.min_recall), options)

    def serve(self, **flags: Any) -> None:
        """Answers requests over HTTP until it is stopped."""
        options = ServeOptions.from_keywords(flags)
        with _job(progress=False, tensorflow=False):
            from bcn_keras.server.app import serve

            serve(self.with_min_recall(options.min_recall), options, _heat_map)


def _heat_map(folder: Path, pixels: np.ndarray) -> bytes:
    """Draws a heat map in the server's helper process, which alone loads TensorFlow."""
    return Deferred("bcn_keras.reports.explanation").heat_map(folder, pixels)


def fit(
    data: PathLike = "", workdir: PathLike = "", *, progress: bool = True, **flags: Any
) -> Run | None:
    """Trains a classifier, or goes on with one that was cut off.

    Args:
        data: A folder of class folders, or anything else that `--data` takes.
        workdir: The run folder to write.
        progress: Whether to show a progress bar.
        **flags: Any flags of the `train` command.

    Returns:
        The run. `None` after a dry run, and on any machine of a cluster but the chief.

    Example:
        >>> run = bcn_keras.fit("photos", "runs/photos", seed=1)
    """
    given = TrainOptions.given(flags | {"data": data, "workdir": workdir})
    with _job(progress):
        from bcn_keras.jobs import adopt, from_names, train

        if given.get("model"):
            is_here = adopt.adopt(given)
        elif TrainOptions.of(given).has_names_alone:
            is_here = from_names.train_from_names(given)
        else:
            is_here = train.train(given)
        return Run.open(workdir) if is_here else None


def adopt(
    model: "keras.Model | PathLike",
    data: PathLike,
    workdir: PathLike,
    *,
    progress: bool = True,
    class_names: Iterable[object] | PathLike | None = None,
    **flags: Any,
) -> Run | None:
    """Makes a whole run of a model that you have trained, and changes none of its weights.

    Args:
        model: From RGB pixels (0 to 255) to a logit for each class of `data`, or to one logit
            for the second of two. Or its `.keras` file.
        data: As for `fit`. Its train split is what the model has learnt from. Its val split
            calibrates the scores, and its test split gives the figures.
        workdir: The run folder to write.
        progress: Whether to show a progress bar.
        class_names: In the order of the model's outputs, or a file with one on each line. By
            default they are sorted as `load_dataset` sorts them, or are a TFDS set's own.
        **flags: `train`'s flags for data and pictures, as they were given to `load_dataset`, and
            `goal`, `target_precision`, `min_recall` and `group_thresholds`.

    Returns:
        The run. `None` after a dry run.

    Example:
        >>> bcn_keras.adopt(model, "photos", "runs/mine").export()
    """
    is_file = isinstance(model, str | os.PathLike)
    named = {"data": data, "workdir": workdir, "model": model if is_file else None}
    names = None
    if isinstance(class_names, str | os.PathLike):
        named["class_names"] = class_names
    elif class_names is not None:
        names = list(map(str, class_names))
    given = TrainOptions.given(flags | named)
    with _job(progress):
        from bcn_keras.jobs import adopt

        is_written = adopt.adopt(given, None if is_file else model, names)
        return Run.open(workdir) if is_written else None


def open_run(workdir: PathLike) -> Run:
    """Opens a finished run: its folder, its .zip from `export`, or `hf://owner/name`."""
    with as_user_errors():
        return Run.open(workdir)


def evaluate_run(
    workdir: PathLike = "", data: PathLike | None = None, *, progress: bool = True, **flags: Any
) -> dict[str, Any]:
    """Does what `Run.evaluate` does for a run folder, even if its job has not finished.

    Such a job is scored by its newest checkpoint, and may go on meanwhile.

    Example:
        >>> bcn_keras.evaluate_run("runs/photos")["top1"]
    """
    folder = Path(workdir).expanduser()
    is_folder = bool(os.fspath(workdir)) and not is_archive(os.fspath(workdir))
    with as_user_errors():
        is_unfinished = is_folder and not read_record(folder).finished
    if not is_unfinished:
        return open_run(workdir).evaluate(data, progress=progress, **flags)
    options = EvaluateOptions.from_keywords(flags | {"data": data})
    with _job(progress):
        from bcn_keras.jobs.unfinished import evaluate_checkpoint

        return evaluate_checkpoint(folder, options)


def check(
    data: PathLike = "", output: PathLike | None = None, *, progress: bool = True, **flags: Any
) -> list[Finding]:
    """Finds damaged files, duplicates, muddled names and likely wrong labels, the gravest first.

    Args:
        data: As for `fit`.
        output: A folder for the findings and the class counts. Without it nothing is written.
        progress: Whether to show a progress bar.
        **flags: Any flags of the `check_data` command.

    Example:
        >>> [finding.path for finding in bcn_keras.check("photos") if finding.kind == "damaged"]
    """
    options = CheckOptions.from_keywords(flags | {"data": data, "output": output or ""})
    with _job(progress):
        from bcn_keras.checks.job import check_data
        from bcn_keras.jobs.check_features import vectors_to_check

        return check_data(options, functools.partial(vectors_to_check, options))


def load_backbone(
    name: PathLike, image_size: int | None = None, weights: PathLike | None = None
) -> "keras.Model":
    """Loads a pretrained backbone: a Keras model from RGB pixels to named features.

    It takes pixels from 0 to 255, (batch, size, size, 3), and the weights' own normalisation is
    inside. It gives a dict: `map` (batch, h, w, c), its `mean` (batch, c), an `earlier_map`, and
    for a transformer its `token` (batch, c) and its middle `blocks` (batch, 4c).

    Args:
        name: Anything that `--backbone` takes.
        image_size: The input's side. By default the backbone's usual one.
        weights: Anything that `--weights` takes.

    Example:
        >>> token = bcn_keras.load_backbone("dinov2_small")(keras.Input((224, 224, 3)))["token"]
    """
    load_tensorflow()
    from bcn_keras.models import backbones

    spec = backbones.describe(os.fspath(name), os.fspath(weights or ""))
    return backbones.build_backbone(spec, image_size or spec.sizes[0])


def load_dataset(
    data: PathLike,
    split: str = "train",
    image_size: int = 224,
    batch_size: int = 32,
    *,
    progress: bool = True,
    drop_remainder: bool = False,
    **flags: Any,
) -> "tf.data.Dataset":
    """Loads one split of labelled pictures as batches of (pixels, labels), for `model.fit`.

    The pixels are floats from 0 to 255, (batch, size, size, 3), and the labels are integers. The
    training split is shuffled and augmented afresh in each epoch. The result has the attributes
    `class_names`, and `class_counts` of the training split.

    Args:
        data: As for `fit`.
        split: `train`, `val` or `test`.
        image_size: The pictures' side.
        batch_size: The number of pictures in a batch.
        progress: Whether to show a progress bar while the pictures are checked.
        drop_remainder: Whether to leave out the last batch if it is smaller. Keras needs that to
            train on several replicas.
        **flags: `seed`, and `train`'s flags for data and pictures, such as `augmentation`.

    Example:
        >>> model.fit(bcn_keras.load_dataset("photos"), epochs=5)
    """
    named = {"data": data, "split": split, "image_size": image_size, "batch_size": batch_size}
    options = BatchOptions.from_keywords(flags | named | {"drop_remainder": drop_remainder})
    with _job(progress):
        from bcn_keras.training.input.for_fit import load_batches

        return load_batches(options)


def load_model(run_folder: PathLike) -> "keras.Model":
    """Loads a run's Keras model, from RGB pixels (0 to 255) to logits.

    It has the attributes `image_size`, `framing`, `resampling`, `class_names` and `temperature`.
    Calibrated probabilities are `softmax(logits / temperature)`.
    """
    run = open_run(run_folder)
    run.model.image_size = run.pictures.image_size
    run.model.framing = run.pictures.framing
    run.model.resampling = run.pictures.resampling
    run.model.temperature = run.record.temperature
    # Past Keras's tracking, which would wrap the list in a class of its own.
    object.__setattr__(run.model, "class_names", run.class_names)
    return run.model


def predict_files(run_folder: PathLike, paths: Images, top_k: int = 5) -> list[Prediction]:
    """Opens a run, and returns its answer for each picture, with no progress bar."""
    return open_run(run_folder).predict(paths, top_k, progress=False)
