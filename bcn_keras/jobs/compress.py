"""From a full bilinear run to a low-rank one, by co-decomposing its classifiers."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.console import collecting_caveats, log, table
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import write_json
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.features.store import FeatureStore
from bcn_keras.jobs import run_folder
from bcn_keras.jobs.options import CompressOptions
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import Bilinear, HeadSpec, LowRank
from bcn_keras.ops.decomposition import psnr, share_projection, signed_factors
from bcn_keras.readers.rereading import read_for_run
from bcn_keras.reports.compression_plots import Point, draw_compression
from bcn_keras.reports.evaluation import chosen_split, score
from bcn_keras.reports.report import write_results
from bcn_keras.reports.scores import Scored
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.recipe import Recipe


class Variant(NamedTuple):
    classifier: Classifier
    head: HeadSpec
    psnr: float | None = None


@collecting_caveats()
def compress(run: StoredRun, options: CompressOptions) -> None:
    """Scores every pair of rank and dimension, and stores the first pair as a run."""
    output = Path(options.output).expanduser()
    if any(output.glob("[!.]*")):
        raise UserError(f"--output={output} is not empty. Give a new folder.")
    head, loss = (old := Recipe.of(run.record.flags)).head, old.objective.loss
    if not (isinstance(head, Bilinear) and head.bilinear_root == "before") or loss.ON_COSINES:
        raise UserError(
            "Only a classifier that is linear in XXᵀ can be compressed. Train with --head=bilinear "
            "--bilinear_root=before, and any loss but ldam."
        )
    full = Variant(Classifier.from_model(run.model), head)
    channels = full.classifier.backbone.output[head.map_name].shape[-1]
    if max(options.reduced_dims) > channels:
        raise UserError(
            f"--reduced_dim can be {channels} at most: the backbone has no more channels."
        )
    own = run.dataset(options.data)
    given = read_for_run(options.data, run.record.flags, run.class_names) if options.data else own
    split, pictures = chosen_split(given, "auto")
    if unknown := np.count_nonzero(pictures.relabelled(run.class_names).labels < 0):
        raise UserError(
            f"{unknown:,} pictures of --data belong to classes that the run does not know."
        )
    split = split.replace("all", "train")
    pictures = check_pictures(pictures)
    store = FeatureStore(full.classifier.backbone, run.pictures)

    def score_of(variant: Variant) -> Scored:
        scored = score(run, split, pictures, own, lambda x: store.answers(x, variant.classifier))
        if not scored:
            raise UserError("The run has trained on all these pictures. Give others as --data.")
        return scored

    kernel = full.classifier.scorer.get_layer("linear").kernel.numpy()
    classifiers = kernel.T.reshape(-1, channels, channels)
    factors = signed_factors(classifiers, max(options.ranks))
    pairs = itertools.product(options.ranks, options.reduced_dims)
    variants = [_compressed(full, classifiers, factors, rank, dim) for rank, dim in pairs]
    scores = [score_of(variant) for variant in (full, *variants)]
    points = list(map(_point, (full, *variants), scores))
    log.info("On the %s split:\n%s", split, _table(points))

    classifier = variants[0].classifier
    recipe = dataclasses.replace(old, head=variants[0].head)
    flags = run.record.flags | recipe.values()
    norms = classifier.class_norms().tolist()
    record = dataclasses.replace(
        run.record, request=flags, flags=flags, class_norms=norms, finished=False
    )
    with run_folder.claim(output, record):
        compressed = StoredRun(output, record, run.decision, classifier.as_model(), run.twins)
        write_results(output, compressed, scores[1])
        write_json(output / "compression.json", [point._asdict() for point in points])
        if len(variants) > 1:
            draw_compression(output / "compression.png", classifiers, points[0], points[1:])
        run_folder.finish(compressed, own, recipe)
    log.info(
        "Wrote %s, with rank %d and dimension %d.", output, flags["rank"], flags["reduced_dim"]
    )


def _compressed(
    full: Variant, classifiers: np.ndarray, factors: np.ndarray, rank: int, dim: int
) -> Variant:
    # Each half is in falling order, so a lower rank keeps the first columns of both.
    halves = factors.reshape(*factors.shape[:2], 2, -1)[..., : rank // 2]
    projection, shared = share_projection(halves.reshape(*factors.shape[:2], rank), dim)

    # A full bilinear head pools one map, even when it is asked for both.
    stage = "last" if full.head.map_stage == "both" else full.head.map_stage
    head = LowRank(stage, full.head.gate, rank=rank, reduced_dim=dim)
    old = full.classifier
    new = Classifier.build(old.backbone, head, len(classifiers))
    new.pooling.set_weights(old.pooling.get_weights())
    [low_rank] = new.low_rank_layers().values()
    low_rank.set_weights([projection, shared, old.scorer.get_layer("linear").bias.numpy()])
    new.scorer.get_layer("affine").set_weights(old.scorer.get_layer("affine").get_weights())
    return Variant(new, head, psnr(classifiers, projection, shared))


def _point(variant: Variant, scored: Scored) -> Point:
    figures = scored.metrics["top1"], scored.metrics["balanced_accuracy"]
    point = Point(variant.classifier.head_bytes(), *figures)
    if not isinstance(head := variant.head, LowRank):
        return point
    return point._replace(rank=head.rank, reduced_dim=head.reduced_dim, psnr=variant.psnr)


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
