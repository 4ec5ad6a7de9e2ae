"""The options of the objective that training minimises: a loss, and any regulariser.

A new loss is a class here, listed in `LOSSES`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, choice, option
from bcn_keras.common.runtime import Deferred
from bcn_keras.ops import Tensor

layers = Deferred("bcn_keras.layers")
losses = Deferred("bcn_keras.losses")
class_weights = Deferred("bcn_keras.ops.class_weights")
classification = Deferred("bcn_keras.ops.classification")

PerPicture = Callable[[Tensor, Tensor], Tensor]  # From targets and logits to each picture's loss.


class LossSpec(Options):
    """The options of one kind of loss, and what that loss asks of the head.

    Attributes:
        LOG_PRIOR: The multiple of the log prior that the loss adds to the logits before it takes
            their cross-entropy, or `None` if it has another form, which L-BFGS cannot minimise.
        ON_COSINES: Whether the classifier must be a cosine classifier.
        WHITENS: Whether a low-rank head's projection must start whitened.
    """

    LOG_PRIOR: ClassVar[float | None] = None
    ON_COSINES: ClassVar[bool] = False
    WHITENS: ClassVar[bool] = False

    def per_picture(self, counts: np.ndarray) -> PerPicture:
        """Returns the function for each picture's loss, given each class's training pictures."""
        raise NotImplementedError

    @property
    def penalty(self) -> float:
        """The strength of the penalty on a low-rank head's factors."""
        return 0.0


class ClassWeights(Options):
    """The option of class weights by the effective number of pictures (Cui et al. 2019)."""

    cb_beta: float = option(
        0.999, "β of cb_focal's and of the deferred class weights.", 0, 0.999999
    )


class CrossEntropy(LossSpec):
    """The plain softmax cross-entropy."""

    LOG_PRIOR = 0.0

    def per_picture(self, counts: np.ndarray) -> PerPicture:
        """Returns the cross-entropy, which ignores the counts."""
        return classification.cross_entropy


class Adjusted(LossSpec):
    """Logit adjustment: the cross-entropy of the logits plus the log prior."""

    LOG_PRIOR = 1.0

    def per_picture(self, counts: np.ndarray) -> PerPicture:
        """Returns the loss whose prior comes from these counts."""
        return losses.LogitAdjusted(counts).per_picture


class Focal(LossSpec, ClassWeights):
    """The class-balanced focal loss (Cui et al. 2019)."""

    focal_gamma: float = option(0.5, "γ of cb_focal.", 0)

    def per_picture(self, counts: np.ndarray) -> PerPicture:
        """Returns the loss whose class weights come from these counts."""
        return losses.ClassBalancedFocal(counts, self.cb_beta, self.focal_gamma).per_picture


class Margins(LossSpec):
    """LDAM: a loss on cosines, with wider margins for smaller classes (Cao et al. 2019)."""

    ON_COSINES = True

    ldam_margin: float = option(0.5, "The margin of the smallest class under ldam.", 0)

    def per_picture(self, counts: np.ndarray) -> PerPicture:
        """Returns the loss whose margins come from these counts."""
        return losses.LDAM(counts, self.ldam_margin).per_picture


class Hinge(LossSpec):
    """The one-versus-all hinge loss, with a penalty on a low-rank head's factors."""

    WHITENS = True

    hinge_penalty: float = option(1e-4, "γ of the penalty on lrbp's factors under the hinge.", 0)

    def per_picture(self, counts: np.ndarray) -> PerPicture:
        """Returns the hinge loss, which ignores the counts."""
        return losses.OneVsAllHinge().per_picture

    @property
    def penalty(self) -> float:
        """The strength of the penalty on a low-rank head's factors."""
        return self.hinge_penalty


LOSSES: dict[str, type[LossSpec]] = {
    "cross_entropy": CrossEntropy,
    "logit_adjusted": Adjusted,
    "cb_focal": Focal,
    "ldam": Margins,
    "hinge": Hinge,
}


class BatchConfusion(Options):
    """The options of the Batch Confusion Norm (BCN), a regulariser."""

    bcn_strength: float = option(1.0, "BCN's λ.", 0)
    bcn_tau: float = option(0.1, "BCN's τ: how steeply A grows with the class's size.", 0)
    bcn_eta: float = option(1.0, "BCN's η: how firmly the learned Â is tied to A.", 0)
    bcn_weighting: Literal["log", "power", "identity"] = option(
        "log", "A: the paper's eq. 5, the authors' later (N / mean N)^0.5, or ones."
    )
    bcn_learnable: bool = option(True, "Train Â.")
    bcn_squared_anchor: bool = option(False, "Square the η term, which lets Â move away from A.")
    bcn_norm: Literal["trace", "nuclear"] = option("trace", "The paper's eq. 6, or its eq. 3.")

    def layer(self, counts: np.ndarray, scale: float) -> Any:
        """Returns the `BCNRegularizer` for these class counts, with its λ times `scale`."""
        is_identity = self.bcn_weighting == "identity"
        return layers.BCNRegularizer(
            None if is_identity else counts,
            strength=scale * self.bcn_strength,
            tau=self.bcn_tau,
            eta=self.bcn_eta,
            learnable=self.bcn_learnable,
            weighting="log" if is_identity else self.bcn_weighting,
            norm=self.bcn_norm,
            squared_anchor=self.bcn_squared_anchor,
        )

    def weights(self, counts: np.ndarray) -> np.ndarray:
        """Returns the diagonal of BCN's A: a weight for each class."""
        if self.bcn_weighting == "identity":
            return np.ones(len(counts))
        try:
            return class_weights.adaptive_weights(counts, self.bcn_tau, self.bcn_weighting)
        except UserError as error:
            raise UserError(f"--bcn_tau is too large: {error}") from None

    @property
    def strength(self) -> float:
        """The regulariser's λ."""
        return self.bcn_strength

    def unread(self) -> dict[str, str]:
        """Returns the flags that a fixed Â or the weighting leaves idle, with what each needs."""
        unread = {}
        if not self.bcn_learnable:
            unread["bcn_eta"] = "--bcn_learnable"
            unread["bcn_squared_anchor"] = "--bcn_learnable"
        if self.bcn_weighting != "log":
            unread["bcn_tau"] = "--bcn_weighting=log"
        return unread


class PairConfusion(Options):
    """The option of Pairwise Confusion, a regulariser (Dubey et al. 2018)."""

    pc_strength: float = option(10.0, "Pairwise Confusion's λ.", 0)

    @property
    def strength(self) -> float:
        """The regulariser's λ."""
        return self.pc_strength


class Objective(ClassWeights):
    """The loss of a batch: that of each picture, any class weights, and any regulariser."""

    TITLE = "Loss and regulariser"

    loss: LossSpec = choice(LOSSES, "cross_entropy", "The loss.")
    regularizer: BatchConfusion | PairConfusion | None = choice(
        {"none": None, "bcn": BatchConfusion, "pc": PairConfusion},
        "none",
        "Batch Confusion Norm or Pairwise Confusion, added to the loss.",
    )
    label_smoothing: float = option(0.0, "The share of a label that all the classes get.", 0, 1)
    normalize_loss: bool = option(
        False, "Divide the loss and its regulariser by 1 + λ, so that one rate suits any λ."
    )
    reweight_after: float = option(
        1.0,
        "Deferred re-weighting: the share of the last stage after which classes are weighted.",
        0,
        1,
    )

    def __post_init__(self) -> None:
        if isinstance(self.loss, ClassWeights) and self.reweights:
            raise UserError(
                "--reweight_after would weight the classes twice: the --loss already does."
            )

    @property
    def reweights(self) -> bool:
        """True if deferred re-weighting begins before the stage ends."""
        return self.reweight_after < 1

    @property
    def bcn(self) -> BatchConfusion | None:
        """The regulariser if it is BCN, and otherwise `None`."""
        return self.regularizer if isinstance(self.regularizer, BatchConfusion) else None

    @property
    def scale(self) -> float:
        """The factor on the whole loss: 1 / (1 + λ) under `normalize_loss`, and otherwise 1."""
        strength = self.regularizer.strength if self.regularizer else 0.0
        return 1 / (1 + strength) if self.normalize_loss else 1.0

    def unread(self) -> dict[str, str]:
        """Returns `cb_beta`, with what it needs, if nothing weights the classes."""
        is_weighted = self.reweights or isinstance(self.loss, ClassWeights)
        return {} if is_weighted else {"cb_beta": "--reweight_after"}
