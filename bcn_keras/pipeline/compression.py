"""From a full bilinear run to a low-rank one, by co-decomposing its classifiers."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bcn_keras.console import collecting_caveats, log, table
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_dataset
from bcn_keras.errors import UserError
from bcn_keras.features.inference import each_row
from bcn_keras.features.store import FeatureStore
from bcn_keras.files import write_json
from bcn_keras.metrics.scores import Scored
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.settings import ModelSettings
from bcn_keras.ops.decomposition import psnr, share_projection, signed_factors
from bcn_keras.pipeline import scoring
from bcn_keras.pipeline.settings import CompressSettings
from bcn_keras.recipe.idle import idle_flags
from bcn_keras.recipe.settings import TrainSettings
from bcn_keras.reports import results
from bcn_keras.reports.compression_plots import Point, draw
from bcn_keras.runs import folder
from bcn_keras.runs.answering import head_with_vector
from bcn_keras.runs.migrate import own_pictures
from bcn_keras.runs.run import Run


class Variant(NamedTuple):
    classifier: Classifier
    model: ModelSettings
    psnr: float | None = None


@collecting_caveats()
def compress(run: Run, settings: CompressSettings) -> None:
    """Scores every pair of rank and dimension, and stores the first pair as a run."""
    output = Path(settings.output).expanduser()
    if any(output.glob("[!.]*")):
        raise UserError(f"--output={output} is not empty. Give a new folder.")
    model, flags = ModelSettings.from_values(run.record.flags), run.record.flags
    if (model.head, model.bilinear_root) != ("bilinear", "before") or flags["loss"] == "ldam":
        raise UserError(
            "Only a classifier that is linear in XXᵀ can be compressed. Train with --head=bilinear "
            "--bilinear_root=before, and any loss but ldam."
        )
    full = Variant(Classifier.from_model(run.model), model)
    channels = full.classifier.backbone.output[model.map_name].shape[-1]
    if max(settings.reduced_dims) > channels:
        raise UserError(
            f"--reduced_dim can be {channels} at most: the backbone has no more channels."
        )
    own = own_pictures(run, settings.data)
    split, pictures = _pictures(run, own, settings.data)
    store = FeatureStore(full.classifier.backbone, run.pictures, tf.distribute.get_strategy(), True)

    def score(variant: Variant) -> Scored:
        head = head_with_vector(variant.classifier)
        scored = scoring.score(
            *(run, split, pictures, own),
            lambda part: each_row(store.read(part, head.input).then(head).batches()),
        )
        if not scored:
            raise UserError("The run has trained on all these pictures. Give others as --data.")
        return scored

    kernel = full.classifier.scorer.get_layer("linear").kernel.numpy()
    classifiers = kernel.T.reshape(-1, channels, channels)
    factors = signed_factors(classifiers, max(settings.ranks))
    pairs = itertools.product(settings.ranks, settings.reduced_dims)
    variants = [_compressed(full, classifiers, factors, rank, dim) for rank, dim in pairs]
    scores = [score(variant) for variant in (full, *variants)]
    points = list(map(_point, (full, *variants), scores))
    log.info("On the %s split:\n%s", split, _table(points))

    classifier, model, _ = variants[0]
    flags = flags | model.values()
    norms = classifier.class_norms().tolist()
    record = dataclasses.replace(
        run.record, request=flags, flags=flags, class_norms=norms, finished=False
    )
    with folder.claim(output, record):
        compressed = Run(classifier.as_model(), record, trust=run.judge.trust, twins=run.twins)
        results.write_results(output, compressed, scores[1])
        write_json(output / "compression.json", [point._asdict() for point in points])
        if len(variants) > 1:
            draw(output / "compression.png", classifiers, points[0], points[1:])
        folder.finish(output, compressed, own, idle_flags([TrainSettings.from_values(flags)]))
    log.info("Wrote %s, with rank %d and dimension %d.", output, model.rank, model.reduced_dim)


def _pictures(run: Run, own: Dataset, data: str | None) -> tuple[str, Dataset]:
    other = DataSettings.of_run(run.record.flags | {"data": data or ""})
    dataset = read_dataset(other) if data else own.take(own.labels >= 0)
    if not len(dataset):
        raise UserError("The run's own pictures are gone. Give them, or others, as --data.")
    split = dataset.reported_split()
    pictures = dataset.split(split).relabelled(run.class_names)
    if unknown := np.count_nonzero(pictures.labels < 0):
        raise UserError(
            f"{unknown:,} pictures of --data belong to classes that the run does not know."
        )
    return split, check_pictures(pictures)


def _compressed(
    full: Variant, classifiers: np.ndarray, factors: np.ndarray, rank: int, dim: int
) -> Variant:
    # Each half is in falling order, so a lower rank keeps the first columns of both.
    halves = factors.reshape(*factors.shape[:2], 2, -1)[..., : rank // 2]
    projection, shared = share_projection(halves.reshape(*factors.shape[:2], rank), dim)

    model = full.model.updated(head="lrbp", rank=rank, reduced_dim=dim, unit_features=False)
    if model.map_stage == "both":  # The full bilinear head pooled only the last.
        model = model.updated(map_stage="last")
    old = full.classifier
    new = Classifier.build(old.backbone, model, len(classifiers))
    new.pooling.set_weights(old.pooling.get_weights())
    [low_rank] = new.low_rank_layers().values()
    low_rank.set_weights([projection, shared, old.scorer.get_layer("linear").bias.numpy()])
    new.scorer.get_layer("affine").set_weights(old.scorer.get_layer("affine").get_weights())
    return Variant(new, model, psnr(classifiers, projection, shared))


def _point(variant: Variant, scored: Scored) -> Point:
    figures = scored.metrics["top1"], scored.metrics["balanced_accuracy"]
    point = Point(variant.classifier.head_bytes(), *figures)
    if variant.psnr is None:
        return point
    model = variant.model
    return point._replace(rank=model.rank, reduced_dim=model.reduced_dim, psnr=variant.psnr)


def _table(points: list[Point]) -> str:
    rows = [
        (
            f"r = {p.rank}, m = {p.reduced_dim}" if p.rank else "full bilinear",
            f"{p.head_bytes / 2**20:.2f}",
            "" if p.psnr is None else f"{p.psnr:.1f}",
            f"{p.top1:.1%}",
            f"{p.balanced_accuracy:.1%}",
        )
        for p in points
    ]
    return table([("Head", "Size (MB)", "PSNR (dB)", "Top-1", "Balanced accuracy"), *rows])
