"""What a gradient stage is to do."""

from dataclasses import dataclass
from typing import Literal

from bcn_keras.options import Options, option

LossName = Literal["cross_entropy", "logit_adjusted", "cb_focal", "ldam", "hinge"]


@dataclass(frozen=True)
class ObjectiveSettings(Options):
    """Loss and regulariser"""

    loss: LossName = option("cross_entropy", "The loss.")
    regularizer: Literal["none", "bcn", "pc"] = option(
        "none", "Batch Confusion Norm or Pairwise Confusion, added to the loss."
    )
    label_smoothing: float = option(0.0, "The share of a label that all the classes get.", 0, 1)
    bcn_strength: float = option(1.0, "BCN's λ.", 0)
    bcn_tau: float = option(0.1, "BCN's τ: how steeply A grows with the class's size.", 0)
    bcn_eta: float = option(1.0, "BCN's η: how firmly the learned Â is tied to A.", 0)
    bcn_weighting: Literal["log", "power", "identity"] = option(
        "log", "A: the paper's eq. 5, the authors' later (N / mean N)^0.5, or ones."
    )
    bcn_learnable: bool = option(True, "Train Â.")
    bcn_squared_anchor: bool = option(False, "Square the η term, which lets Â move away from A.")
    bcn_norm: Literal["trace", "nuclear"] = option("trace", "The paper's eq. 6, or its eq. 3.")
    pc_strength: float = option(10.0, "Pairwise Confusion's λ.", 0)
    normalize_loss: bool = option(
        False, "Divide the loss and its regulariser by 1 + λ, so that one rate suits any λ."
    )
    hinge_penalty: float = option(1e-4, "γ of the penalty on lrbp's factors under the hinge.", 0)
    cb_beta: float = option(
        0.999, "β of cb_focal's and of the deferred class weights.", 0, 0.999999
    )
    focal_gamma: float = option(0.5, "γ of cb_focal.", 0)
    ldam_margin: float = option(0.5, "The margin of the smallest class under ldam.", 0)
    reweight_after: float = option(
        1.0,
        "Deferred re-weighting: the share of the last stage after which classes are weighted.",
        0,
        1,
    )

    @property
    def scale(self) -> float:
        """The factor on the whole loss."""
        strengths = {"none": 0.0, "bcn": self.bcn_strength, "pc": self.pc_strength}
        return 1 / (1 + strengths[self.regularizer]) if self.normalize_loss else 1.0


@dataclass(frozen=True)
class OptimizerSpec:
    """How a stage updates its weights.

    Attributes:
        rate: The peak: a linear rise over `warmup_epochs` leads to it, and a cosine to zero.
        layer_decay: Each block's share of the rate of the one above it.
        average_decay: That of a running average, which replaces the weights at the end.
    """

    kind: Literal["sgd", "adamw"]
    rate: float
    warmup_epochs: float = 0.0
    momentum: float = 0.9
    weight_decay: float = 1e-4
    layer_decay: float = 1.0
    average_decay: float = 0.0


@dataclass(frozen=True)
class StageSpec:
    """One run of gradient steps.

    Attributes:
        name: In messages and in the history.
        number: Its place among the stages, by which its checkpoints are named.
        trains: The `head`, or afresh its `classifiers`, or a class's `scales`, all on the frozen
            backbone's features; or `adapters` or `everything`, on augmented pictures.
        sampler: A kind of `data.sampling.Sampler`.
        seed: Of its batches and their augmentation.
        reweight_after: The share of its steps after which the classes are weighted.
        frozen_fraction: The share of the backbone's layers, from the input on, that stays.
        adapter_rank: That of the low-rank term beside each of a block's products.
        stochastic_depth: The chance of skipping the last block.
        mixup: α of the beta distribution that each step's blend is drawn from.
        precision: The dtype policy of the backbone and the gate.
        passes: Each replica takes its part of a batch in this many.
    """

    name: str
    number: int
    trains: Literal["head", "classifiers", "scales", "adapters", "everything"]
    epochs: int
    batch_size: int
    sampler: str
    seed: int
    objective: ObjectiveSettings
    optimizer: OptimizerSpec
    reweight_after: float = 1.0
    frozen_fraction: float = 0.0
    freeze_batch_norm: bool = False
    adapter_rank: int = 0
    stochastic_depth: float = 0.0
    mixup: float = 0.0
    precision: str = "float32"
    xla: bool = False
    passes: int = 1
    checkpoint_minutes: float = 10.0

    @property
    def trains_backbone(self) -> bool:
        return self.trains in ("adapters", "everything")
