"""The `compress` job: co-decomposes a full bilinear run's classifiers into a low-rank run's."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.console import collecting_caveats, log, table
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import write_json
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.store import FeatureStore
from bcn_keras.jobs.ending import Job, complete
from bcn_keras.jobs.finalize import NewRun
from bcn_keras.jobs.options import CompressOptions
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import Bilinear, HeadSpec, LowRank
from bcn_keras.ops.decomposition import psnr, share_projection, signed_factors
from bcn_keras.readers.rereading import read_for_run
from bcn_keras.reports.compression_plots import HeadFigures, draw_compression
from bcn_keras.reports.evaluation import score, select_split
from bcn_keras.reports.scores import Scored
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.recipe import Recipe


class _Variant(NamedTuple):
    """The full classifier or a compressed one, whose `psnr` says how near it is to the full."""

    classifier: Classifier
    head: HeadSpec
    psnr: float | None = None


@collecting_caveats()
def compress(run: StoredRun, options: CompressOptions) -> None:
    """Scores every pair of rank and dimension, and stores the first pair as a new run."""
    output = Path(options.output).expanduser()
    if any(output.glob("[!.]*")):
        raise UserError(f"--output={output} is not empty. Give a new folder.")
    recipe = Recipe.of(run.record.flags)
    _require_full_bilinear(recipe)
    full = _Variant(Classifier.from_model(run.model), recipe.head)
    channels = full.classifier.backbone.output[recipe.head.map_name].shape[-1]
    if max(options.reduced_dims) > channels:
        raise UserError(
            f"--reduced_dim can be {channels} at most: the backbone has no more channels."
        )
    known = run.dataset(options.data)
    split, pictures = _pictures_to_score(run, known, options.data)
    store = FeatureStore(full.classifier.backbone, run.pictures)

    def score_of(variant: _Variant) -> Scored:
        scored = score(
            run, split, pictures, known, lambda part: store.answers(part, variant.classifier)
        )
        if not scored:
            raise UserError("The run has trained on all these pictures. Give others as --data.")
        return scored

    kernel = full.classifier.scorer.get_layer("linear").kernel.numpy()
    matrices = kernel.T.reshape(-1, channels, channels)
    factors = signed_factors(matrices, max(options.ranks))
    pairs = itertools.product(options.ranks, options.reduced_dims)
    variants = [_compressed(full, matrices, factors, rank, dim) for rank, dim in pairs]
    full_point = _point(full, score_of(full))
    scores = [score_of(variant) for variant in variants]
    points = list(map(_point, variants, scores))
    log.info("On the %s split:\n%s", split, _as_table([full_point, *points]))

    new_run = _as_new_run(run, variants[0], output, known, scores[0])

    def write_comparison() -> NewRun:
        write_json(
            output / "compression.json", [point._asdict() for point in (full_point, *points)]
        )
        if len(variants) > 1:
            draw_compression(output / "compression.png", matrices, full_point, points)
        log.info("Storing rank %d and dimension %d.", options.ranks[0], options.reduced_dims[0])
        return new_run

    complete(Job(output, new_run.run.record, known, flag="output"), write_comparison)


def _require_full_bilinear(recipe: Recipe) -> None:
    is_linear = isinstance(recipe.head, Bilinear) and recipe.head.bilinear_root == "before"
    if not is_linear or recipe.objective.loss.ON_COSINES:
        raise UserError(
            "Only a classifier that is linear in XXᵀ can be compressed. Train with --head=bilinear "
            "--bilinear_root=before, and any loss but ldam."
        )


def _pictures_to_score(run: StoredRun, known: Dataset, data: str | None) -> tuple[str, Dataset]:
    """Returns the name and the checked pictures of the best split of `data`, or else of `known`."""
    given = read_for_run(data, run.record.flags, run.class_names) if data else known
    split, pictures = select_split(given, "auto")
    num_unknown = np.count_nonzero(pictures.relabelled(run.class_names).labels < 0)
    if num_unknown:
        raise UserError(
            f"{num_unknown:,} pictures of --data belong to classes that the run does not know."
        )
    return "train" if split == "all" else split, check_pictures(pictures)


def _compressed(
    full: _Variant, matrices: np.ndarray, factors: np.ndarray, rank: int, dim: int
) -> _Variant:
    """Builds the low-rank classifier of one rank and dimension.

    Args:
        full: The full bilinear classifier.
        matrices: Its weights, as a (channels, channels) matrix for each class.
        factors: The matrices' signed factors, at a rank that is no lower.
        rank: The number of factors to keep for each class.
        dim: The width of the projection that all classes share.
    """
    # Each half is in falling order, so a lower rank keeps the first columns of both.
    halves = factors.reshape(*factors.shape[:2], 2, -1)[..., : rank // 2]
    projection, reduced = share_projection(halves.reshape(*factors.shape[:2], rank), dim)

    # A full bilinear head pools one map, even when it is asked for both.
    map_stage = "last" if full.head.map_stage == "both" else full.head.map_stage
    head = LowRank(map_stage, full.head.gate, rank=rank, reduced_dim=dim)
    old = full.classifier
    new = Classifier.build(old.backbone, head, len(matrices))
    new.pooling.set_weights(old.pooling.get_weights())
    [low_rank] = new.low_rank_layers().values()
    low_rank.set_weights([projection, reduced, old.scorer.get_layer("linear").bias.numpy()])
    new.scorer.get_layer("affine").set_weights(old.scorer.get_layer("affine").get_weights())
    return _Variant(new, head, psnr(matrices, projection, reduced))


def _as_new_run(
    old: StoredRun, variant: _Variant, folder: Path, known: Dataset, scored: Scored
) -> NewRun:
    """Returns the old run with the variant's head. Its calibration stays."""
    recipe = dataclasses.replace(Recipe.of(old.record.flags), head=variant.head)
    flags = old.record.flags | recipe.values()
    norms = variant.classifier.class_norms().tolist()
    record = dataclasses.replace(
        old.record, request=flags, flags=flags, class_norms=norms, finished=False
    )
    run = StoredRun(
        folder, record, old.decision, variant.classifier.as_model(), old.near_duplicates
    )
    return NewRun(run, known, recipe, scored)


def _point(variant: _Variant, scored: Scored) -> HeadFigures:
    """Returns a variant's size and accuracy, for the table and the plots."""
    metrics, head = scored.metrics, variant.head
    point = HeadFigures(
        variant.classifier.head_bytes(), metrics["top1"], metrics["balanced_accuracy"]
    )
    if not isinstance(head, LowRank):
        return point
    return point._replace(rank=head.rank, reduced_dim=head.reduced_dim, psnr=variant.psnr)


def _as_table(points: list[HeadFigures]) -> str:
    rows = [
        (
            f"r = {point.rank}, m = {point.reduced_dim}" if point.rank else "full bilinear",
            f"{point.head_bytes / 2**20:.2f}",
            "" if point.psnr is None else f"{point.psnr:.1f}",
            f"{point.top1:.1%}",
            f"{point.balanced_accuracy:.1%}",
        )
        for point in points
    ]
    return table([("Head", "Size (MB)", "PSNR (dB)", "Top-1", "Balanced accuracy"), *rows])
