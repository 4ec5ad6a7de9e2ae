"""The automatic recipe's rules, which fill in the flags that the user has not set."""

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from bcn_keras.common.options import Flags
from bcn_keras.images.augmentation import AugmentationSpec
from bcn_keras.models.backbones import default_weights, is_checkpoint
from bcn_keras.models.backbones.spec import BackboneSpec
from bcn_keras.models.heads import UNIT_LENGTH_RATES
from bcn_keras.training.recipe.objective import Objective
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.recipe import MAX_ROWS, FeatureSpec, Recipe
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.stages import FrozenStage

BACKBONES = {"CPU": "dinov2_small", "GPU": "dinov2_base"}
MAX_FACTORS = 2**25  # In `LowRankBilinear`: the rank falls as the classes grow.
STEPS_PER_STAGE = 1000  # Within the limits on a stage's epochs.
BATCH_PER_REPLICA = 32
MIN_STEPS_PER_EPOCH = 8
LARGER_SIZES = (280, 336, 448)
ADAPTER_RANK = 8
MIN_PICTURES_FOR_BFLOAT16 = 250  # With fewer, its check costs what it saves.
VAL_FRACTION = 0.1
HEAD_EPOCHS = 5  # For a head that needs a rate of its own.


class Draft:
    """A job's complete flags: the user's, then those that the rules choose, then the defaults.

    Args:
        request: The user's flags and the job's facts.
        preset: Flags to use in place of the rules' choices, such as a rival backbone.

    Attributes:
        flags: The value of every flag of `train`.
        unset: The flags that the user has left to the rules. Under `--recipe=none` there are none.
        backbones: The specs of the chosen backbones.
    """

    def __init__(self, request: Request, preset: Flags | None = None) -> None:
        self._request = request
        self._given = request.given
        self._chosen = dict(preset or {})
        defaults = {name: flag.default for name, flag in TrainOptions.flags().items()}
        self.flags = collections.ChainMap(self._given, self._chosen, defaults)
        is_automatic = self.flags["recipe"] != "none"
        self.unset = frozenset(defaults.keys() - self._given.keys() if is_automatic else ())

        self._fill(value_range=request.value_range, precision=request.fastest_policy)
        if not request.origin:
            self._fill(weights=default_weights(self.flags["backbone"]))
        if is_automatic:
            self._choose_backbone()
        self.backbones = request.describe_backbones(FeatureSpec.of(self.flags))
        # Two backbones share their pixels, so the first decides.
        self._chosen["resampling"] = self.backbones[0].read_resampling()
        if is_automatic:
            self._choose_training(self.backbones[0])
        self._choose_head_rate()
        self._choose_batch_norm_of_rebalancing()
        self._choose_hold_out(is_automatic)

    def recipe(self, trial: Flags | None = None) -> Recipe:
        """Builds the tree of specs. A `trial`'s flags replace the rules', but never the user's."""
        tried = {name: value for name, value in (trial or {}).items() if name not in self._given}
        return dataclasses.replace(
            Recipe.of(self.flags.new_child(tried)),
            backbones=self.backbones,
            named_share=self._request.named_share,
            finds_places=self.flags["find_groups"],
            starts_from_run=bool(self._request.origin),
        )

    def reset(self, *names: str) -> None:
        """Gives these flags their defaults, even where the user has set them."""
        defaults = {name: TrainOptions.flags()[name].default for name in names}
        self.flags = self.flags.new_child(defaults)

    def _fill(self, **values: Any) -> None:
        """Chooses values for flags, unless an earlier rule or a resumed job has chosen them."""
        for name, value in values.items():
            self._chosen.setdefault(name, self._request.resumed_flags.get(name, value))

    def _choose_backbone(self) -> None:
        on_gpu = self._request.on_gpu
        weights = self._given.get("weights")
        self._fill(recipe="auto")
        if not FeatureSpec.of(self.flags).is_pretrained:
            self._fill(backbone="resnet50" if on_gpu else "resnet18")
        elif weights and is_checkpoint(weights):
            self._fill(backbone=weights)
        else:
            self._fill(backbone=BACKBONES["GPU" if on_gpu else "CPU"])

    def _choose_training(self, backbone: BackboneSpec) -> None:
        """Chooses a probe where one can work, and gradient steps elsewhere."""
        self._choose_batch_size()
        if not FeatureSpec.of(self.flags).is_pretrained:
            self._fill(
                image_size=backbone.sizes[0], warmup_epochs=1.0, epochs=self._epochs(30, 100)
            )
            self._choose_loss_and_optimizer(learning_rate=1e-3)
            return

        self._fill(epochs=0)
        solver = self._solver()
        if solver and self.flags["recipe"] != "quick":
            self._choose_start_of_race(backbone)
        else:
            self._choose_largest_input(backbone)
        if solver:
            self._choose_probe(solver, backbone)
        self._fill(head_epochs=self._epochs(5, 50))

        recipe = self.recipe()
        has_frozen_stage = any(isinstance(stage, FrozenStage) for stage in recipe.stages)
        asked = AugmentationSpec.of({"augmentation": "none"} | self._given)
        wants_augmentation = asked != AugmentationSpec(augmentation="none")
        # Cached features are those of the plain pictures.
        self._fill(cache_features=not (has_frozen_stage and wants_augmentation))
        if not recipe.probe:
            self._fill(head="token" if "token" in backbone.outputs else "average")
        if not recipe.ends_with_probe:
            rate = 1e-3 if recipe.adapters else backbone.learning_rate
            self._choose_loss_and_optimizer(learning_rate=rate, head_learning_rate=3e-3)

    def _choose_batch_size(self) -> None:
        """Lets the batch grow with the replicas, for as long as an epoch keeps some steps."""
        replicas = self._request.replicas
        affordable = self._request.num_pictures // (BATCH_PER_REPLICA * MIN_STEPS_PER_EPOCH)
        wanted = BATCH_PER_REPLICA * np.clip(affordable, 1, replicas)
        passes = replicas * self.flags["accumulation_steps"]
        self._fill(batch_size=math.ceil(wanted / passes) * passes)

    def _solver(self) -> str | None:
        """Returns the probe's solver, or `None` if the user's flags need gradient steps.

        It is ridge regression, unless the user names a loss, which that would ignore.
        """
        given = self._given
        if "start" in given:
            return None if given["start"] == "data" else given["start"]
        is_balancing = self.flags["sampler"] != "instance" or self.flags["rebalance"] != "none"
        if given.get("head_epochs") or given.get("bcn_learnable") or is_balancing:
            return None
        objective = Objective.of(self.flags)
        names_a_loss = objective.regularizer or objective.reweights or "loss" in given
        solver = "lbfgs" if names_a_loss else "ridge"
        recipe = self.recipe({"start": solver})
        can_solve = recipe.probe and not recipe.probe.obstacle(recipe, self._request.counts)
        return solver if can_solve else None

    def _choose_start_of_race(self, backbone: BackboneSpec) -> None:
        """Chooses the cheapest input, from which the race goes up, and what `thorough` adds."""
        self._fill(image_size=backbone.sizes[0], mirror=False)
        # A run's own `run.flags` sets these three, and must not gain adapters that it did not have.
        may_add_stage = {"epochs", "head_epochs", "start"} <= self.unset
        if self.flags["recipe"] == "thorough" and may_add_stage and backbone.blocks:
            self._fill(adapter_rank=ADAPTER_RANK)
        if "start" in self.unset and self._request.num_pictures >= MIN_PICTURES_FOR_BFLOAT16:
            self._fill(feature_precision="bfloat16")

    def _choose_largest_input(self, backbone: BackboneSpec) -> None:
        """Chooses an input as large as the photos allow, where no race will compare sizes."""
        is_thorough = self.flags["recipe"] == "thorough"
        sizes = list(backbone.sizes)
        if is_thorough:
            sizes += [size for size in LARGER_SIZES if size % backbone.patch_size == 0]
        limit = max(self._request.typical_side, backbone.sizes[0])
        self._fill(image_size=max(size for size in sizes if size <= limit), mirror=is_thorough)

    def _choose_probe(self, solver: str, backbone: BackboneSpec) -> None:
        # Past `MAX_ROWS` the fit is streamed, and its cost grows as the fourth power of this.
        reduced_dim = 192 if self._request.num_pictures <= MAX_ROWS else 112
        largest_even_rank = MAX_FACTORS // (len(self._request.counts) * reduced_dim) // 2 * 2
        self._fill(
            start=solver,
            head_epochs=0,
            fit_mirrored=backbone.gains_from_mirroring and not self.flags["mirror"],
            unit_features=True,
            reduced_dim=reduced_dim,
            rank=int(np.clip(largest_even_rank, 8, 64)),
        )

    def _choose_loss_and_optimizer(self, **rates: float) -> None:
        """Chooses logit adjustment and AdamW at the given `rates`, for gradient steps."""
        flags = self.flags
        objective = Objective.of(flags)
        corrects_for_tail = (
            objective.bcn
            or objective.reweights
            or flags["sampler"] in ("class_balanced", "sqrt")
            or flags["rebalance"] != "none"
            or flags["prior_correction"]
        )
        if flags["goal"] == "balanced" and not corrects_for_tail:  # Twice is far too much.
            self._fill(loss="logit_adjusted")
        # A rate and its optimiser go together, so a user who sets one gets neither filled in.
        if {"optimizer", "learning_rate", "momentum"} <= self.unset:
            self._fill(optimizer="adamw", **rates)

    def _choose_head_rate(self) -> None:
        """Gives a head its own rate under any recipe, since some learn nothing at a backbone's."""
        rates = self.recipe().head.rates()
        if "learning_rate" not in self._given and self.flags["optimizer"] in rates:
            self._chosen.pop("head_learning_rate", None)
            self._fill(head_learning_rate=rates[self.flags["optimizer"]])
            if rates == UNIT_LENGTH_RATES:
                self._fill(head_epochs=HEAD_EPOCHS)

    def _choose_batch_norm_of_rebalancing(self) -> None:
        """Lets BatchNorm follow the balanced batches if it has learnt the long tail's averages."""
        stage = self.recipe().full_stage
        trains_all = stage is not None and not (stage.frozen_fraction or stage.freeze_batch_norm)
        self._fill(rebalance_batch_norm=trains_all and not self.backbones[0].blocks)

    def _choose_hold_out(self, is_automatic: bool) -> None:
        """Holds out pictures to calibrate or report on, where no val split or probe's folds can."""
        splits = self._request.splits
        is_wanted = "val" not in splits and (is_automatic or "test" not in splits)
        is_needed = is_wanted and not self.recipe().ends_with_probe
        self._fill(val_fraction=VAL_FRACTION if is_needed else 0.0)

    def _epochs(self, fewest: int, most: int) -> int:
        """Returns the epochs that give about `STEPS_PER_STAGE` steps, within the limits."""
        steps_per_epoch = max(self._request.num_pictures, 1) / self.flags["batch_size"]
        return int(np.clip(math.ceil(STEPS_PER_STAGE / steps_per_epoch), fewest, most))
