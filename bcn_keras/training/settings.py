"""How to train. The defaults are those of `--recipe=none`."""

from dataclasses import dataclass, field
from typing import Literal

from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.settings import DataSettings
from bcn_keras.errors import UserError
from bcn_keras.models.settings import ModelSettings
from bcn_keras.options import Options, option, whole_numbers

LossName = Literal["cross_entropy", "logit_adjusted", "cb_focal", "ldam", "hinge"]


@dataclass(frozen=True)
class ObjectiveSettings(Options):
    """Loss and regulariser"""

    loss: LossName = option("cross_entropy", "The loss.")
    regularizer: Literal["none", "bcn", "pc"] = option(
        "none", "Batch Confusion Norm or Pairwise Confusion, added to the loss."
    )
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


@dataclass(frozen=True)
class StartSettings(Options):
    """The head's start"""

    start: Literal["data", "ridge", "lbfgs"] = option(
        "data",
        "data fits only projections and mixtures. On frozen features, ridge solves class-balanced "
        "least squares and lbfgs minimises the loss and regulariser.",
    )
    l2: float = option(0.1, "The L2 penalty of ridge and lbfgs.", 1e-4)
    fit_mirrored: bool = option(False, "Let their final fit see each picture's mirror image too.")
    token_share: float = option(
        0.5, "The weight of the token or mean in a fused head, against second-order pooling.", 0, 1
    )


@dataclass(frozen=True)
class ScheduleSettings(Options):
    """Gradient stages"""

    head_epochs: int = option(0, "Epochs with a frozen backbone.", 0)
    epochs: int = option(30, "Epochs that train everything.", 0)
    batch_size: int = option(32, "Pictures per step, over all replicas.", 1)
    sampler: Literal["instance", "class_balanced", "sqrt", "distinct"] = option(
        "instance",
        "Every picture alike, every class alike, classes by the root of their size, or no label "
        "twice in a batch.",
    )
    optimizer: Literal["sgd", "adamw"] = option("sgd", "Each makes the same update as PyTorch's.")
    learning_rate: float = option(0.01, "The peak rate, from which a cosine falls to zero.", 0)
    head_learning_rate: float | None = option(
        None, "The peak rate while the backbone is frozen. Default: --learning_rate.", 0
    )
    reference_batch_size: int | None = option(
        None, "If set, the rates scale by --batch_size over this.", 1
    )
    warmup_epochs: float = option(0.0, "A linear rise to the peak rate, in each stage.", 0)
    momentum: float = option(0.9, "SGD's momentum.", 0, 0.9999)
    weight_decay: float = option(1e-4, "Added to the gradient by sgd, decoupled in adamw.", 0)
    frozen_fraction: float = option(
        0.0, "The share of the backbone's layers, from the input on, that never trains.", 0, 1
    )
    freeze_batch_norm: bool = option(False, "Keep the backbone's BatchNorm layers as they are.")
    cache_features: bool = option(
        False, "While the backbone is frozen, train on its cached features, with no augmentation."
    )


@dataclass(frozen=True)
class CorrectionSettings(Options):
    """After training"""

    rebalance: Literal["none", "crt", "lws", "tau_norm"] = option(
        "none",
        "Retrain the classifier, or a scale per class, on class-balanced batches; or divide each "
        "class's weights by their norm^τ.",
    )
    rebalance_epochs: int = option(10, "The epochs of crt and lws.", 1)
    norm_tau: float = option(1.0, "τ of tau_norm.", 0)
    prior_correction: float = option(
        0.0, "Subtracts this multiple of the log prior from the logits.", -10, 10
    )
    target_precision: float = option(
        0.95, "The precision wanted of answers that are not marked unsure.", 0, 1
    )


@dataclass(frozen=True)
class HardwareSettings(Options):
    """Hardware"""

    strategy: Literal["auto", "single", "mirrored", "multi_worker"] = option(
        "auto",
        "auto is mirrored where there are several GPUs or CPU replicas. multi_worker spans the "
        "machines that TF_CONFIG names.",
    )
    cpu_replicas: int = option(1, "Splits the CPU into this many logical devices.", 1, 64)
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] = option(
        "float32", "The arithmetic of the backbone and the gate in the full stage."
    )
    xla: bool | None = option(
        None, "Compile the full stage's step with XLA. Default: on one GPU alone, as Keras does."
    )
    accumulation_steps: int = option(
        1, "Takes each batch in this many passes, to fit a small memory.", 1
    )
    checkpoint_minutes: float = option(10.0, "The time between two checkpoints.", 0)


@dataclass(frozen=True)
class TrainSettings(Options):
    """Job"""

    workdir: str = option("", "The run folder to write.")
    init_from: str | None = option(
        None, "A finished run whose weights to start from. Classes are matched by name."
    )
    recipe: Literal["auto", "thorough", "none"] = option(
        "auto",
        "auto chooses what you do not set, by cross-validation. thorough spends more time on "
        "more accuracy. none takes the defaults.",
    )
    goal: Literal["balanced", "plain"] = option(
        "balanced",
        "What to choose and calibrate for: accuracy with all classes alike, or under the training "
        "frequencies.",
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
    dry_run: bool = option(False, "Check the flags, build the model, print the plan, and stop.")

    source: DataSettings = field(default_factory=DataSettings)
    pictures: PictureSettings = field(default_factory=PictureSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    direct: StartSettings = field(default_factory=StartSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    correction: CorrectionSettings = field(default_factory=CorrectionSettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.thresholds) != 2:
            raise UserError(f"--group_thresholds={self.group_thresholds} must be two counts.")

    @property
    def thresholds(self) -> list[int]:
        return sorted(whole_numbers("group_thresholds", self.group_thresholds))

    @property
    def takes_gradient_steps(self) -> bool:
        schedule = self.schedule
        return bool(schedule.head_epochs or schedule.epochs or self.correction.rebalance != "none")


@dataclass(frozen=True)
class CompressSettings(Options):
    """Compression"""

    workdir: str = option("", "A run trained with --head=bilinear --bilinear_root=before.")
    output: str = option("", "The new run folder.")
    data: str | None = option(None, "The pictures to score before and after. Default: the run's.")
    rank: str = option("8", "r, an even number. A list draws the plots, and its first is stored.")
    reduced_dim: str = option("100", "m. A list draws the plots, and its first is stored.")

    def __post_init__(self) -> None:
        if not (self.workdir and self.output):
            raise UserError("Give --workdir, a full bilinear run, and --output, a new folder.")
        if min(*self.ranks, *self.reduced_dims) < 1 or any(rank % 2 for rank in self.ranks):
            raise UserError("--rank must be even and positive, and --reduced_dim positive.")

    @property
    def ranks(self) -> list[int]:
        return whole_numbers("rank", self.rank)

    @property
    def reduced_dims(self) -> list[int]:
        return whole_numbers("reduced_dim", self.reduced_dim)
