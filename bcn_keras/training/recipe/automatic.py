"""From a user's flags and a job's facts to its `Recipe`: the one place that resolves `auto`."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.dataset.pictures import sample_sizes
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.framing import PictureSpec
from bcn_keras.models.backbones import RANDOM_WEIGHTS, describe, is_checkpoint, require_size
from bcn_keras.models.backbones.presets import PRESETS
from bcn_keras.models.backbones.spec import BackboneSpec
from bcn_keras.models.heads import UNIT_LENGTH_RATES
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.grid import candidates
from bcn_keras.training.recipe.inheritance import stored_backbones
from bcn_keras.training.recipe.objective import Objective
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.recipe import MAX_ROWS, FeatureSpec, Recipe, Ridge
from bcn_keras.training.recipe.stages import FrozenStage

BACKBONES = {"CPU": "dinov2_small", "GPU": "dinov2_base"}
MAX_FACTORS = 2**25  # In `LowRankBilinear`: the rank falls as the classes grow.
STEPS = 1000  # What a gradient stage gets, within the limits on its epochs.
BATCH, FEWEST_STEPS = 32, 8  # For each replica, and in an epoch.
LARGER_SIZES = (280, 336, 448)
ADAPTER_RANK = 8
WORTH_BFLOAT16 = 250  # Training pictures. With fewer, its check costs what it saves.
VAL_FRACTION = 0.1
HEAD_EPOCHS = 5  # For a head that needs a rate of its own.


@dataclasses.dataclass(frozen=True)
class Request:
    """A user's flags, and all else that a recipe goes by.

    Attributes:
        given: The flags, with any that are inherited from `origin`.
        counts: Training pictures per class.
        named_share: The share of the classes that have a name from `--classes`, and no picture.
        splits: The splits that the data has.
        sizes: The (width, height) of a few training pictures.
        value_range: That of the deep pictures, once they are checked.
        has_bfloat16: Whether a frozen transformer would be faster in it.
        origin: The run of `--init_from` or `--add_to`.
        chosen_before: Those of the inherited flags that a recipe has chosen, and no user.
        begun: What was chosen for the job that is in the run folder. That is not chosen again.
    """

    given: Flags
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    named_share: float = 0.0
    splits: frozenset[str] = frozenset({"train"})
    sizes: tuple[tuple[int, int], ...] = ()
    value_range: str | None = None
    on_gpu: bool = False
    has_bfloat16: bool = False
    replicas: int = 1
    origin: StoredRun | None = None
    chosen_before: frozenset[str] = frozenset()
    begun: Flags = dataclasses.field(default_factory=dict)

    def with_data(self, dataset: Dataset) -> Self:
        return dataclasses.replace(
            self,
            counts=dataset.counts(),
            splits=frozenset(np.unique(dataset.splits)),
            sizes=self.sizes or sample_sizes(dataset),
            value_range=dataset.value_range(),
        )

    def without_adapters(self) -> Self:
        """The job that adapters must beat. Its features are the same."""
        # Ridge regression takes no loss, so that was the adapters' alone.
        unused = Objective.flags() if self.given.get("start") == "ridge" else ()
        given = {name: value for name, value in self.given.items() if name not in unused}
        of_features = "recipe", *FeatureSpec.flags(), *PictureSpec.flags()
        begun = {name: value for name, value in self.begun.items() if name in of_features}
        return dataclasses.replace(self, given=given | {"adapter_rank": 0}, begun=begun)

    @property
    def typical_side(self) -> float:
        return float(np.median([min(size) for size in self.sizes] or [0]))

    def flags(self) -> Flags:
        """Every flag of `train`, as it stands before the race and the search."""
        return dict(_Draft(self, {}).flags)

    def recipe(self, raced: Flags | None = None) -> Recipe:
        """With the `raced` flags where the user gave none. It loads no weights.

        Raises:
            UserError: If the flags cannot work together.
        """
        draft = _Draft(self, raced or {})
        recipe = draft.recipe()
        for backbone in recipe.backbones:
            require_size(backbone, recipe.pictures.image_size)
        recipe.check(self.counts, self.replicas)
        unmet = {name: TrainOptions.flags()[name].default for name in self._unmet(recipe)}
        draft.flags.maps.insert(0, unmet)
        recipe = draft.recipe()
        return dataclasses.replace(recipe, candidates=candidates(recipe, draft.recipe, self.counts))

    def idle(self, recipe: Recipe) -> dict[str, str]:
        """Each flag that nothing in `recipe` has taken, and what it would need."""
        variants = recipe.variants()
        taken = {name for each in variants for name in each.values()}
        untaken = {name: need for name, need in variants[0].needs().items() if name not in taken}
        return untaken | self._unmet(recipe)

    def _unmet(self, recipe: Recipe) -> dict[str, str]:
        """The flags that this data or this machine leaves without effect."""
        unmet = {"val_fraction": "data with no val split"} if "val" in self.splits else {}
        has_ridge = any(isinstance(each.probe, Ridge) for each in recipe.variants())
        if not has_ridge or self.counts.sum() > MAX_ROWS:
            unmet["unlabelled"] = f"--start=ridge, and at most {MAX_ROWS:,} labelled pictures"
        if self.counts.sum() > MAX_ROWS:
            unmet["rare_views"] = f"at most {MAX_ROWS:,} training pictures"
        if self.given.get("feature_precision") == "int8":
            is_met = recipe.features.cache_features and self.replicas == 1 and not self.on_gpu
            need = "one CPU, and cached features"
        else:
            is_met, need = self.has_bfloat16, "one machine whose CPU has bfloat16"
        if not (is_met and recipe.probe and any(each.blocks for each in recipe.backbones)):
            unmet["feature_precision"] = f"a probe on a transformer, {need}"
        return {k: need for k, need in unmet.items() if self.given.get(k) not in (0, "float32")}

    @functools.cached_property
    def describe(self) -> Callable[[FeatureSpec], tuple[BackboneSpec, ...]]:
        """The specs of a recipe's backbones. Each is read once, since some take seconds."""
        if origin := self.origin:
            return functools.cache(lambda _: stored_backbones(origin))
        once = functools.cache(describe)

        def described(features: FeatureSpec) -> tuple[BackboneSpec, ...]:
            weights, other = features.weights, features.second_backbone
            is_remote = "://" in (weights or "")
            if is_remote and self.given.get("dry_run") and features.backbone in PRESETS:
                weights = RANDOM_WEIGHTS  # So that it needs no network.
            if other and "token" not in once(other).outputs:
                raise UserError(f"--second_backbone={other} must be a transformer.")
            return once(features.backbone, weights), *([once(other)] if other else [])

        return described


class _Draft:
    """A job's flags while they are completed: the user's, then the recipe's, then the defaults."""

    def __init__(self, request: Request, raced: Flags) -> None:
        self.request, self.given, self.chosen = request, request.given, dict(raced)
        defaults = {name: flag.default for name, flag in TrainOptions.flags().items()}
        self.flags = collections.ChainMap(self.given, self.chosen, defaults)
        self.backbones: tuple[BackboneSpec, ...] = ()
        is_automatic, splits = self.flags["recipe"] != "none", request.splits
        self.auto = frozenset(defaults.keys() - self.given.keys() if is_automatic else ())

        self.fill(value_range=request.value_range)
        if is_automatic:
            self._choose_backbone()
        self.backbones = request.describe(FeatureSpec.of(self.flags))
        if is_automatic:
            self._choose_training(self.backbones[0])
        self._choose_head_rate()
        # A probe has its folds. Gradient steps need other pictures to calibrate or report on.
        is_wanted = (is_automatic or "test" not in splits) and "val" not in splits
        self.fill(val_fraction=VAL_FRACTION * (is_wanted and not self.recipe().ends_with_probe))

    def fill(self, **values: Any) -> None:
        """What is chosen already stays."""
        for name, value in values.items():
            self.chosen.setdefault(name, self.request.begun.get(name, value))

    def recipe(self, trial: Flags | None = None) -> Recipe:
        """With the flags of a `trial` in place of the recipe's, but never of the user's."""
        tried = {name: value for name, value in (trial or {}).items() if name not in self.given}
        recipe = Recipe.of(self.flags.new_child(tried))
        return dataclasses.replace(
            recipe, backbones=self.backbones, auto=self.auto, named_share=self.request.named_share
        )

    def _choose_backbone(self) -> None:
        on_gpu, weights = self.request.on_gpu, self.given.get("weights")
        self.fill(recipe="thorough" if on_gpu else "auto")
        if not FeatureSpec.of(self.flags).is_pretrained:
            self.fill(backbone="resnet50" if on_gpu else "resnet18")
        elif weights and is_checkpoint(weights):
            self.fill(backbone=weights)
        self.fill(backbone=BACKBONES["GPU" if on_gpu else "CPU"])

    def _choose_training(self, backbone: BackboneSpec) -> None:
        counts, replicas = self.request.counts, self.request.replicas
        # The batch grows with the replicas, for as long as an epoch keeps some steps.
        wanted = BATCH * np.clip(counts.sum() // (BATCH * FEWEST_STEPS), 1, replicas)
        parts = replicas * self.flags["accumulation_steps"]
        self.fill(batch_size=math.ceil(wanted / parts) * parts)
        if not FeatureSpec.of(self.flags).is_pretrained:
            self.fill(image_size=backbone.sizes[0], warmup_epochs=1.0, epochs=self._epochs(30, 100))
            self._choose_steps(learning_rate=1e-3)
            return

        self.fill(epochs=0)
        solver = self._solver()
        self._choose_views(backbone, races=bool(solver) and self.flags["recipe"] != "quick")
        if solver:
            # Streamed, the cost grows as m⁴.
            reduced_dim = 192 if counts.sum() <= MAX_ROWS else 112
            self.fill(
                start=solver,
                head_epochs=0,
                fit_mirrored=backbone.gains_from_mirroring and not self.flags["mirror"],
                unit_features=True,
                reduced_dim=reduced_dim,
                rank=int(np.clip(MAX_FACTORS // (len(counts) * reduced_dim) // 2 * 2, 8, 64)),
            )
        self.fill(head_epochs=self._epochs(5, 50))
        recipe = self.recipe()
        is_frozen = any(isinstance(stage, FrozenStage) for stage in recipe.stages)
        # Cached features are those of the plain pictures.
        self.fill(cache_features=not is_frozen or self.given.get("augmentation", "none") == "none")
        if not recipe.probe:
            self.fill(head="token" if "token" in backbone.outputs else "average")
        if not recipe.ends_with_probe:
            rate = 1e-3 if recipe.adapters else backbone.learning_rate
            self._choose_steps(learning_rate=rate, head_learning_rate=3e-3)

    def _solver(self) -> str | None:
        """Ridge regression, unless the user names a loss, which it ignores. `None` for no probe."""
        given, objective = self.given, Objective.of(self.flags)
        if "start" in given:
            return None if given["start"] == "data" else given["start"]
        is_balancing = self.flags["sampler"] != "instance" or self.flags["rebalance"] != "none"
        if given.get("head_epochs") or given.get("bcn_learnable") or is_balancing:
            return None
        names_a_loss = objective.regularizer or objective.reweights or "loss" in given
        solver = "lbfgs" if names_a_loss else "ridge"
        recipe = self.recipe({"start": solver})
        is_able = recipe.probe and not recipe.probe.obstacle(recipe, self.request.counts)
        return solver if is_able else None

    def _choose_views(self, backbone: BackboneSpec, races: bool) -> None:
        """A race starts from the cheapest. Otherwise the input is as large as the photos allow."""
        is_thorough = self.flags["recipe"] == "thorough"
        if not races:
            larger = [x for x in LARGER_SIZES if is_thorough and x % backbone.patch_size == 0]
            limit = max(self.request.typical_side, backbone.sizes[0])
            self.fill(
                image_size=max(x for x in (*backbone.sizes, *larger) if x <= limit),
                mirror=is_thorough,
            )
        self.fill(image_size=backbone.sizes[0], mirror=False)
        is_open = {"epochs", "head_epochs", "start"} <= self.auto  # A `run.flags` settles them.
        if races and is_thorough and is_open and backbone.blocks:
            self.fill(adapter_rank=ADAPTER_RANK)
        if races and "start" in self.auto and self.request.counts.sum() >= WORTH_BFLOAT16:
            self.fill(feature_precision="bfloat16")

    def _choose_steps(self, **rates: float) -> None:
        flags, objective = self.flags, Objective.of(self.flags)
        # Logit adjustment, unless something else corrects for the tail: twice is far too much.
        is_corrected = (
            objective.bcn
            or objective.reweights
            or flags["sampler"] in ("class_balanced", "sqrt")
            or flags["rebalance"] != "none"
            or flags["prior_correction"]
        )
        if not is_corrected and flags["goal"] == "balanced":
            self.fill(loss="logit_adjusted")
        # A rate and its optimiser go together, so a user who sets one gets neither filled in.
        if {"optimizer", "learning_rate", "momentum"} <= self.auto:
            self.fill(optimizer="adamw", **rates)

    def _choose_head_rate(self) -> None:
        """Under any recipe, since some heads do not learn at all at a backbone's rate."""
        rates = self.recipe().head.rates()
        if "learning_rate" not in self.given and self.flags["optimizer"] in rates:
            self.chosen.pop("head_learning_rate", None)
            self.fill(head_learning_rate=rates[self.flags["optimizer"]])
            if rates == UNIT_LENGTH_RATES:
                self.fill(head_epochs=HEAD_EPOCHS)

    def _epochs(self, fewest: int, most: int) -> int:
        steps_per_epoch = max(self.request.counts.sum(), 1) / self.flags["batch_size"]
        return int(np.clip(math.ceil(STEPS / steps_per_epoch), fewest, most))
