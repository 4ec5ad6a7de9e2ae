"""The `Recipe`: how to train, as a tree of typed specs. Its defaults are `--recipe=none`'s.

`resolving.py` makes a recipe from a user's flags. A job's steps read the recipe, never the flags.
"""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags, Options, choice, option, part, whole_numbers
from bcn_keras.images.augmentation import AugmentationSpec
from bcn_keras.images.framing import PictureSpec
from bcn_keras.inference.recall import MIN_RECALL_HELP, parse_min_recall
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
GOAL_FLAGS = ("goal", "target_precision", "min_recall", "group_thresholds", "seed")
FRAMING_WORDS = {"crop": "cut to its centre", "stretch": "stretched square", "pad": "padded square"}


class FeatureSpec(Options):
    """The backbone, and how its features are computed."""

    TITLE = "Backbone"

    backbone: str = option(
        "resnet50",
        "resnet18 to resnet152, CIFAR's resnet32, resnext50, resnext101, vgg16, vgg19, "
        "mobilenet_v3, dinov2_small to "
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
        """Whether the backbone starts from trained weights."""
        return (self.weights or "").lower() != "none"


class Probe(Options):
    """The way to solve a head on frozen features, with no gradient steps."""

    TITLE = "The head's start"

    l2: float = option(0.1, "The L2 penalty of ridge and lbfgs, and of the ridge in a blend.", 1e-4)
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
        """Returns what the recipe needs and this solver lacks, in words that follow "cannot"."""
        if not recipe.head.shares():
            return "solve this --head"
        if recipe.head.gate:
            return "train --gaspp"
        return "solve a cosine classifier" if self.objective.loss.ON_COSINES else None


class FixedLoss(Probe):
    """A solver with a loss of its own, which does not read the user's objective."""

    def obstacle(self, recipe: "Recipe", counts: np.ndarray) -> str | None:
        """Returns any obstacle, such as a loss or regulariser that no later stage would use."""
        obstacle = super().obstacle(recipe, counts)
        has_objective = self.objective.regularizer or self.objective.loss != CrossEntropy()
        if not obstacle and has_objective and recipe.ends_with_probe:
            return "use a --loss or a --regularizer"
        return obstacle

    def unread(self) -> dict[str, str]:
        """Lists the flags of the objective, which the solver ignores."""
        return dict.fromkeys(Objective.flags(), "--start=lbfgs")


class Ridge(FixedLoss):
    """Class-balanced ridge regression on one-hot targets."""


class Blend(FixedLoss):
    """The mean of ridge regression and logit-adjusted softmax regression, which err differently."""

    def obstacle(self, recipe: "Recipe", counts: np.ndarray) -> str | None:
        """Returns any obstacle to either of the two."""
        return _obstacle_in_memory(recipe.head, counts) or super().obstacle(recipe, counts)


class Lbfgs(Probe):
    """Softmax regression, which minimises the loss and the regulariser by L-BFGS."""

    def obstacle(self, recipe: "Recipe", counts: np.ndarray) -> str | None:
        """Returns any obstacle, such as an objective that is no sum over single pictures."""
        objective, bcn = self.objective, self.objective.bcn
        if objective.loss.LOG_PRIOR is None or objective.reweights:
            return "minimise any loss but unweighted cross_entropy and logit_adjusted"
        if objective.regularizer and not (bcn and bcn.bcn_norm == "trace"):
            return "minimise a regulariser that couples the pictures of a batch"
        return _obstacle_in_memory(recipe.head, counts) or super().obstacle(recipe, counts)

    def unread(self) -> dict[str, str]:
        """Lists the objective's flags that only gradient steps use."""
        of_batches = "label_smoothing", "normalize_loss", "reweight_after"
        of_anchor = "bcn_eta", "bcn_learnable", "bcn_squared_anchor"
        return dict.fromkeys(of_batches + of_anchor, "--epochs")


def _obstacle_in_memory(head: HeadSpec, counts: np.ndarray) -> str | None:
    """Returns the obstacle to L-BFGS, which holds all its rows at once, if they are too large."""
    if head.is_wide() and counts.sum() > MAX_ROWS:
        return f"solve a low-rank head or --block_share for more than {MAX_ROWS:,} pictures"
    return None


class Candidate(NamedTuple):
    """A head and a way to solve it, which the search may choose.

    Attributes:
        shares: The weight of each of the pooling's outputs that the head reads.
        names_weights: The multiples of the class names' cosines to try adding to its logits.
        flags: The flags that tell it from the other candidates, for the run's record.
    """

    head: HeadSpec
    probe: Probe
    shares: Shares
    names_weights: tuple[float, ...]
    flags: Flags

    @property
    def rank(self) -> int:
        """The rank of its bilinear classifiers, or zero if it has none."""
        return self.head.rank if isinstance(self.head, LowRank) else 0


class OpenChoices(NamedTuple):
    """The choices that a recipe leaves to the data. An empty field means that there is no choice.

    The race settles the first five, which list the cheapest first.

    Attributes:
        framings: The ways to make a picture square.
        tries_lanczos: Whether the Lanczos filter is tried beside the backbone's own.
        other_backbones: The whole recipe under each rival of its own backbone, since a backbone
            decides the heads, the sizes and the rates.
        image_sizes: The sides of the input.
        mirrored: The whole recipe if it also looks at each picture's mirror image.
        prior_corrections: The multiples of the log prior that the search tries subtracting.
        rare_views: Whether turned pictures of the rare classes are added where they help.
        augmentation: Whether the adapters get the strongest augmentation that keeps the classes.
        adapter_epochs: Whether the adapters' epochs are cut to what a CPU can afford.
        backbone: Whether the user has named no backbone, so that the recipe has chosen it.
    """

    framings: tuple[str, ...] = ()
    tries_lanczos: bool = False
    other_backbones: tuple["Recipe", ...] = ()
    image_sizes: tuple[int, ...] = ()
    mirrored: "Recipe | None" = None
    prior_corrections: tuple[float, ...] = ()
    rare_views: bool = False
    augmentation: bool = False
    adapter_epochs: bool = False
    backbone: bool = False


class Recipe(Options):
    """Everything that a job will do. A part that is `None` does not happen.

    Attributes:
        backbones: Where the features come from: one backbone, or two that are joined.
        candidates: The heads and solvers that the search will choose `head` and `probe` from.
            Those with one design matrix and one solver stand together.
        open_choices: What else is left to the data.
        without_adapters: If it has adapters and a probe, the recipe that the adapters must beat.
        named_share: The share of the classes that have a name from `--classes`, and no picture.
        finds_places: Whether to look for a column, such as a site, at whose new values to measure.
        starts_from_run: Whether it takes the weights of `--init_from` or `--add_to`.
    """

    TITLE = "Recipe"

    recipe: Literal["auto", "quick", "thorough", "none"] = option(
        "auto",
        "auto chooses what you do not set, the backbone too, by cross-validation. quick keeps to "
        "one small backbone. thorough also tries larger inputs, mirror images and adapters. none "
        "takes the defaults.",
    )
    goal: Literal["balanced", "plain"] = option(
        "balanced",
        "What to choose and calibrate for: accuracy with all classes alike, or under the training "
        "frequencies.",
    )
    target_precision: float = option(
        0.95, "The precision wanted of answers that are not marked unsure.", 0, 1
    )
    min_recall: str | None = option(None, MIN_RECALL_HELP)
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
        {"data": None, "ridge": Ridge, "lbfgs": Lbfgs, "blend": Blend},
        "data",
        "data fits only projections and mixtures. On frozen features, ridge solves class-balanced "
        "least squares, lbfgs minimises the loss and regulariser, and blend averages ridge and "
        "softmax regression.",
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
    open_choices: OpenChoices = OpenChoices()
    without_adapters: "Recipe | None" = None
    named_share: float = 0.0
    finds_places: bool = True
    starts_from_run: bool = False

    def __post_init__(self) -> None:
        if len(whole_numbers("group_thresholds", self.group_thresholds)) != 2:
            raise UserError(f"--group_thresholds={self.group_thresholds} must be two counts.")
        parse_min_recall(self.min_recall)

    @property
    def stages(self) -> list[StageSpec]:
        """The stages of gradient steps, in order."""
        parts = self.head_stage, self.adapters, self.full_stage, self.rebalance
        return [stage for stage in parts if isinstance(stage, StageSpec)]

    @property
    def tunes_backbone(self) -> bool:
        """Whether any stage trains the backbone's weights."""
        return bool(self.adapters or self.full_stage)

    @property
    def changes_backbone(self) -> bool:
        """Whether any stage trains the backbone, or moves the averages in its BatchNorm layers."""
        return any(stage.changes_backbone for stage in self.stages)

    @property
    def ends_with_probe(self) -> bool:
        """Whether nothing changes a solved head, so that its folds speak for the final model."""
        return not (self.stages or self.rebalance)

    @property
    def objective(self) -> Objective:
        """The loss and the regulariser, which the main stages and the probe share."""
        owner = self.head_stage or self.adapters or self.full_stage or self.probe
        return owner.objective if owner else Objective()

    @property
    def is_balanced(self) -> bool:
        """Whether all classes count alike in what is chosen and calibrated."""
        return self.goal == "balanced"

    @property
    def reads_names(self) -> bool:
        """Whether the head can compare pictures with the classes' names.

        The last backbone must have a trained text encoder, and its token must reach the scorer
        as a unit vector. That of a second backbone always does.
        """
        if not self.backbones:
            return False
        last = self.backbones[-1]
        reads_text = bool(last.embed_texts) and not last.weights.is_random
        has_unit_token = isinstance(self.head, Token | Fused) and self.head.unit_features
        return reads_text and (len(self.backbones) > 1 or has_unit_token)

    @property
    def relies_on_names(self) -> bool:
        """Whether some classes have no picture, and are known by their names alone."""
        return self.reads_names and self.named_share > 0

    @property
    def baseline(self) -> "Recipe":
        """The recipe without its adapters if they are on trial, and otherwise the recipe itself."""
        return self.without_adapters or self

    def describe_input(self) -> str:
        """Says which backbone sees the pictures and how, for a message."""
        features, pictures = self.features, self.pictures
        backbones = " and ".join(filter(None, (features.backbone, features.second_backbone)))
        framing = FRAMING_WORDS[pictures.framing]
        mirror = ", with its mirror image" if features.mirror else ""
        return f"{backbones} on each picture {framing}, at {pictures.image_size} pixels{mirror}"

    def backbone_operations(self) -> list[float]:
        """Returns the operations that each backbone spends on a picture, or 0 if unknown."""
        views = 2 if self.features.mirror else 1
        side = self.pictures.image_size
        return [views * (backbone.operations(side) or 0.0) for backbone in self.backbones]

    def variants(self) -> list[Self]:
        """Returns the recipe under each of its candidates, or itself alone if it has none."""
        return [self.solved_by(candidate) for candidate in self.candidates] or [self]

    def solved_by(self, candidate: Candidate) -> Self:
        """Returns the recipe with its search settled on one candidate."""
        return dataclasses.replace(self, head=candidate.head, probe=candidate.probe, candidates=())

    def with_candidates(self, *candidates: Candidate) -> Self:
        """Returns the recipe with a search among these candidates alone."""
        return dataclasses.replace(self, candidates=candidates)

    def limited_to_maps(self, maps: Collection[str]) -> Self:
        """Returns the recipe with only the candidates that read no feature map but the named ones.

        If there is no such candidate, those of its first head stay.
        """
        kept = [candidate for candidate in self.candidates if {*candidate.head.maps()} <= {*maps}]
        if not kept:
            kept = [
                candidate
                for candidate in self.candidates
                if candidate.head == self.candidates[0].head
            ]
        return self.with_candidates(*kept)

    def with_pictures(self, **changes: Any) -> Self:
        """Returns the recipe with another framing, filter or size, with or without its adapters."""
        baseline = self.without_adapters and self.without_adapters.with_pictures(**changes)
        pictures = dataclasses.replace(self.pictures, **changes)
        return dataclasses.replace(self, pictures=pictures, without_adapters=baseline)

    def unread(self) -> dict[str, str]:
        """Lists the flags whose effect depends on another part of the recipe, and is missing."""
        is_augmented = self.changes_backbone or not self.features.cache_features
        needs = {
            "second_share": ("--second_backbone", self.features.second_backbone),
            "names_weight": ("the unit token of a backbone that reads text", self.reads_names),
            "token_share": ("--start=ridge, lbfgs or blend", self.probe),
            "hinge_penalty": ("--head=lrbp or --head=fused", isinstance(self.head, LowRank)),
        }
        for flag in AugmentationSpec.flags():
            needs[flag] = ("--epochs, or --head_epochs and --cache_features=false", is_augmented)
        return {flag: need for flag, (need, is_met) in needs.items() if not is_met}

    def check(self, counts: np.ndarray, replicas: int) -> None:
        """Raises `UserError`, with the reason, if the recipe's parts cannot work together.

        Args:
            counts: The number of training pictures in each class.
            replicas: The number of devices that share each batch.
        """
        self.head.check(self.backbones[0].outputs, self.features.backbone)
        for stage in self.stages:
            stage.check(counts, replicas)
        self._check_what_trains()
        if self.objective.loss.ON_COSINES:
            self._check_cosine_classifier()
        obstacle = self.probe and self.probe.obstacle(self, counts)
        if obstacle:
            raise UserError(
                f"--start={self.values()['start']} cannot {obstacle}. Use --start=data."
            )
        if self.objective.bcn:
            self.objective.bcn.weights(counts)  # It refuses counts that give no weights.

    def _check_what_trains(self) -> None:
        corrects_old_run = self.starts_from_run and (self.rebalance or self.prior_correction)
        if not (self.probe or self.head_stage or self.tunes_backbone or corrects_old_run):
            raise UserError(
                "--head_epochs=0 and --epochs=0 leave nothing to train. Raise one of them."
            )
        if self.adapters and self.full_stage:
            raise UserError(
                "--epochs trains every weight, and --adapter_rank only a few new ones. Give one."
            )
        needs_transformer = self.adapters or (self.full_stage and self.full_stage.stochastic_depth)
        if needs_transformer and not self.backbones[0].blocks:
            raise UserError(
                "--adapter_rank and --stochastic_depth need DINOv2, SigLIP 2, ViT or DeiT, and "
                f"{self.features.backbone} is none of them."
            )

    def _check_cosine_classifier(self) -> None:
        if self.features.second_backbone or self.head.block_share or isinstance(self.head, LowRank):
            raise UserError(
                "This --loss sets margins between cosines, and a low-rank --head, a "
                "--block_share or a --second_backbone adds other scores. Use "
                "--loss=logit_adjusted."
            )
        if isinstance(self.rebalance, TauNorm):
            raise UserError("--rebalance=tau_norm does nothing to cosines, which have equal norms.")
