"""What the automatic recipes do about each flag that the user did not set."""

import math

import numpy as np

from bcn_keras.backbones import RANDOM_WEIGHTS, is_checkpoint
from bcn_keras.backbones.spec import BackboneSpec
from bcn_keras.probe.examples import MAX_ROWS
from bcn_keras.recipe.choices import Choices, Situation
from bcn_keras.recipe.compatibility import probe_obstacle

BACKBONES = {"CPU": "dinov2_small", "GPU": "dinov2_base"}
MAX_FACTORS = 2**25  # In `LowRankBilinear`: the rank falls as the classes grow.
STEPS = 1000  # What a gradient stage gets, within the limits on its epochs.
BATCH, FEWEST_STEPS = 32, 8  # For each replica, and in an epoch.
LARGER_SIZES = (280, 336, 448)
ADAPTER_RANK = 8
WORTH_BFLOAT16 = 250  # Training pictures. With fewer, its check costs what it saves.


def is_pretrained(choices: Choices) -> bool:
    return (choices.settings.model.weights or "").lower() != RANDOM_WEIGHTS


def races(choices: Choices, situation: Situation) -> bool:
    """Whether the recipe compares backbones, framings and sizes, which takes a probe."""
    is_new = choices.settings.recipe in ("auto", "thorough") and not situation.format_1
    return is_new and is_pretrained(choices) and _can_probe(choices, situation.counts)


def with_backbone(choices: Choices, situation: Situation) -> Choices:
    if situation.on_gpu and not situation.format_1:
        choices = choices.fill(recipe="thorough")
    if not is_pretrained(choices):
        return choices.fill(backbone="resnet50" if situation.on_gpu else "resnet18")
    if (weights := choices.given.get("weights")) and is_checkpoint(weights):
        return choices.fill(backbone=weights)
    return choices.fill(backbone=BACKBONES["GPU" if situation.on_gpu else "CPU"])


def completed(choices: Choices, backbone: BackboneSpec, situation: Situation) -> Choices:
    counts = situation.counts
    choices = choices.fill(batch_size=_batch_size(choices, situation))
    if not is_pretrained(choices):
        choices = choices.fill(image_size=backbone.sizes[0], warmup_epochs=1.0)
        choices = choices.fill(epochs=_epochs(choices, counts, 30, 100))
        return _with_adamw(_with_balanced_loss(choices), learning_rate=1e-3)

    choices = choices.fill(epochs=0)
    if races(choices, situation):
        choices = _with_adapters(choices.fill(image_size=backbone.sizes[0]), backbone)
        # A released `run.flags` names its start, and must go on training the very same model.
        if counts.sum() >= WORTH_BFLOAT16 and "start" not in choices.given:
            choices = choices.fill(feature_precision="bfloat16")
    else:
        choices = _with_views(choices, backbone, situation.typical_side)
    if _can_probe(choices, counts):
        choices = _with_probe(choices, backbone, counts)
    choices = choices.fill(head_epochs=_epochs(choices, counts, 5, 50))
    settings = choices.settings
    # Cached features are those of the plain pictures.
    augments = settings.trains_on_frozen and choices.given.get("augmentation", "none") != "none"
    choices = choices.fill(cache_features=not augments)
    if not settings.takes_gradient_steps:
        return choices
    if settings.probe.start == "data":
        choices = choices.fill(head="token" if "token" in backbone.outputs else "average")
    rates = {"learning_rate": backbone.learning_rate, "head_learning_rate": 3e-3}
    if settings.schedule.adapter_rank:
        rates["learning_rate"] = 1e-3
    return _with_adamw(_with_balanced_loss(choices), **rates)


def _batch_size(choices: Choices, situation: Situation) -> int:
    """It grows with the replicas, for as long as an epoch keeps some steps."""
    shares = np.clip(situation.counts.sum() // (BATCH * FEWEST_STEPS), 1, situation.replicas)
    wanted = situation.batch_so_far if situation.batch_so_far >= BATCH else BATCH * shares
    parts = situation.replicas * choices.settings.hardware.accumulation_steps
    return math.ceil(wanted / parts) * parts


def _with_adapters(choices: Choices, backbone: BackboneSpec) -> Choices:
    """Unless the user has planned the training, as a `run.flags` does."""
    is_open = not choices.given.keys() & {"epochs", "head_epochs", "start"}
    is_wanted = choices.settings.recipe == "thorough" and backbone.blocks and is_open
    return choices.fill(adapter_rank=ADAPTER_RANK) if is_wanted else choices


def _with_views(choices: Choices, backbone: BackboneSpec, side: float) -> Choices:
    """A larger input pays only as far as the photos have the pixels for it."""
    is_thorough = choices.settings.recipe == "thorough"
    larger = [size for size in LARGER_SIZES if is_thorough and size % backbone.patch_size == 0]
    size = max(size for size in (*backbone.sizes, *larger) if size <= max(side, backbone.sizes[0]))
    return choices.fill(image_size=size, mirror=is_thorough)


def _can_probe(choices: Choices, counts: np.ndarray) -> bool:
    given, settings = choices.given, choices.settings
    if "start" in given:
        return given["start"] != "data"
    if given.get("head_epochs") or given.get("bcn_learnable"):
        return False
    if settings.schedule.sampler != "instance" or settings.correction.rebalance != "none":
        return False
    return probe_obstacle(settings.updated(start=_solver(choices)), counts) is None


def _solver(choices: Choices) -> str:
    """Ridge regression, unless the user asked for a loss or a regulariser, which it ignores."""
    objective = choices.settings.objective
    is_named = objective.regularizer != "none" or objective.reweight_after < 1
    return "lbfgs" if is_named or "loss" in choices.given else "ridge"


def _with_probe(choices: Choices, backbone: BackboneSpec, counts: np.ndarray) -> Choices:
    reduced_dim = 192 if counts.sum() <= MAX_ROWS else 112  # Streamed, the cost grows as m⁴.
    return choices.fill(
        start=_solver(choices),
        head_epochs=0,
        fit_mirrored=backbone.gains_from_mirroring and not choices.settings.model.mirror,
        unit_features=True,
        reduced_dim=reduced_dim,
        rank=int(np.clip(MAX_FACTORS // (len(counts) * reduced_dim) // 2 * 2, 8, 64)),
    )


def _epochs(choices: Choices, counts: np.ndarray, fewest: int, most: int) -> int:
    steps_per_epoch = max(counts.sum(), 1) / choices.settings.schedule.batch_size
    return int(np.clip(math.ceil(STEPS / steps_per_epoch), fewest, most))


def _with_adamw(choices: Choices, **rates: float) -> Choices:
    """A rate and its optimiser go together, so a user who sets one gets neither filled in."""
    if choices.given.keys() & {"optimizer", "learning_rate", "momentum"}:
        return choices
    return choices.fill(optimizer="adamw", **rates)


def _with_balanced_loss(choices: Choices) -> Choices:
    """Logit adjustment, unless something else corrects for the tail: twice is far too much."""
    settings = choices.settings
    corrected = (
        settings.objective.regularizer == "bcn"
        or settings.objective.reweight_after < 1
        or settings.schedule.sampler in ("class_balanced", "sqrt")
        or settings.correction.rebalance != "none"
        or settings.correction.prior_correction
    )
    return choices if corrected or settings.goal == "plain" else choices.fill(loss="logit_adjusted")
