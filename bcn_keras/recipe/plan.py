"""What a job will do. The steps read this, and never the flags."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Self

from bcn_keras.backbones import RANDOM_WEIGHTS, describe, require_size
from bcn_keras.backbones.presets import PRESETS
from bcn_keras.backbones.spec import BackboneSpec
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.sources.corrections import files_in
from bcn_keras.errors import UserError
from bcn_keras.finetune.settings import ObjectiveSettings, StageSpec
from bcn_keras.models.heads import require_features
from bcn_keras.models.settings import ModelSettings
from bcn_keras.probe.search import SearchSpec
from bcn_keras.recipe import (
    automatic,
    compatibility,
    grid,
    idle,
    inheritance,
    race,
    rates,
    schedule,
)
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
        backbones: Where the features come from: one, or two that are joined.
        pictures: Their size and framing.
        model: The head. While a search is to come, one that pools all that its candidates read.
        search: The probe's candidates, or `None` where the head starts from the data.
        stages: The gradient stages, in order.
        objective: That of the head and full stages.
        correction: What follows training.
        feature_precision: What a frozen transformer computes in.
        val_fraction: The share of the training pictures to hold out.
        is_balanced: Whether to calibrate for all classes alike.
        raced: The flags that the race has chosen so far.
        idle: The flags that no step reads, and what each would need.
    """

    backbones: tuple[BackboneSpec, ...]
    pictures: PictureSettings
    model: ModelSettings
    search: SearchSpec | None
    stages: tuple[StageSpec, ...]
    objective: ObjectiveSettings
    correction: CorrectionSettings
    cache_features: bool
    feature_precision: str
    val_fraction: float
    is_balanced: bool
    seed: int
    raced: Flags
    idle: dict[str, str]
    choices: Choices
    situation: Situation

    @classmethod
    def make(cls, given: Flags, situation: Situation, raced: Flags | None = None) -> Self:
        """Completes the flags, and refuses those that cannot work. It loads no weights."""
        origin, old, raced = situation.origin, situation.format_1, raced or {}
        choices = Choices(inheritance.with_inherited_flags(given, origin) if origin else given)
        if choices.is_automatic:
            choices = automatic.with_backbone(choices.trying(raced), situation)
        specs = tuple(inheritance.stored_specs(origin) if origin else _described(choices.settings))
        if choices.is_automatic:
            choices = automatic.completed(choices, specs[0], situation)
            choices = choices.trying({name: old[name] for name in FORMAT_1_CHOICES} if old else {})
        if not old:
            choices = rates.with_head_rate(choices)

        settings, splits = choices.settings, situation.splits
        for spec in specs:
            require_size(spec, settings.pictures.image_size)
        require_features(specs[0].outputs, settings.model)
        compatibility.check(settings, specs[0], situation.counts, situation.replicas)
        # A probe has its folds. Gradient steps need other pictures to calibrate or report on.
        wanted = choices.is_automatic or "test" not in splits
        needed = wanted and settings.takes_gradient_steps and "val" not in splits
        choices = choices.fill(val_fraction=VAL_FRACTION if needed else 0.0)
        variants = grid.variants(choices, situation, specs[0].outputs)
        return cls._of(choices, specs, situation, raced, variants)

    @classmethod
    def _of(
        cls,
        choices: Choices,
        specs: tuple[BackboneSpec, ...],
        situation: Situation,
        raced: Flags,
        variants: list[TrainSettings],
    ) -> Self:
        settings, search = choices.settings, None
        unused = idle.idle_flags(variants)
        if "val" in situation.splits:
            unused["val_fraction"] = "data with no val split"
        if need := _unmet_need_of_precision(settings, specs, situation):
            unused["feature_precision"] = need
        reads_names = [_reads_names(variant.model, specs) for variant in variants]
        if not any(reads_names):
            unused["names_weight"] = "the unit token of a backbone that reads text"
        if settings.probe.start != "data":
            pairs = zip(variants, reads_names, strict=True)
            search = SearchSpec(
                candidates=tuple(grid.as_candidate(*pair, choices) for pair in pairs),
                corrections=grid.corrections(choices),
                is_balanced=settings.goal == "balanced",
                prefers_simple=not situation.format_1,
                fit_mirrored=settings.probe.fit_mirrored,
                rank=settings.model.rank,
                seed=settings.seed,
            )
        return cls(
            backbones=specs,
            pictures=settings.pictures,
            model=_widest([variant.model for variant in variants]),
            search=search,
            stages=schedule.stages(settings, situation),
            objective=settings.objective,
            correction=settings.correction,
            cache_features=settings.schedule.cache_features,
            feature_precision="float32"
            if "feature_precision" in unused
            else settings.hardware.feature_precision,
            val_fraction=0.0 if "val_fraction" in unused else settings.val_fraction or 0.0,
            is_balanced=settings.goal == "balanced",
            seed=settings.seed,
            raced=raced,
            idle=unused,
            choices=choices,
            situation=situation,
        )

    def reading(self, features: Collection[str]) -> Self:
        """With only the candidates that need no other features than these."""
        variants = grid.variants(self.choices, self.situation, features)
        return self._of(self.choices, self.backbones, self.situation, self.raced, variants)

    def settled(self, winner: Flags) -> Self:
        """With the flags that the search chose."""
        choices = self.choices.trying(winner)
        return self._of(choices, self.backbones, self.situation, self.raced, [choices.settings])

    def having(self, flags: Flags) -> Self:
        """Planned afresh, with `flags` chosen wherever the user did not set them."""
        return self.make(self.choices.given, self.situation, self.raced | flags)

    def insisting(self, **flags: object) -> Self:
        """Planned afresh, as if the user had given `flags`."""
        return self.make(self.choices.given | flags, self.situation, self.raced)

    def entrants(self, contest: str) -> list[tuple[race.Entrant, Self]]:
        """Those of a round of the race that go with the user's flags, if there is a choice."""
        if not automatic.races(self.choices, self.situation):
            return []
        plans = []
        for entrant in race.ROUNDS[contest](self.choices, self.situation, self.backbone.sizes):
            with contextlib.suppress(UserError):
                plans.append((entrant, self.having(entrant.flags)))
        return plans if len(plans) > 1 else []

    @property
    def backbone(self) -> BackboneSpec:
        return self.backbones[0]

    @property
    def has_adapters(self) -> bool:
        return any(stage.trains == "adapters" for stage in self.stages)

    @property
    def picks_augmentation(self) -> bool:
        """Whether the data is to show which views keep a label."""
        return self.choices.is_automatic and "augmentation" not in self.choices.given

    @property
    def is_pretrained(self) -> bool:
        return automatic.is_pretrained(self.choices)

    @functools.cached_property
    def flags(self) -> Flags:
        """Those that repeat the job from any working directory."""
        flags = self.choices.settings.values()
        del flags["workdir"], flags["dry_run"]
        for name in PATH_FLAGS:
            is_name = flags[name] in (RANDOM_WEIGHTS, *PRESETS) and name.endswith(
                ("backbone", "weights")
            )
            if flags[name] and not is_name and (path := Path(flags[name]).expanduser()).exists():
                flags[name] = str(path.absolute())
        if flags["corrections"]:
            flags["corrections"] = ",".join(map(str, files_in(flags["corrections"])))
        return flags


def _described(settings: TrainSettings) -> list[BackboneSpec]:
    model = settings.model
    if settings.dry_run and model.backbone in PRESETS and "://" in (model.weights or ""):
        model = model.updated(weights=RANDOM_WEIGHTS)  # So that it needs no network.
    second = [describe(model.second_backbone)] if model.second_backbone else []
    if second and "token" not in second[0].outputs:
        raise UserError(f"--second_backbone={model.second_backbone} must be a transformer.")
    return [describe(model.backbone, model.weights), *second]


def _reads_names(model: ModelSettings, specs: tuple[BackboneSpec, ...]) -> bool:
    """The last backbone is the one to read them, and its token must reach the scorer as it is."""
    has_token = len(specs) > 1 or (model.head in ("token", "fused") and model.unit_features)
    return bool(specs[-1].embed_texts and not specs[-1].weights.is_random and has_token)


def _widest(models: list[ModelSettings]) -> ModelSettings:
    widest = models[0]
    if len({model.head for model in models}) > 1:
        widest = widest.updated(head="fused")
    if len({model.map_stage for model in models}) > 1:
        widest = widest.updated(map_stage="both")
    return widest


def _unmet_need_of_precision(
    settings: TrainSettings, specs: tuple[BackboneSpec, ...], situation: Situation
) -> str | None:
    has_blocks = any(spec.blocks for spec in specs)
    if settings.hardware.feature_precision == "int8":
        is_on_onnx = settings.schedule.cache_features and situation.replicas == 1
        is_met = has_blocks and is_on_onnx and not situation.on_gpu
        return None if is_met else "a transformer on one CPU, and cached features"
    is_met = has_blocks and situation.has_bfloat16
    return None if is_met else "a transformer on one machine whose CPU has bfloat16"
