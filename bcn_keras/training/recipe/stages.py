"""The options of each kind of gradient stage. `tuning/fine_tuning.py` runs the stages."""

import contextlib
import dataclasses
from typing import ClassVar, Literal, Self

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, choice, option, part
from bcn_keras.images.augmentation import Augmentation, AugmentationSpec
from bcn_keras.training.recipe.objective import Objective, PairConfusion


class StepSchedule(Options):
    """The options of a learning rate that stays at its peak, and then falls in steps."""

    decay_at: str = option(
        "0.8,0.9", "The shares of a stage after which the rate falls, with commas between."
    )
    decay_factor: float = option(0.1, "The rate is multiplied by this at each fall.", 0, 1)

    def __post_init__(self) -> None:
        with contextlib.suppress(ValueError):
            if all(0 < share < 1 for share in self.shares):
                return
        raise UserError(f"--decay_at={self.decay_at} must be shares between 0 and 1: 0.8,0.9.")

    @property
    def shares(self) -> list[float]:
        """The numbers in `decay_at`."""
        return list(map(float, self.decay_at.split(",")))


class StageSpec(Options):
    """The options that all gradient stages share.

    Attributes:
        NAME: The stage's name in messages and in the history.
        NUMBER: Its place among the stages, by which its checkpoints are named.
        WORDS: A phrase that says what it does, for a message.
        EPOCHS: The name of the flag that gives its number of epochs.
    """

    TITLE = "Gradient stages"
    NAME: ClassVar[str]
    NUMBER: ClassVar[int]
    WORDS: ClassVar[str]
    EPOCHS: ClassVar[str]

    # These are constants, except in the stages that declare them again as options. An annotation
    # here would make a field of each.
    sampler = "class_balanced"
    objective = Objective()
    mixup = 0.0
    cutmix = 0.0
    precision = "float32"
    layer_decay = 1.0
    average_decay = 0.0

    batch_size: int = option(32, "Pictures per step, over all replicas.", 1)
    optimizer: Literal["sgd", "adamw"] = option("sgd", "Each makes the same update as PyTorch's.")
    learning_rate: float = option(0.01, "The peak rate.", 0)
    schedule: StepSchedule | None = choice(
        {"cosine": None, "step": StepSchedule},
        "cosine",
        "How the rate falls from its peak: along half a cosine to zero, or in steps.",
    )
    reference_batch_size: int | None = option(
        None, "If set, the rates scale by --batch_size over this.", 1
    )
    warmup_epochs: float = option(0.0, "A linear rise to the peak rate, in each stage.", 0)
    momentum: float = option(0.9, "SGD's momentum.", 0, 0.9999)
    weight_decay: float = option(1e-4, "Added to the gradient by sgd, decoupled in adamw.", 0)
    augmenting: AugmentationSpec = part(AugmentationSpec)
    accumulation_steps: int = option(
        1, "Takes each batch in this many passes, to fit a small memory.", 1
    )
    checkpoint_minutes: float = option(10.0, "The time between two checkpoints.", 0)
    score_every: int = option(
        1, "Print the accuracy after this many epochs each time, and after the last.", 1
    )

    @property
    def num_epochs(self) -> int:
        """The length of the stage, in epochs."""
        return getattr(self, self.EPOCHS)

    @property
    def changes_backbone(self) -> bool:
        """Whether the backbone gives other features after the stage."""
        return False

    @property
    def peak_rate(self) -> float:
        """The highest learning rate, scaled by the batch size over any reference batch size."""
        reference = self.reference_batch_size or self.batch_size
        return self._unscaled_rate() * self.batch_size / reference

    def with_augmentation(self, augmentation: Augmentation) -> Self:
        """Returns the stage with another value of `--augmentation`."""
        augmenting = dataclasses.replace(self.augmenting, augmentation=augmentation)
        return dataclasses.replace(self, augmenting=augmenting)

    def check(self, counts: np.ndarray, replicas: int) -> None:
        """Checks that the stage's batches can be drawn, and divided among replicas and passes.

        Args:
            counts: The training pictures of each class.
            replicas: The number of replicas on all the workers together.

        Raises:
            UserError: If the batch size does not allow that.
        """
        size = self.batch_size
        parts = replicas * self.accumulation_steps
        classes = np.count_nonzero(counts)
        if size % parts:
            raise UserError(
                f"--batch_size={size} must be a multiple of {parts}: the {replicas} replica(s) "
                "times --accumulation_steps."
            )
        if isinstance(self.objective.regularizer, PairConfusion) and size < 2 * parts:
            raise UserError(
                "--regularizer=pc needs two pictures in each pass of a replica. Raise --batch_size."
            )
        if self.sampler == "distinct" and size > classes:
            raise UserError(
                f"--sampler=distinct cannot fill a batch of {size} from {classes} classes. Lower "
                "--batch_size."
            )

    def unread(self) -> dict[str, str]:
        """Returns `momentum`, with what it needs, unless the optimiser is SGD."""
        return {} if self.optimizer == "sgd" else {"momentum": "--optimizer=sgd"}

    def _unscaled_rate(self) -> float:
        return self.learning_rate


class MainStage(StageSpec):
    """A stage that minimises the user's objective, as all do but those that rebalance."""

    sampler: Literal["instance", "class_balanced", "sqrt", "distinct"] = option(
        "instance",
        "Every picture alike, every class alike, classes by the root of their size, or no label "
        "twice in a batch.",
    )
    objective: Objective = part(Objective)


class FrozenStage(StageSpec):
    """A stage that trains on a frozen backbone's features."""

    head_learning_rate: float | None = option(
        None,
        "The peak rate while the backbone is frozen. Default: --learning_rate, or without that "
        "one that suits the head.",
        0,
    )

    def unread(self) -> dict[str, str]:
        """Returns the idle flags, which include `learning_rate` if the head has its own rate."""
        unread = super().unread()
        if self.head_learning_rate is not None:
            unread["learning_rate"] = "--epochs"
        return unread

    def _unscaled_rate(self) -> float:
        return self.learning_rate if self.head_learning_rate is None else self.head_learning_rate


class HeadStage(FrozenStage, MainStage):
    """The stage that trains the head alone."""

    NAME = "head"
    NUMBER = 0
    WORDS = "train the head"
    SWITCH = "head_epochs"
    EPOCHS = "head_epochs"

    head_epochs: int = option(0, "Epochs with a frozen backbone.", 0)


class BackboneStage(MainStage):
    """A stage that changes the backbone, on augmented pictures."""

    NUMBER = 1

    mixup: float = option(0.0, "α of mixup, which blends pairs of pictures and their labels.", 0)
    cutmix: float = option(
        0.0,
        "α of CutMix, which pastes a part of one picture into another. With --mixup, each step "
        "takes one of the two.",
        0,
    )
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] = option(
        "float32",
        "The arithmetic of the backbone and the gate while they are tuned. On a GPU the default is "
        "the mixed precision that it has.",
    )
    xla: bool | None = option(None, "Compile the backbone's steps with XLA. Default: on GPUs.")

    @property
    def changes_backbone(self) -> bool:
        """Always true."""
        return True


class AdapterStage(BackboneStage):
    """The stage that tunes a transformer through low-rank adapters."""

    NAME = "adapters"
    WORDS = "train small adapters inside the backbone"
    SWITCH = "adapter_rank"
    EPOCHS = "adapter_epochs"

    adapter_rank: int = option(
        0,
        "If set, adapters of this rank tune a transformer, and are merged into its weights.",
        0,
        256,
    )
    adapter_epochs: int = option(8, "The epochs of those adapters.", 1)


class FullStage(BackboneStage):
    """The stage that fine-tunes the backbone and the head together."""

    NAME = "full"
    WORDS = "train everything"
    SWITCH = "epochs"
    EPOCHS = "epochs"

    epochs: int = option(30, "Epochs that train everything.", 0)
    layer_decay: float = option(
        1.0, "Each of the backbone's blocks gets this share of the rate of the one above it.", 0, 1
    )
    stochastic_depth: float = option(
        0.0,
        "The chance of skipping a transformer's last block. It falls to 0 at the first.",
        0,
        0.9,
    )
    average_decay: float = option(
        0.0, "If set, a running average of the weights is kept, with this decay, and stored.", 0, 1
    )
    frozen_fraction: float = option(
        0.0, "The share of the backbone's layers, from the input on, that never trains.", 0, 1
    )
    freeze_batch_norm: bool = option(False, "Keep the backbone's BatchNorm layers as they are.")


class RetrainingStage(FrozenStage):
    """The stage that trains the classifier afresh on balanced batches (cRT, Kang et al. 2020)."""

    NAME = "rebalance"
    NUMBER = 2
    WORDS = "retrain the classifier on balanced batches"
    EPOCHS = "rebalance_epochs"

    rebalance_epochs: int = option(10, "The epochs of crt and lws.", 1)
    rebalance_batch_norm: bool | None = option(
        None,
        "Let the averages in the backbone's BatchNorm layers follow their balanced batches, as "
        "the authors' code does. Default: where --epochs trains all those layers.",
    )

    @property
    def changes_backbone(self) -> bool:
        """Whether the stage moves the averages in the backbone's BatchNorm layers."""
        return bool(self.rebalance_batch_norm)


class ScalingStage(RetrainingStage):
    """The stage that learns only a scale for each class's logit (LWS, Kang et al. 2020)."""

    WORDS = "train a scale per class on balanced batches"


class TauNorm(Options):
    """τ-normalisation of the class weights, which rebalances with no step (Kang et al. 2020)."""

    norm_tau: float = option(1.0, "τ of tau_norm.", 0)


REBALANCINGS = {"none": None, "crt": RetrainingStage, "lws": ScalingStage, "tau_norm": TauNorm}
