"""Each head's pooling: from a backbone's features to what the scorer classifies.

A pooling gives a `vector`, which a dense layer scores, or sets of local features, each of which
a `LowRankBilinear` layer scores, or both.
"""

from collections.abc import Callable, Collection

import keras

from bcn_keras import layers
from bcn_keras.errors import UserError
from bcn_keras.models.settings import HeadName, ModelSettings
from bcn_keras.ops import Tensor

Features = dict[str, Tensor]
Pooling = Callable[[Features, ModelSettings], Features]


def require_features(features: Collection[str], settings: ModelSettings) -> None:
    if settings.head == "token" and "token" not in features:
        raise UserError(
            f"--head=token needs a transformer's class token, and {settings.backbone} has none. "
            "Use --head=average, or --backbone=dinov2_small."
        )
    if not set(settings.maps.values()) <= set(features):
        raise UserError(f"{settings.backbone} gives no earlier map. Use --map_stage=last.")


def _scaled(vector: Tensor, settings: ModelSettings) -> Tensor:
    if settings.unit_features:
        return layers.RootNormalization(root=False, name="unit_vector")(vector)
    return keras.layers.Identity(name="vector")(vector)


def _average(features: Features, settings: ModelSettings) -> Features:
    return {"vector": _scaled(features["mean"], settings)}


def _token(features: Features, settings: ModelSettings) -> Features:
    vector = features["token"]
    if settings.gaspp:  # The gate works on the map, which would otherwise go unused.
        vector = keras.layers.Concatenate(name="token_and_mean")([vector, features["mean"]])
    return {"vector": _scaled(vector, settings)}


def _lrbp(features: Features, settings: ModelSettings) -> Features:
    def normalized(name: str) -> Tensor:
        root, prefix = not settings.unit_features, name.removesuffix("map")
        return layers.RootNormalization(root=root, name=f"{prefix}normalize")(features[name])

    return {local: normalized(name) for local, name in settings.maps.items()}


def _fused(features: Features, settings: ModelSettings) -> Features:
    first_order = _token if "token" in features else _average
    return first_order(features, settings) | _lrbp(features, settings)


def _bilinear(features: Features, settings: ModelSettings) -> Features:
    maps, root_after = features[settings.map_name], settings.bilinear_root == "after"
    if not root_after:
        maps = layers.RootNormalization(name="normalize")(maps)
    return {"vector": layers.BilinearPooling(normalize=root_after, name="pool")(maps)}


def _pooled_by(layer: Callable[..., keras.Layer], size_flag: str | None = None) -> Pooling:
    def pooling(features: Features, settings: ModelSettings) -> Features:
        size = [getattr(settings, size_flag)] if size_flag else []
        return {"vector": layer(*size, name="pool")(features[settings.map_name])}

    return pooling


HEADS: dict[HeadName, Pooling] = {
    "average": _average,
    "token": _token,
    "lrbp": _lrbp,
    "fused": _fused,
    "bilinear": _bilinear,
    "maclaurin": _pooled_by(layers.RandomMaclaurin, "sketch_dim"),
    "tensor_sketch": _pooled_by(layers.TensorSketch, "sketch_dim"),
    "isqrt_cov": _pooled_by(layers.ISqrtCovariance, "covariance_dim"),
    "fisher": _pooled_by(layers.FisherVector),
    "fc": _pooled_by(layers.FullyConnectedPooling),
}
