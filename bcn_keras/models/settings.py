"""Which model to build."""

from dataclasses import dataclass
from typing import Literal

from bcn_keras.errors import UserError
from bcn_keras.options import Options, option

# For each --map_stage: a low-rank head's local features, and the backbone's map behind each.
MAPS = {"last": {"local": "map"}, "earlier": {"earlier_local": "earlier_map"}}
MAPS["both"] = MAPS["last"] | MAPS["earlier"]

HeadName = Literal[
    "average",
    "token",
    "lrbp",
    "fused",
    "bilinear",
    "maclaurin",
    "tensor_sketch",
    "isqrt_cov",
    "fisher",
    "fc",
]


@dataclass(frozen=True)
class ModelSettings(Options):
    """Model"""

    backbone: str = option(
        "resnet50",
        "resnet18 to resnet152, resnext50, resnext101, vgg16, vgg19, dinov2_small to "
        "dinov2_giant, siglip2_base, siglip2_large, keras_cv:NAME, or a checkpoint's folder or "
        "handle, such as hf://google/vit-base-patch16-224.",
    )
    weights: str | None = option(
        None, "none for random ones, a handle, a file or a folder. Default: the backbone's own."
    )
    second_backbone: str | None = option(
        None, "A transformer that runs beside --backbone, always frozen. Its token joins the head."
    )
    mirror: bool = option(False, "Look at each picture and its mirror image, at twice the cost.")
    head: HeadName = option("average", "How the backbone's features become logits.")
    map_stage: Literal["last", "earlier", "both"] = option(
        "last",
        "Which of the backbone's maps a head pools. The earlier one describes colour and texture. "
        "lrbp and fused can pool both, and the others then take the last.",
    )
    rank: int = option(8, "r of the lrbp and fused heads, an even number.", 2)
    reduced_dim: int = option(100, "m of the lrbp and fused heads.", 1)
    bilinear_root: Literal["after", "before"] = option(
        "after", "Whether the bilinear head takes its root after pooling, or before, to compress."
    )
    sketch_dim: int = option(8192, "d of the maclaurin and tensor_sketch heads.", 2, 2**20)
    covariance_dim: int = option(256, "The channels that the isqrt_cov head reduces to.", 1)
    unit_features: bool = option(
        False, "Scale the features of average, token, lrbp and fused to one length, with no root."
    )
    gaspp: bool = option(False, "Put gated ASPP between the backbone and the head.")
    gaspp_filters: int = option(256, "The width of each of its branches.", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank % 2:
            raise UserError(f"--rank={self.rank} must be even: half of it counts against a class.")

    @property
    def maps(self) -> dict[str, str]:
        return MAPS[self.map_stage]

    @property
    def map_name(self) -> str:
        """For the gate, and for the heads that pool one map."""
        return next(iter(self.maps.values()))

    @property
    def reads_maps(self) -> bool:
        return self.gaspp or self.head not in ("average", "token")

    @property
    def is_low_rank(self) -> bool:
        return self.head in ("lrbp", "fused")

    @property
    def has_unit_length(self) -> bool:
        """Whether the head pools a map into a long vector of length one."""
        is_bilinear = self.head == "bilinear" and self.bilinear_root == "after"
        return is_bilinear or self.head in ("maclaurin", "tensor_sketch", "fisher")
