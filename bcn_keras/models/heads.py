"""The heads, which turn a backbone's features into logits.

A head's `pool` gives a `vector`, which a dense layer scores, or sets of local features, each of
which a `LowRankBilinear` layer scores, or both. A new head is a class here, listed in `HEADS`.
"""

from collections.abc import Collection
from typing import ClassVar, Literal

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, option, part
from bcn_keras.common.runtime import Deferred
from bcn_keras.ops import Tensor

keras = Deferred("keras")
layers = Deferred("bcn_keras.layers")

Features = dict[str, Tensor]
Shares = dict[str, float]  # The weight of each of a pooling's outputs, where a head is solved.

# For each --map_stage: a low-rank head's local features, and the backbone's map behind each.
MAPS_BY_STAGE = {"last": {"local": "map"}, "earlier": {"earlier_local": "earlier_map"}}
MAPS_BY_STAGE["both"] = MAPS_BY_STAGE["last"] | MAPS_BY_STAGE["earlier"]
# A vector of length one moves its logits by little more than the rate in a step, so at a
# backbone's rate its head would stay at chance.
UNIT_LENGTH_RATES = {"sgd": 3.0, "adamw": 0.1}


class Gate(Options):
    """The options of the gated ASPP that can go between the backbone and the head."""

    SWITCH = "gaspp"

    gaspp: bool = option(False, "Put gated ASPP between the backbone and the head.")
    gaspp_filters: int = option(256, "The width of each of its branches.", 1)


class HeadSpec(Options):
    """The base class of a head's options, which also builds the head's pooling.

    Attributes:
        WORDS: What kind of classifier it is, for a message.
    """

    TITLE = "Head"
    WORDS: ClassVar[str] = "a pooling of each picture's local features"

    map_stage: Literal["last", "earlier", "both"] = option(
        "last",
        "Which of the backbone's maps a head pools. The earlier one describes colour and texture. "
        "lrbp and fused can pool both, and the others then take the last.",
    )
    gate: Gate | None = part(Gate)
    block_share = 0.0  # An option only in the heads that declare it again.

    def pool(self, features: Features) -> Features:
        """Returns the named descriptors that the scorer classifies, from a backbone's features."""
        raise NotImplementedError

    def shares(self) -> Shares:
        """Returns the weight of each descriptor when a probe solves the head.

        It is empty unless the head is linear in a fixed expansion, so that a probe can solve it.
        """
        return {}

    def is_wide(self) -> bool:
        """Returns whether a probe solves it on many thousands of numbers for each picture."""
        return isinstance(self, LowRank) or self.block_share > 0

    def rates(self) -> dict[str, float]:
        """Returns its learning rate on a frozen backbone, by optimiser, where not the usual one."""
        return {}

    def maps(self) -> tuple[str, ...]:
        """Returns the names of the backbone's maps that the head reads."""
        return (self.map_name,)

    def check(self, features: Collection[str], backbone: str) -> None:
        """Raises `UserError` unless the head can work on the named `features` of `backbone`."""
        if any(name not in features for name in MAPS_BY_STAGE[self.map_stage].values()):
            raise UserError(f"{backbone} gives no earlier map. Use --map_stage=last.")

    @property
    def map_name(self) -> str:
        """The name of the map for the gate, and for a head that pools only one."""
        return "earlier_map" if self.map_stage == "earlier" else "map"

    def unread(self) -> dict[str, str]:
        """Returns `map_stage` and what it needs, if the head reads no map."""
        return {} if self.maps() else {"map_stage": "a head that pools a map"}


class Solvable(HeadSpec):
    """A head that a probe can solve directly, without training it step by step."""

    unit_features: bool = option(
        False, "Scale the features of average, token, lrbp and fused to one length, with no root."
    )

    block_share: float = option(
        0.0, "The weight in those heads of a transformer's middle blocks, against the rest.", 0, 0.9
    )

    def check(self, features: Collection[str], backbone: str) -> None:
        """Checks too that the backbone gives the middle blocks that `--block_share` needs."""
        super().check(features, backbone)
        if self.block_share and "blocks" not in features:
            raise UserError(f"{backbone} gives no middle blocks. Leave out --block_share.")

    def _pool_vector(self, features: Features, token: bool) -> Features:
        """Returns the `vector` descriptor: the class token if `token`, or else the mean feature."""
        vector = features["token" if token else "mean"]
        if token and self.gate:  # The gate works on the map, which would otherwise go unused.
            vector = keras.layers.Concatenate(name="token_and_mean")([vector, features["mean"]])
        if self.unit_features:
            return {"vector": layers.RootNormalization(root=False, name="unit_vector")(vector)}
        return {"vector": keras.layers.Identity(name="vector")(vector)}


class Average(Solvable):
    """A linear classifier on the mean of the last map."""

    WORDS = "a linear one on each picture's mean feature"

    def pool(self, features: Features) -> Features:
        """Returns the mean feature as the `vector`."""
        return self._pool_vector(features, token=False)

    def shares(self) -> Shares:
        """Gives all the weight to the `vector`."""
        return {"vector": 1.0}

    def maps(self) -> tuple[str, ...]:
        """Returns the gate's map, or none without a gate."""
        return (self.map_name,) if self.gate else ()


class Token(Average):
    """A linear classifier on a transformer's class token."""

    WORDS = "a linear one on the backbone's summary of each picture"

    def pool(self, features: Features) -> Features:
        """Returns the class token as the `vector`."""
        return self._pool_vector(features, token=True)

    def check(self, features: Collection[str], backbone: str) -> None:
        """Checks too that the backbone has a class token."""
        super().check(features, backbone)
        if "token" not in features:
            raise UserError(
                f"--head=token needs a transformer's class token, and {backbone} has none. "
                "Use --head=average, or --backbone=dinov2_small."
            )


class LowRank(Solvable):
    """A low-rank bilinear classifier (LRBP) on the local features of one map or two."""

    WORDS = "low-rank bilinear pooling, which suits textures"

    rank: int = option(8, "r of the lrbp and fused heads, an even number.", 2)
    reduced_dim: int = option(100, "m of the lrbp and fused heads.", 1)

    def __post_init__(self) -> None:
        if self.rank % 2:
            raise UserError(f"--rank={self.rank} must be even: half of it counts against a class.")

    def pool(self, features: Features) -> Features:
        """Returns the normalised local features of each map."""
        descriptors = {}
        for descriptor, map_name in MAPS_BY_STAGE[self.map_stage].items():
            prefix = map_name.removesuffix("map")
            layer = layers.RootNormalization(root=not self.unit_features, name=f"{prefix}normalize")
            descriptors[descriptor] = layer(features[map_name])
        return descriptors

    def shares(self) -> Shares:
        """Gives each map's local features the same weight."""
        return dict.fromkeys(MAPS_BY_STAGE[self.map_stage], 1 / len(self.maps()))

    def maps(self) -> tuple[str, ...]:
        """Returns the maps that `--map_stage` names."""
        return tuple(MAPS_BY_STAGE[self.map_stage].values())


class Fused(LowRank):
    """The sum of a low-rank bilinear classifier and a linear one on the token or the mean."""

    WORDS = "a linear one joined with low-rank bilinear pooling, which sees fine details"

    token_share: float = option(
        0.5, "The weight of the token or mean in a fused head, against second-order pooling.", 0, 1
    )

    def pool(self, features: Features) -> Features:
        """Returns the token, or the mean where there is none, beside the local features."""
        return self._pool_vector(features, token="token" in features) | super().pool(features)

    def shares(self) -> Shares:
        """Gives `token_share` of the weight to the `vector`, and the rest to the maps."""
        rest = {name: share * (1 - self.token_share) for name, share in super().shares().items()}
        return {"vector": self.token_share} | rest


class Bilinear(HeadSpec):
    """A linear classifier on the full bilinear pooling of a map."""

    bilinear_root: Literal["after", "before"] = option(
        "after", "Whether the bilinear head takes its root after pooling, or before, to compress."
    )

    def pool(self, features: Features) -> Features:
        """Returns the pooled outer products as the `vector`."""
        maps = features[self.map_name]
        root_after = self.bilinear_root == "after"
        if not root_after:
            maps = layers.RootNormalization(name="normalize")(maps)
        return {"vector": layers.BilinearPooling(normalize=root_after, name="pool")(maps)}

    def rates(self) -> dict[str, float]:
        """Returns the rates for a unit vector, if the normalisation follows the pooling."""
        return UNIT_LENGTH_RATES if self.bilinear_root == "after" else {}


class Maclaurin(HeadSpec):
    """A linear classifier on compact bilinear pooling by Random Maclaurin."""

    sketch_dim: int = option(8192, "d of the maclaurin and tensor_sketch heads.", 2, 2**20)

    def pool(self, features: Features) -> Features:
        """Returns the map's Random Maclaurin sketch as the `vector`."""
        layer = layers.RandomMaclaurin(self.sketch_dim, name="pool")
        return {"vector": layer(features[self.map_name])}

    def rates(self) -> dict[str, float]:
        """Returns the rates for a unit vector."""
        return UNIT_LENGTH_RATES


class TensorSketchHead(Maclaurin):
    """A linear classifier on compact bilinear pooling by Tensor Sketch."""

    def pool(self, features: Features) -> Features:
        """Returns the map's Tensor Sketch as the `vector`."""
        layer = layers.TensorSketch(self.sketch_dim, name="pool")
        return {"vector": layer(features[self.map_name])}


class Covariance(HeadSpec):
    """A linear classifier on the square root of a map's covariance (iSQRT-COV)."""

    covariance_dim: int = option(256, "The channels that the isqrt_cov head reduces to.", 1)

    def pool(self, features: Features) -> Features:
        """Returns the upper triangle of that root as the `vector`."""
        layer = layers.ISqrtCovariance(self.covariance_dim, name="pool")
        return {"vector": layer(features[self.map_name])}


class Fisher(HeadSpec):
    """A linear classifier on a map's Fisher vector."""

    def pool(self, features: Features) -> Features:
        """Returns the map's Fisher vector as the `vector`."""
        return {"vector": layers.FisherVector(name="pool")(features[self.map_name])}

    def rates(self) -> dict[str, float]:
        """Returns the rates for a unit vector."""
        return UNIT_LENGTH_RATES


class FullyConnected(HeadSpec):
    """A linear classifier on VGG's two fully connected layers."""

    def pool(self, features: Features) -> Features:
        """Returns the output of those layers as the `vector`."""
        return {"vector": layers.FullyConnectedPooling(name="pool")(features[self.map_name])}

    def rates(self) -> dict[str, float]:
        """Returns a low rate for AdamW, since the wide layers diverge at a higher one."""
        return {"adamw": 1e-4}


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
