"""What a job will do. The steps read this, and never the flags."""

import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Self

from bcn_keras import backbones
from bcn_keras.backbones.presets import PRESETS
from bcn_keras.backbones.spec import BackboneSpec
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.finetune.settings import ObjectiveSettings, StageSpec
from bcn_keras.models.heads import require_features
from bcn_keras.models.settings import ModelSettings
from bcn_keras.probe.search import SearchSpec
from bcn_keras.recipe import automatic, compatibility, grid, idle, inheritance, schedule
from bcn_keras.recipe.choices import Choices, Flags, Situation
from bcn_keras.recipe.settings import CorrectionSettings, TrainSettings
from bcn_keras.runs.folder import PATH_FLAGS

VAL_FRACTION = 0.1
# The automatic recipe once went by a backbone's name for these. A job that began so goes on so.
FORMAT_1_CHOICES = ("fit_mirrored", "learning_rate", "head", "image_size", "cache_features")


@dataclasses.dataclass(frozen=True)
class Plan:
    """A job's flags, resolved.

    Attributes:
        backbone: Where the features come from.
        pictures: Their size and framing.
        model: The head. While a search is to come, one that pools all that its candidates read.
        search: The probe's candidates, or `None` where the head starts from the data.
        stages: The gradient stages, in order.
        objective: That of the head and full stages.
        correction: What follows training.
        val_fraction: The share of the training pictures to hold out.
        is_balanced: Whether to calibrate for all classes alike.
        idle: The flags that no step reads, and what each would need.
    """

    backbone: BackboneSpec
    pictures: PictureSettings
    model: ModelSettings
    search: SearchSpec | None
    stages: tuple[StageSpec, ...]
    objective: ObjectiveSettings
    correction: CorrectionSettings
    cache_features: bool
    val_fraction: float
    is_balanced: bool
    seed: int
    idle: dict[str, str]
    choices: Choices
    situation: Situation

    @classmethod
    def make(cls, given: Flags, situation: Situation) -> Self:
        """Completes the flags, and refuses those that cannot work. It loads no weights."""
        origin, old = situation.origin, situation.format_1
        choices = Choices(inheritance.with_inherited_flags(given, origin) if origin else given)
        if choices.is_automatic:
            choices = automatic.with_backbone(choices, situation)
        model = choices.settings.model
        spec = (
            inheritance.stored_spec(origin)
            if origin
            else backbones.describe(model.backbone, model.weights)
        )
        if choices.is_automatic:
            choices = automatic.completed(choices, spec, situation)
            choices = choices.trying({name: old[name] for name in FORMAT_1_CHOICES} if old else {})

        settings, splits = choices.settings, situation.splits
        backbones.require_size(spec, settings.pictures.image_size)
        require_features(spec.outputs, settings.model)
        compatibility.check(settings, situation.counts, situation.replicas)
        # A probe has its folds. Gradient steps need other pictures to calibrate or report on.
        wanted = choices.is_automatic or "test" not in splits
        needed = wanted and settings.takes_gradient_steps and "val" not in splits
        choices = choices.fill(val_fraction=VAL_FRACTION if needed else 0.0)
        return cls._of(choices, spec, situation, grid.variants(choices, situation, spec.outputs))

    @classmethod
    def _of(
        cls,
        choices: Choices,
        spec: BackboneSpec,
        situation: Situation,
        variants: list[TrainSettings],
    ) -> Self:
        settings, search = choices.settings, None
        unused = idle.idle_flags(variants)
        if "val" in situation.splits:
            unused["val_fraction"] = "data with no val split"
        if settings.probe.start != "data":
            search = SearchSpec(
                candidates=tuple(map(grid.as_candidate, variants)),
                corrections=grid.corrections(choices),
                is_balanced=settings.goal == "balanced",
                fit_mirrored=settings.probe.fit_mirrored,
                seed=settings.seed,
            )
        return cls(
            backbone=spec,
            pictures=settings.pictures,
            model=_widest([variant.model for variant in variants]),
            search=search,
            stages=schedule.stages(settings, situation),
            objective=settings.objective,
            correction=settings.correction,
            cache_features=settings.schedule.cache_features,
            val_fraction=0.0 if "val_fraction" in unused else settings.val_fraction or 0.0,
            is_balanced=settings.goal == "balanced",
            seed=settings.seed,
            idle=unused,
            choices=choices,
            situation=situation,
        )

    def reading(self, features: Collection[str]) -> Self:
        """With only the candidates that need no other features than these."""
        variants = grid.variants(self.choices, self.situation, features)
        return self._of(self.choices, self.backbone, self.situation, variants)

    def settled(self, winner: Flags) -> Self:
        """With the flags that the search chose."""
        choices = self.choices.trying(winner)
        return self._of(choices, self.backbone, self.situation, [choices.settings])

    @property
    def is_pretrained(self) -> bool:
        return automatic.is_pretrained(self.choices)

    @functools.cached_property
    def flags(self) -> Flags:
        """Those that repeat the job from any working directory."""
        flags = self.choices.settings.values()
        del flags["workdir"], flags["dry_run"]
        for name in PATH_FLAGS:
            is_name = flags[name] in (backbones.RANDOM_WEIGHTS, *PRESETS) and name in (
                "backbone",
                "weights",
            )
            if flags[name] and not is_name and (path := Path(flags[name]).expanduser()).exists():
                flags[name] = str(path.absolute())
        return flags


def _widest(models: list[ModelSettings]) -> ModelSettings:
    widest = models[0]
    if len({model.head for model in models}) > 1:
        widest = widest.updated(head="fused")
    if len({model.map_stage for model in models}) > 1:
        widest = widest.updated(map_stage="both")
    return widest
