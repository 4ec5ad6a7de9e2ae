"""How to train. The defaults are those of `--recipe=none`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.settings import DataSettings
from bcn_keras.distribute.settings import HardwareSettings
from bcn_keras.errors import UserError
from bcn_keras.finetune.settings import ObjectiveSettings
from bcn_keras.models.settings import ModelSettings
from bcn_keras.options import Options, option, whole_numbers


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
    second_share: float = option(0.5, "The weight of --second_backbone, against the rest.", 0, 1)
    names_weight: float = option(
        0.0,
        "Adds to each logit this multiple of the cosine between the picture and the class's name. "
        "It needs a backbone that reads text, such as siglip2_base.",
        0,
    )


@dataclass(frozen=True)
class ScheduleSettings(Options):
    """Gradient stages"""

    head_epochs: int = option(0, "Epochs with a frozen backbone.", 0)
    epochs: int = option(30, "Epochs that train everything.", 0)
    adapter_rank: int = option(
        0,
        "If set, adapters of this rank tune a transformer, and are merged into its weights.",
        0,
        256,
    )
    adapter_epochs: int = option(8, "The epochs of those adapters.", 1)
    batch_size: int = option(32, "Pictures per step, over all replicas.", 1)
    sampler: Literal["instance", "class_balanced", "sqrt", "distinct"] = option(
        "instance",
        "Every picture alike, every class alike, classes by the root of their size, or no label "
        "twice in a batch.",
    )
    optimizer: Literal["sgd", "adamw"] = option("sgd", "Each makes the same update as PyTorch's.")
    learning_rate: float = option(0.01, "The peak rate, from which a cosine falls to zero.", 0)
    head_learning_rate: float | None = option(
        None,
        "The peak rate while the backbone is frozen. Default: --learning_rate, or without that "
        "one that suits the head.",
        0,
    )
    reference_batch_size: int | None = option(
        None, "If set, the rates scale by --batch_size over this.", 1
    )
    warmup_epochs: float = option(0.0, "A linear rise to the peak rate, in each stage.", 0)
    momentum: float = option(0.9, "SGD's momentum.", 0, 0.9999)
    weight_decay: float = option(1e-4, "Added to the gradient by sgd, decoupled in adamw.", 0)
    layer_decay: float = option(
        1.0, "Each of the backbone's blocks gets this share of the rate of the one above it.", 0, 1
    )
    stochastic_depth: float = option(
        0.0,
        "The chance of skipping a transformer's last block. It falls to 0 at the first.",
        0,
        0.9,
    )
    mixup: float = option(0.0, "α of mixup, which blends pairs of pictures and their labels.", 0)
    average_decay: float = option(
        0.0, "If set, a running average of the weights is kept, with this decay, and stored.", 0, 1
    )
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
class TrainSettings(Options):
    """Job"""

    MOST_USED = (
        *("data", "workdir", "recipe", "backbone", "image_size"),
        *("epochs", "target_precision", "add_to", "corrections", "seed", "dry_run"),
    )

    workdir: str = option("", "The run folder to write.")
    init_from: str | None = option(
        None, "A finished run whose weights to start from. Only the classes of --data are kept."
    )
    add_to: str | None = option(
        None, "A finished run whose pictures, classes and choices to keep, and add --data to."
    )
    corrections: str | None = option(
        None, "The CSV file that review.html saves, or several with commas between."
    )
    recipe: Literal["auto", "quick", "thorough", "none"] = option(
        "auto",
        "auto chooses what you do not set, the backbone too, by cross-validation. quick keeps to "
        "one small backbone. thorough, the default on a GPU, also tries larger inputs, mirror "
        "images and adapters. none takes the defaults.",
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

    dataset: DataSettings = field(default_factory=DataSettings)
    pictures: PictureSettings = field(default_factory=PictureSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    probe: StartSettings = field(default_factory=StartSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    correction: CorrectionSettings = field(default_factory=CorrectionSettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.thresholds) != 2:
            raise UserError(f"--group_thresholds={self.group_thresholds} must be two counts.")
        if self.init_from and self.add_to:
            raise UserError("--init_from and --add_to both name the run to start from. Give one.")

    @property
    def thresholds(self) -> list[int]:
        return sorted(whole_numbers("group_thresholds", self.group_thresholds))

    @property
    def trains_on_frozen(self) -> bool:
        """Whether any gradient steps are taken on a frozen backbone."""
        return bool(self.schedule.head_epochs) or self.correction.rebalance in ("crt", "lws")

    @property
    def takes_gradient_steps(self) -> bool:
        schedule = self.schedule
        is_rebalanced = self.correction.rebalance != "none"
        return bool(
            schedule.head_epochs or schedule.epochs or schedule.adapter_rank or is_rebalanced
        )


@dataclass(frozen=True)
class Job:
    """What must be known of the flags before there can be a plan."""

    workdir: str
    init_from: str | None
    add_to: str | None
    corrections: str | None
    dry_run: bool
    dataset: DataSettings
    hardware: HardwareSettings

    @classmethod
    def from_values(cls, given: dict[str, Any]) -> Self:
        settings = TrainSettings.from_values(given)
        return cls(*(getattr(settings, each.name) for each in fields(cls)))
