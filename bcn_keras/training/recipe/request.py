"""The `Request`: a user's flags, with the facts of the data and the machine."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.dataset.pictures import sample_sizes
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.framing import PictureSpec
from bcn_keras.models.backbones import RANDOM_WEIGHTS, describe
from bcn_keras.models.backbones.presets import PRESETS
from bcn_keras.models.backbones.spec import BackboneSpec
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.inheritance import stored_backbones
from bcn_keras.training.recipe.objective import Objective
from bcn_keras.training.recipe.recipe import MAX_ROWS, FeatureSpec


@dataclasses.dataclass(frozen=True)
class Request:
    """Everything from which a job's recipe is worked out.

    Attributes:
        given: The user's flags, with any that are inherited from `origin`.
        counts: The number of training pictures in each class.
        named_share: The share of the classes that have a name from `--classes`, and no picture.
        splits: The splits that the data has.
        sizes: The (width, height) of a few training pictures.
        value_range: The range of the pictures with more than 8 bits, once they are checked.
        has_bfloat16: Whether a frozen transformer would be faster in bfloat16.
        fastest_policy: The `--precision` in which the devices train fastest.
        replicas: The number of devices that share each batch.
        origin: The run of `--init_from` or `--add_to`.
        chosen_before: The inherited flags that the old run's recipe chose, and no user.
        resumed_flags: What was chosen for the job that is already in the run folder. Those
            choices are not made again.
    """

    given: Flags
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    named_share: float = 0.0
    splits: frozenset[str] = frozenset({"train"})
    sizes: tuple[tuple[int, int], ...] = ()
    value_range: str | None = None
    on_gpu: bool = False
    has_bfloat16: bool = False
    fastest_policy: str = "float32"
    replicas: int = 1
    origin: StoredRun | None = None
    chosen_before: frozenset[str] = frozenset()
    resumed_flags: Flags = dataclasses.field(default_factory=dict)

    def with_data(self, dataset: Dataset) -> Self:
        """Returns the request with the facts of a dataset."""
        counts = dataset.counts()
        return dataclasses.replace(
            self,
            given=self._given_for(counts.sum()),
            counts=counts,
            splits=frozenset(np.unique(dataset.splits)),
            sizes=self.sizes or sample_sizes(dataset),
            value_range=dataset.value_range(),
        )

    def without_adapters(self) -> Self:
        """Returns the request for the model that adapters must beat. Its features are the same."""
        given = self.given | {"adapter_rank": 0}
        if given.get("start") == "ridge":  # It takes no loss, so that was the adapters' alone.
            given = {name: value for name, value in given.items() if name not in Objective.flags()}
        of_features = "recipe", *FeatureSpec.flags(), *PictureSpec.flags()
        resumed = {name: value for name, value in self.resumed_flags.items() if name in of_features}
        return dataclasses.replace(self, given=given, resumed_flags=resumed)

    @property
    def num_pictures(self) -> int:
        """The number of training pictures."""
        return int(self.counts.sum())

    @property
    def typical_side(self) -> float:
        """The median of the pictures' shorter sides, or zero if none could be read."""
        return float(np.median([min(size) for size in self.sizes] or [0]))

    def describe_backbones(self, features: FeatureSpec) -> tuple[BackboneSpec, ...]:
        """Returns the specs of a recipe's one or two backbones. It loads no weights."""
        if self.origin:
            return self._origins_backbones
        weights = features.weights
        is_remote = "://" in (weights or "")
        if is_remote and self.given.get("dry_run") and features.backbone in PRESETS:
            weights = RANDOM_WEIGHTS  # So that a dry run needs no network.
        if not features.second_backbone:
            return (self._describe(features.backbone, weights),)
        second = self._describe(features.second_backbone, None)
        if "token" not in second.outputs:
            raise UserError(f"--second_backbone={features.second_backbone} must be a transformer.")
        return self._describe(features.backbone, weights), second

    def _given_for(self, num_pictures: int) -> Flags:
        """Returns the flags without an old search's solver, if the data has outgrown that."""
        is_too_large = num_pictures > MAX_ROWS and self.given.get("block_share")
        if not (is_too_large and "start" in self.chosen_before and self.given["start"] != "ridge"):
            return self.given
        outgrown = self.chosen_before & {"start", "l2", *Objective.flags()}
        return {name: value for name, value in self.given.items() if name not in outgrown}

    @functools.cached_property
    def _describe(self) -> Callable[[str, str | None], BackboneSpec]:
        """A `describe` that remembers its results, since some backbones take seconds."""
        return functools.cache(describe)

    @functools.cached_property
    def _origins_backbones(self) -> tuple[BackboneSpec, ...]:
        assert self.origin
        return stored_backbones(self.origin)
