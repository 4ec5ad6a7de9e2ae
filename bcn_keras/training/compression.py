"""From a full bilinear run to a low-rank one, by co-decomposing its classifiers."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bcn_keras.analysis import results
from bcn_keras.analysis.compression_plots import Point, draw
from bcn_keras.analysis.metrics import Scored
from bcn_keras.console import log, table
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError
from bcn_keras.files import write_json
from bcn_keras.models.classifier import Classifier
from bcn_keras.ops.decomposition import psnr, share_projection, signed_factors
from bcn_keras.runs import folder
from bcn_keras.runs.loading import Run
from bcn_keras.training.fitting import Calibration, Fitted
from bcn_keras.training.scoring import score
from bcn_keras.training.settings import CompressSettings, TrainSettings
from bcn_keras.training.sources import FrozenBackbone


class Compressed(NamedTuple):
    fitted: Fitted
    scored: Scored
    point: Point


def compress(settings: CompressSettings) -> None:
    """Scores every pair of rank and dimension, and stores the first pair as a run."""
    run, output = Run.open(settings.workdir), Path(settings.output).expanduser()
    if any(output.glob("[!.]*")):
        raise UserError(f"--output={output} is not empty. Give a new folder.")
    full = _reopened(run, settings.data)
    channels = full.classifier.backbone.output[full.settings.model.map_name].shape[-1]
    if max(settings.reduced_dims) > channels:
        raise UserError(
            f"--reduced_dim can be {channels} at most: the backbone has no more channels."
        )
    kernel = full.classifier.scorer.get_layer("linear").kernel.numpy()
    classifiers = kernel.T.reshape(-1, channels, channels)

    factors = signed_factors(classifiers, max(settings.ranks))
    pairs = itertools.product(settings.ranks, settings.reduced_dims)
    variants = [_compressed(full, classifiers, factors, rank, dim) for rank, dim in pairs]
    before = _point(full, score(full))
    points = [before, *(variant.point for variant in variants)]
    log.info("On the %s split:\n%s", variants[0].scored.metrics["split"], _table(points))

    fitted, scored, _ = variants[0]
    chosen = {"head": "lrbp", "rank": settings.ranks[0], "reduced_dim": settings.reduced_dims[0]}
    flags = run.record.flags | chosen
    norms = fitted.classifier.class_norms().tolist()
    record = dataclasses.replace(
        run.record, request=flags, flags=flags, class_norms=norms, finished=False
    )
    with folder.claim(output, record):
        compressed = Run(fitted.classifier.as_model(), record)
        results.write_results(output, compressed, scored)
        write_json(output / "compression.json", [point._asdict() for point in points])
        if len(variants) > 1:
            draw(output / "compression.png", classifiers, before, points[1:])
        folder.finish(output, compressed.model, record)
    log.info(
        "Wrote %s, with rank %d and dimension %d.", output, chosen["rank"], chosen["reduced_dim"]
    )


def _reopened(run: Run, data: str | None) -> Fitted:
    settings = TrainSettings.from_values(run.record.flags | ({"data": data} if data else {}))
    model = settings.model
    is_linear = model.head == "bilinear" and model.bilinear_root == "before"
    if not is_linear or settings.objective.loss == "ldam":
        raise UserError(
            "Only a classifier that is linear in XXᵀ can be compressed. Train with --head=bilinear "
            "--bilinear_root=before, and any loss but ldam."
        )
    index = read_index(settings.source)
    index = index.split(index.reported_split()).relabelled(run.record.class_names)
    if unknown := np.count_nonzero(index.labels < 0):
        raise UserError(
            f"{unknown:,} pictures of --data belong to classes that the run does not know."
        )
    classifier, record = Classifier.from_model(run.model), run.record
    frozen = FrozenBackbone(classifier.backbone, run.pictures, tf.distribute.get_strategy(), True)
    calibration = Calibration(record.temperature, record.unsure_below, record.calibrated_on)
    return Fitted(
        classifier,
        frozen,
        check_pictures(index),
        np.array(record.class_counts),
        settings,
        calibration=calibration,
    )


def _compressed(
    full: Fitted, classifiers: np.ndarray, factors: np.ndarray, rank: int, dim: int
) -> Compressed:
    # Each half is in falling order, so a lower rank keeps the first columns of both.
    halves = factors.reshape(*factors.shape[:2], 2, -1)[..., : rank // 2]
    projection, shared = share_projection(halves.reshape(*factors.shape[:2], rank), dim)

    settings = full.settings.updated(head="lrbp", rank=rank, reduced_dim=dim, unit_features=False)
    if settings.model.map_stage == "both":  # The full bilinear head pooled only the last.
        settings = settings.updated(map_stage="last")
    old = full.classifier
    new = Classifier.build(old.backbone, settings.model, len(classifiers))
    new.pooling.set_weights(old.pooling.get_weights())
    bias = old.scorer.get_layer("linear").bias.numpy()
    [low_rank] = new.low_rank_layers().values()
    low_rank.set_weights([projection, shared, bias])
    new.scorer.get_layer("affine").set_weights(old.scorer.get_layer("affine").get_weights())

    fitted = dataclasses.replace(full, classifier=new, settings=settings)
    scored = score(fitted)
    fidelity = psnr(classifiers, projection, shared)
    return Compressed(
        fitted, scored, _point(fitted, scored)._replace(rank=rank, reduced_dim=dim, psnr=fidelity)
    )


def _point(fitted: Fitted, scored: Scored) -> Point:
    metrics = scored.metrics
    return Point(fitted.classifier.head_bytes(), metrics["top1"], metrics["balanced_accuracy"])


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
