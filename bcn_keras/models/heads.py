"""The heads: how a backbone's features become logits.

A head's `pool` gives a `vector`, which a dense layer scores, or sets of local features, each of
which a `LowRankBilinear` layer scores, or both. A new head is a class here, listed in `HEADS`.
"""

from collections.abc import Collection
from typing import ClassVar, Literal

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, option, part
from bcn_keras.common.runtime import Deferred
from bcn_keras.ops import Tensor

keras, layers = Deferred("keras"), Deferred("bcn_keras.layers")

Features = dict[str, Tensor]
Shares = dict[str, float]  # The weight of each of a pooling's outputs, where a head is solved.

# For each --map_stage: a low-rank head's local features, and the backbone's map behind each.
MAPS = {"last": {"local": "map"}, "earlier": {"earlier_local": "earlier_map"}}
MAPS["both"] = MAPS["last"] | MAPS["earlier"]
# A vector of length one moves its logits by little more than the rate in a step, so at a
# backbone's rate its head would stay at chance.
UNIT_LENGTH_RATES = {"sgd": 3.0, "adamw": 0.1}


class Gate(Options):
    SWITCH = "gaspp"

    gaspp: bool = option(False, "Put gated ASPP between the backbone and the head.")
    gaspp_filters: int = option(256, "The width of each of its branches.", 1)


class HeadSpec(Options):
    """What all heads share. `WORDS` follow "a head on", in messages."""

    TITLE = "Head"
    WORDS: ClassVar[str] = "a pooling of its local features"

    map_stage: Literal["last", "earlier", "both"] = option(
        "last",
        "Which of the backbone's maps a head pools. The earlier one describes colour and texture. "
        "lrbp and fused can pool both, and the others then take the last.",
    )
    gate: Gate | None = part(Gate)
    block_share = 0.0  # An option only in the heads that declare it again.

    def pool(self, features: Features) -> Features:
        """From the backbone's named features to what the scorer classifies."""
        raise NotImplementedError

    def shares(self) -> Shares:
        """Empty, unless the head is linear in a fixed expansion, so that a probe can solve it."""
        return {}

    def rates(self) -> dict[str, float]:
        """For each optimiser, the rate that it needs on a frozen backbone, if not the usual one."""
        return {}

    def maps(self) -> tuple[str, ...]:
        """The backbone's maps that it reads."""
        return (self.map_name,)

    def check(self, features: Collection[str], backbone: str) -> None:
        """Raises `UserError` unless it can work on the named `features`."""
        if not {*MAPS[self.map_stage].values()} <= {*features}:
            raise UserError(f"{backbone} gives no earlier map. Use --map_stage=last.")

    @property
    def map_name(self) -> str:
        """For the gate, and for the heads that pool one map."""
        return "earlier_map" if self.map_stage == "earlier" else "map"

    def unread(self) -> dict[str, str]:
        return {} if self.maps() else {"map_stage": "a head that pools a map"}


class Solvable(HeadSpec):
    unit_features: bool = option(
        False, "Scale the features of average, token, lrbp and fused to one length, with no root."
    )

    block_share: float = option(
        0.0, "The weight in those heads of a transformer's middle blocks, against the rest.", 0, 0.9
    )

    def check(self, features: Collection[str], backbone: str) -> None:
        super().check(features, backbone)
        if self.block_share and "blocks" not in features:
            raise UserError(f"{backbone} gives no middle blocks. Leave out --block_share.")

    def _vector(self, features: Features, token: bool) -> Features:
        vector = features["token" if token else "mean"]
        if token and self.gate:  # The gate works on the map, which would otherwise go unused.
            vector = keras.layers.Concatenate(name="token_and_mean")([vector, features["mean"]])
        if self.unit_features:
            return {"vector": layers.RootNormalization(root=False, name="unit_vector")(vector)}
        return {"vector": keras.layers.Identity(name="vector")(vector)}


class Average(Solvable):
    WORDS = "each picture's mean feature"

    def pool(self, features: Features) -> Features:
        return self._vector(features, token=False)

    def shares(self) -> Shares:
        return {"vector": 1.0}

    def maps(self) -> tuple[str, ...]:
        return (self.map_name,) if self.gate else ()


class Token(Average):
    WORDS = "its summary of each picture"

    def pool(self, features: Features) -> Features:
        return self._vector(features, token=True)

    def check(self, features: Collection[str], backbone: str) -> None:
        super().check(features, backbone)
        if "token" not in features:
            raise UserError(
                f"--head=token needs a transformer's class token, and {backbone} has none. "
                "Use --head=average, or --backbone=dinov2_small."
            )


class LowRank(Solvable):
    WORDS = "which local details occur together"

    rank: int = option(8, "r of the lrbp and fused heads, an even number.", 2)
    reduced_dim: int = option(100, "m of the lrbp and fused heads.", 1)

    def __post_init__(self) -> None:
        if self.rank % 2:
            raise UserError(f"--rank={self.rank} must be even: half of it counts against a class.")

    def pool(self, features: Features) -> Features:
        def normalized(name: str) -> Tensor:
            root, prefix = not self.unit_features, name.removesuffix("map")
            return layers.RootNormalization(root=root, name=f"{prefix}normalize")(features[name])

        return {local: normalized(name) for local, name in MAPS[self.map_stage].items()}

    def shares(self) -> Shares:
        return dict.fromkeys(MAPS[self.map_stage], 1 / len(self.maps()))

    def maps(self) -> tuple[str, ...]:
        return (*MAPS[self.map_stage].values(),)


class Fused(LowRank):
    WORDS = "its summary of each picture, and which local details occur together"

    token_share: float = option(
        0.5, "The weight of the token or mean in a fused head, against second-order pooling.", 0, 1
    )

    def pool(self, features: Features) -> Features:
        return self._vector(features, "token" in features) | super().pool(features)

    def shares(self) -> Shares:
        rest = {name: share * (1 - self.token_share) for name, share in super().shares().items()}
        return {"vector": self.token_share} | rest


class Bilinear(HeadSpec):
    bilinear_root: Literal["after", "before"] = option(
        "after", "Whether the bilinear head takes its root after pooling, or before, to compress."
    )

    def pool(self, features: Features) -> Features:
        maps, root_after = features[self.map_name], self.bilinear_root == "after"
        if not root_after:
            maps = layers.RootNormalization(name="normalize")(maps)
        return {"vector": layers.BilinearPooling(normalize=root_after, name="pool")(maps)}

    def rates(self) -> dict[str, float]:
        return UNIT_LENGTH_RATES if self.bilinear_root == "after" else {}


class Maclaurin(HeadSpec):
    sketch_dim: int = option(8192, "d of the maclaurin and tensor_sketch heads.", 2, 2**20)

    def pool(self, features: Features) -> Features:
        layer = layers.RandomMaclaurin(self.sketch_dim, name="pool")
        return {"vector": layer(features[self.map_name])}

    def rates(self) -> dict[str, float]:
        return UNIT_LENGTH_RATES


class TensorSketchHead(Maclaurin):
    def pool(self, features: Features) -> Features:
        layer = layers.TensorSketch(self.sketch_dim, name="pool")
        return {"vector": layer(features[self.map_name])}


class Covariance(HeadSpec):
    covariance_dim: int = option(256, "The channels that the isqrt_cov head reduces to.", 1)

    def pool(self, features: Features) -> Features:
        layer = layers.ISqrtCovariance(self.covariance_dim, name="pool")
        return {"vector": layer(features[self.map_name])}


class Fisher(HeadSpec):
    def pool(self, features: Features) -> Features:
        return {"vector": layers.FisherVector(name="pool")(features[self.map_name])}

    def rates(self) -> dict[str, float]:
        return UNIT_LENGTH_RATES


class FullyConnected(HeadSpec):
    def pool(self, features: Features) -> Features:
        return {"vector": layers.FullyConnectedPooling(name="pool")(features[self.map_name])}

    def rates(self) -> dict[str, float]:
        return {"adamw": 1e-4}  # Its wide layers blow up at more.


HEADS: dict[str, type[HeadSpec]] = {
    "average": Average,
    "token": Token,
    "lrbp": LowRank,
    "fused": Fused,
    "bilinear": Bilinear,
    "maclaurin": Maclaurin,
    "tensor_sketch": TensorSketchHead,
    "isqrt_cov": Covariance,
    "fisher": Fisher,
    "fc": FullyConnected,
}
