"""How to train, as a tree of typed specs. The defaults are those of `--recipe=none`.

`automatic.py` makes a `Recipe` from a user's flags. A job's steps read it, and never the flags.
"""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags, Options, choice, option, part, whole_numbers
from bcn_keras.images.framing import PictureSpec
from bcn_keras.models.heads import HEADS, Fused, HeadSpec, LowRank, Shares, Token
from bcn_keras.training.recipe.objective import CrossEntropy, Objective
from bcn_keras.training.recipe.stages import (
    REBALANCINGS,
    AdapterStage,
    FullStage,
    HeadStage,
    RetrainingStage,
    StageSpec,
    TauNorm,
)

if TYPE_CHECKING:
    from bcn_keras.models.backbones.spec import BackboneSpec

# Up to this many pictures, all are searched on and fitted through their N × N kernel.
MAX_ROWS = 4000
# The flags that say what is wanted of a model, however it is trained.
WISHES = ("goal", "target_precision", "group_thresholds", "seed")


class FeatureSpec(Options):
    TITLE = "Backbone"

    backbone: str = option(
        "resnet50",
        "resnet18 to resnet152, resnext50, resnext101, vgg16, vgg19, mobilenet_v3, "
        "dinov2_small to "
        "dinov2_giant, siglip2_base, siglip2_large, keras_cv:NAME, or a checkpoint's folder or "
        "handle, such as hf://google/vit-base-patch16-224.",
    )
    weights: str | None = option(
        None, "none for random ones, a handle, a file or a folder. Default: the backbone's own."
    )
    second_backbone: str | None = option(
        None, "A transformer that runs beside --backbone, always frozen. Its token joins the head."
    )
    mirror: bool = option(False, "Look at each picture and its mirror image, at twice the cost.")
    cache_features: bool = option(
        False, "While the backbone is frozen, train on its cached features, with no augmentation."
    )
    feature_precision: Literal["float32", "bfloat16", "int8"] = option(
        "float32",
        "The arithmetic of a frozen transformer on a CPU. bfloat16 needs a CPU that has it, and "
        "int8 runs on any. Each can be faster, and is kept only if float32 gives the same answers.",
    )

    @property
    def is_pretrained(self) -> bool:
        return (self.weights or "").lower() != "none"


class Probe(Options):
    """A head that is solved on frozen features."""

    TITLE = "The head's start"

    l2: float = option(0.1, "The L2 penalty of ridge and lbfgs.", 1e-4)
    fit_mirrored: bool = option(False, "Let their final fit see each picture's mirror image too.")
    rare_views: bool = option(
        False, "Let them see the rarest classes' pictures turned and mirrored too."
    )
    second_share: float = option(0.5, "The weight of --second_backbone, against the rest.", 0, 1)
    names_weight: float = option(
        0.0,
        "Adds to each logit this multiple of the cosine between the picture and the class's name. "
        "It needs a backbone that reads text, such as siglip2_base.",
        0,
    )
    objective: Objective = part(Objective)

    def obstacle(self, recipe: "Recipe", counts: np.ndarray) -> str | None:
        """What it would have to do and cannot, in words that follow "cannot"."""
        if not recipe.head.shares():
            return "solve this --head"
        if recipe.head.gate:
            return "train --gaspp"
        return "solve a cosine classifier" if self.objective.loss.ON_COSINES else None


class Ridge(Probe):
    def obstacle(self, recipe: "Recipe", counts: np.ndarray) -> str | None:
        is_named = self.objective.regularizer or self.objective.loss != CrossEntropy()
        ignored = "use a --loss or a --regularizer" if is_named and recipe.ends_with_probe else None
        return super().obstacle(recipe, counts) or ignored

    def unread(self) -> dict[str, str]:
        return dict.fromkeys(Objective.flags(), "--start=lbfgs")


class Lbfgs(Probe):
    def obstacle(self, recipe: "Recipe", counts: np.ndarray) -> str | None:
        objective, bcn = self.objective, self.objective.bcn
        if objective.loss.LOG_PRIOR is None or objective.reweights:
            return "minimise any loss but unweighted cross_entropy and logit_adjusted"
        if objective.regularizer and not (bcn and bcn.bcn_norm == "trace"):
            return "minimise a regulariser that couples the pictures of a batch"
        if (
            isinstance(recipe.head, LowRank) or recipe.head.block_share
        ) and counts.sum() > MAX_ROWS:
            return f"solve a low-rank head or --block_share for more than {MAX_ROWS:,} pictures"
        return super().obstacle(recipe, counts)

    def unread(self) -> dict[str, str]:
        of_batches = "label_smoothing", "normalize_loss", "reweight_after"
        of_anchor = "bcn_eta", "bcn_learnable", "bcn_squared_anchor"
        return dict.fromkeys(of_batches + of_anchor, "--epochs")


class Candidate(NamedTuple):
    """A head and a way to solve it, which the search may choose.

    Attributes:
        shares: The weight of each of the pooling's outputs that it reads.
        names_weights: The multiples of the names' cosines to try adding to its logits.
        flags: Those that tell it from the other candidates, for the run's record.
    """

    head: HeadSpec
    probe: Probe
    shares: Shares
    names_weights: tuple[float, ...]
    flags: Flags

    @property
    def rank(self) -> int:
        return self.head.rank if isinstance(self.head, LowRank) else 0


class Recipe(Options):
    """All that a job will do. A part that is `None` does not happen.

    Attributes:
        backbones: Where the features come from: one, or two that are joined.
        candidates: While the search is to come, what it chooses `head` and `probe` from. Those with
            one design matrix and one solver stand together.
        auto: The flags that the user has left to the recipe.
        named_share: The share of the classes that have a name from `--classes`, and no picture.
    """

    TITLE = "Recipe"

    recipe: Literal["auto", "quick", "thorough", "none"] = option(
        "auto",
        "auto chooses what you do not set, the backbone too, by cross-validation. quick keeps to "
        "one small backbone. thorough, the default on a GPU, also tries larger inputs, mirror "
        "images and adapters. none takes the defaults.",
    )
    goal: Literal["balanced", "plain"] = option(
        "balanced",
        "What to choose and calibrate for: accuracy with all classes alike, or under the training "
        "frequencies.",
    )
    target_precision: float = option(
        0.95, "The precision wanted of answers that are not marked unsure.", 0, 1
    )
    val_fraction: float | None = option(
        None,
        "The share of training pictures held out to calibrate on, where there is no val split. "
        "Default: 0.1 where nothing else would calibrate or score the model.",
        0,
        0.9,
    )
    group_thresholds: str = option(
        "10,100", "The training counts from which a class is common, and frequent."
    )
    seed: int = option(
        0, "Decides the starting weights, folds, batches and augmentation.", 0, 2**31 - 1
    )
    pictures: PictureSpec = part(PictureSpec)
    features: FeatureSpec = part(FeatureSpec)
    head: HeadSpec = choice(HEADS, "average", "How the backbone's features become logits.")
    probe: Probe | None = choice(
        {"data": None, "ridge": Ridge, "lbfgs": Lbfgs},
        "data",
        "data fits only projections and mixtures. On frozen features, ridge solves class-balanced "
        "least squares and lbfgs minimises the loss and regulariser.",
        flag="start",
    )
    head_stage: HeadStage | None = part(HeadStage)
    adapters: AdapterStage | None = part(AdapterStage)
    full_stage: FullStage | None = part(FullStage)
    rebalance: RetrainingStage | TauNorm | None = choice(
        REBALANCINGS,
        "none",
        "Retrain the classifier, or a scale per class, on class-balanced batches; or divide each "
        "class's weights by their norm^τ.",
    )
    prior_correction: float = option(
        0.0, "Subtracts this multiple of the log prior from the logits.", -10, 10
    )

    backbones: tuple["BackboneSpec", ...] = ()
    candidates: tuple[Candidate, ...] = ()
    auto: frozenset[str] = frozenset()
    named_share: float = 0.0

    def __post_init__(self) -> None:
        if len(whole_numbers("group_thresholds", self.group_thresholds)) != 2:
            raise UserError(f"--group_thresholds={self.group_thresholds} must be two counts.")

    @property
    def stages(self) -> list[StageSpec]:
        """In order."""
        parts = self.head_stage, self.adapters, self.full_stage, self.rebalance
        return [each for each in parts if isinstance(each, StageSpec)]

    @property
    def tunes_backbone(self) -> bool:
        return bool(self.adapters or self.full_stage)

    @property
    def ends_with_probe(self) -> bool:
        """Whether nothing changes a solved head, so that its folds speak for the final model."""
        return not (self.stages or self.rebalance)

    @property
    def objective(self) -> Objective:
        owner = self.head_stage or self.adapters or self.full_stage or self.probe
        return owner.objective if owner else Objective()

    @property
    def is_balanced(self) -> bool:
        return self.goal == "balanced"

    @property
    def reads_names(self) -> bool:
        """The last backbone reads them, and its token must reach the scorer as it is."""
        reader, head = self.backbones[-1:], self.head
        has_token = len(self.backbones) > 1 or (
            isinstance(head, Token | Fused) and head.unit_features
        )
        return has_token and any(x.embed_texts and not x.weights.is_random for x in reader)

    @property
    def relies_on_names(self) -> bool:
        return self.reads_names and self.named_share > 0

    def variants(self) -> list[Self]:
        """The job under each of its candidates."""
        return [self.solved_by(each) for each in self.candidates] or [self]

    def solved_by(self, candidate: Candidate) -> Self:
        return dataclasses.replace(self, head=candidate.head, probe=candidate.probe, candidates=())

    def reading(self, features: Collection[str]) -> Self:
        """With only the candidates that need no other maps, or else those of the first head."""
        fitting = [each for each in self.candidates if {*each.head.maps()} <= {*features}]
        first = [each for each in self.candidates if each.head == self.candidates[0].head]
        return dataclasses.replace(self, candidates=tuple(fitting or first))

    def unread(self) -> dict[str, str]:
        is_augmented = self.tunes_backbone or not self.features.cache_features
        needs = {
            "second_share": ("--second_backbone", self.features.second_backbone),
            "names_weight": ("the unit token of a backbone that reads text", self.reads_names),
            "token_share": ("--start=ridge or --start=lbfgs", self.probe),
            "hinge_penalty": ("--head=lrbp or --head=fused", isinstance(self.head, LowRank)),
            "augmentation": ("--epochs, or --head_epochs and --cache_features=false", is_augmented),
        }
        return {flag: need for flag, (need, is_met) in needs.items() if not is_met}

    def check(self, counts: np.ndarray, replicas: int) -> None:
        """Raises `UserError`, with the reason, if its parts cannot work together."""
        name, full = self.features.backbone, self.full_stage
        self.head.check(self.backbones[0].outputs, name)
        for stage in self.stages:
            stage.check(counts, replicas)
        if not (self.probe or self.head_stage or self.tunes_backbone):
            raise UserError(
                "--head_epochs=0 and --epochs=0 leave nothing to train. Raise one of them."
            )
        if self.adapters and full:
            raise UserError(
                "--epochs trains every weight, and --adapter_rank only a few new ones. Give one."
            )
        if (self.adapters or (full and full.stochastic_depth)) and not self.backbones[0].blocks:
            raise UserError(
                "--adapter_rank and --stochastic_depth need DINOv2, SigLIP 2, ViT or DeiT, and "
                f"{name} is none of them."
            )
        if self.objective.loss.ON_COSINES:
            head = self.head
            if self.features.second_backbone or head.block_share or isinstance(head, LowRank):
                raise UserError(
                    "This --loss sets margins between cosines, and a low-rank --head, a "
                    "--block_share or a --second_backbone adds other scores. Use "
                    "--loss=logit_adjusted."
                )
            if isinstance(self.rebalance, TauNorm):
                raise UserError(
                    "--rebalance=tau_norm does nothing to cosines, which have equal norms."
                )
        if self.probe and (obstacle := self.probe.obstacle(self, counts)):
            raise UserError(
                f"--start={self.values()['start']} cannot {obstacle}. Use --start=data."
            )
        if self.objective.bcn:
            self.objective.bcn.weights(counts)
