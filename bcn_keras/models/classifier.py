"""The assembled model: backbone → pooling → scorer."""

import dataclasses
import re
from pathlib import Path
from typing import Self

import keras
import numpy as np

from bcn_keras import layers
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.layers.class_affine import ClassAffine
from bcn_keras.models.backbones import SECOND_TOKEN
from bcn_keras.models.heads import Features, HeadSpec, LowRank
from bcn_keras.ops import Tensor
from bcn_keras.ops.low_rank import classifier_norms

MAX_CLASSIFIER_WEIGHTS = 2**29  # 2 GB, and three times that with gradients and momentum.
# The name of the scorer's layer for each descriptor that is a vector.
LINEAR_LAYERS = {
    "vector": "linear",
    "second_vector": "second_linear",
    "block_vector": "block_linear",
    "second_block_vector": "second_block_linear",
}
# The backbone's feature behind each descriptor of a transformer's middle blocks.
BLOCK_VECTORS = {"block_vector": "blocks", "second_block_vector": "second_blocks"}
# The name of the scorer's layer for every descriptor.
SCORERS = LINEAR_LAYERS | {"local": "low_rank", "earlier_local": "earlier_low_rank"}


@dataclasses.dataclass(frozen=True)
class Classifier:
    """Three Functional models, kept apart so that a stage can start from the output of any.

    Attributes:
        backbone: Pixels to features.
        pooling: Features to descriptors, through the gate if there is one.
        scorer: Descriptors to logits. It adds up some of `SCORERS`, and ends in `affine`.
    """

    backbone: keras.Model
    pooling: keras.Model
    scorer: keras.Model

    @classmethod
    def build(
        cls,
        backbone: keras.Model,
        head: HeadSpec,
        num_classes: int,
        cosine: bool = False,
        penalty: float = 0.0,
    ) -> Self:
        """Returns a classifier with new weights in its head.

        Args:
            backbone: The model that gives the features. It is shared, and not copied.
            head: How to pool and score them.
            num_classes: The number of logits.
            cosine: Whether the loss needs vectors to be scored by cosine similarity.
            penalty: The loss's penalty on the factors of a low-rank layer.
        """
        pooling = _build_pooling(backbone.output, head)
        scorer = _build_scorer(pooling.output, head, num_classes, cosine, penalty)
        return cls(backbone, pooling, scorer)

    @classmethod
    def from_model(cls, model: keras.Model) -> Self:
        """Returns the three parts of a model that `as_model` made."""
        return cls(*(model.get_layer(name) for name in ("backbone", "pooling", "scorer")))

    def as_model(self) -> keras.Model:
        """Returns one model from pixels to logits."""
        return chain(self.backbone, self.pooling, self.scorer, name="classifier")

    def answering_head(self) -> keras.Model:
        """Returns a model from features to `logits`, and the `vector` to compare pictures by."""
        vector = vector_model(self.backbone)
        features = inputs_like(self.pooling.input | vector.input)
        descriptors = self.pooling({name: features[name] for name in self.pooling.input})
        compared = vector({name: features[name] for name in vector.input})
        return keras.Model(features, {"logits": self.scorer(descriptors), "vector": compared})

    def answering_model(self) -> keras.Model:
        """Returns a model from `pixels` to the outputs of `answering_head`."""
        return chain(self.backbone, self.answering_head())

    def layer(self, name: str) -> keras.Layer | None:
        """Returns the head's layer of that name, or `None` if it has none."""
        head_layers = self.pooling.layers + self.scorer.layers
        return next((layer for layer in head_layers if layer.name == name), None)

    def layers_below_head(self) -> list[keras.Layer]:
        """Returns the trunk's layers, up to the earlier map if the head reads only that."""
        trunk = self.backbone.get_layer("trunk")
        if self.pooling.input.keys() == {"earlier_map"}:
            trunk = keras.Model(trunk.input, trunk.outputs[1])
        return trunk.layers

    def low_rank_layers(self) -> dict[str, layers.LowRankBilinear]:
        """Returns the scorer's low-rank layers, by the name of the descriptor that each scores."""
        names = (name for name in self.scorer.input if name not in LINEAR_LAYERS)
        return {name: self.scorer.get_layer(SCORERS[name]) for name in names}

    def add_cosines(self, directions: np.ndarray) -> None:
        """Adds to each logit the product of its row with the last backbone's unit token."""
        prefix = "second_" if "second_vector" in self.scorer.input else ""
        linear = self.scorer.get_layer(f"{prefix}linear")
        unit = self.pooling.get_layer(f"{prefix}unit_vector")
        linear.kernel.assign(linear.kernel.numpy() + directions.T / unit.norm)

    def head_bytes(self) -> int:
        """Returns the size in float32 of the head's weights, without the final `affine` layer."""
        weights = self.pooling.count_params() + self.scorer.count_params()
        return 4 * (weights - self.scorer.get_layer("affine").count_params())

    def class_norms(self) -> np.ndarray:
        """Returns the norm of each class's weights, as they act on the logits.

        The array is empty for an adopted model, whose head has no weights.
        """
        affine = self.layer("affine")
        if not affine:
            return np.zeros(0)
        squared = np.zeros(affine.scale.shape)
        for name in LINEAR_LAYERS.values():
            linear = self.layer(name)
            if isinstance(linear, layers.CosineClassifier):
                squared += 1
            elif linear:
                squared += np.square(linear.kernel.numpy()).sum(axis=0)
        for low_rank in self.low_rank_layers().values():
            squared += classifier_norms(low_rank.projection.numpy(), low_rank.factors.numpy()) ** 2
        return np.sqrt(squared) * np.abs(affine.scale.numpy())


def vector_name(backbone: keras.Model) -> str:
    """Returns the name of the first backbone's feature to compare whole pictures by."""
    return next(name for name in ("vector", "token", "mean") if name in backbone.output)


def vector_model(backbone: keras.Model) -> keras.Model:
    """Returns a model from the features of one backbone, or of two, to a vector per picture."""
    names = [vector_name(backbone)]
    if SECOND_TOKEN in backbone.output:
        names.append(SECOND_TOKEN)
    features = inputs_like({name: backbone.output[name] for name in names})
    if len(names) == 1:
        return keras.Model(features, keras.layers.Identity()(features[names[0]]))
    # Each of length one, so that neither outweighs the other.
    units = [keras.layers.UnitNormalization()(features[name]) for name in names]
    return keras.Model(features, keras.layers.Concatenate()(units))


def chain(*parts: keras.Model, name: str | None = None) -> keras.Model:
    """Joins models end to end. Each takes those of the outputs before it that it names."""
    if len(parts) == 1:
        return parts[0]
    inputs = inputs_like(parts[0].input)
    x = inputs
    for part in parts:
        if isinstance(x, dict):
            x = {key: x[key] for key in part.input}
        x = part(x)
    return keras.Model(inputs, x, name=name)


def inputs_like(tensors: Features | Tensor) -> Features | Tensor:
    """Returns new inputs with the shapes and keys of `tensors`. A lone one is named `pixels`."""
    if isinstance(tensors, dict):
        return {name: keras.Input(tensor.shape[1:], name=name) for name, tensor in tensors.items()}
    return keras.Input(tensors.shape[1:], name="pixels")


class _TrackedFeatures(dict[str, Tensor]):
    """Features that remember which of them a head has asked for."""

    def __init__(self, features: Features) -> None:
        super().__init__(features)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.used.add(name)
        return super().__getitem__(name)


def _build_pooling(outputs: Features, head: HeadSpec) -> keras.Model:
    """Returns a model from those of the backbone's `outputs` that are read to the descriptors."""
    inputs = inputs_like(outputs)
    features = _TrackedFeatures(inputs)
    if head.gate:
        name = head.map_name
        gate = layers.GatedASPP(head.gate.gaspp_filters, name="gate")
        gated = gate(features[name])
        features[name] = gated
        features["mean"] = keras.layers.GlobalAveragePooling2D(name="gated_mean")(gated)
    descriptors = head.pool(features)
    if SECOND_TOKEN in outputs:
        unit = layers.RootNormalization(root=False, name="second_unit_vector")
        descriptors["second_vector"] = unit(features[SECOND_TOKEN])
    for name, source in BLOCK_VECTORS.items():
        if head.block_share and source in outputs:
            descriptors[name] = layers.RootNormalization(root=False, name=name)(features[source])
    used = features.used
    if head.gate:  # The mean is then that of the gated map, and is no input.
        used = used - {"mean"}
    return keras.Model({name: inputs[name] for name in sorted(used)}, descriptors, name="pooling")


def _build_scorer(
    descriptors: Features, head: HeadSpec, num_classes: int, cosine: bool, penalty: float
) -> keras.Model:
    """Returns a model that scores each descriptor, and adds the scores up to the logits."""
    inputs = inputs_like(descriptors)
    terms = []
    for name in LINEAR_LAYERS:
        if name not in inputs:
            continue
        size = inputs[name].shape[-1] * num_classes
        if size > MAX_CLASSIFIER_WEIGHTS:
            raise UserError(
                f"This --head would need {4 * size / 1e9:.1f} GB of weights for {num_classes} "
                "classes on this backbone. Use --head=lrbp."
            )
        linear = layers.CosineClassifier if cosine else keras.layers.Dense
        terms.append(linear(num_classes, name=LINEAR_LAYERS[name])(inputs[name]))
    for name in sorted(inputs.keys() - LINEAR_LAYERS.keys()):
        assert isinstance(head, LowRank)
        low_rank = layers.LowRankBilinear(
            num_classes, head.rank, head.reduced_dim, penalty=penalty, name=SCORERS[name]
        )
        terms.append(low_rank(inputs[name]))
    logits = keras.layers.Add(name="sum")(terms) if len(terms) > 1 else terms[0]
    return keras.Model(inputs, ClassAffine(trainable=False, name="affine")(logits), name="scorer")


def load_model(file: Path, called: str = "") -> keras.Model:
    """Loads a Keras model without running any code from its file.

    Args:
        file: The model's file.
        called: What an error message calls the model. The default is its path.
    """
    try:
        return keras.saving.load_model(file, compile=False, safe_mode=True)
    except Exception as error:  # Zip, JSON and HDF5 each fail in ways of their own.
        raise UserError(
            f"{called or file} cannot be loaded: {_explain_load_error(error)}."
        ) from None


def _explain_load_error(error: Exception) -> str:
    unknown = re.findall(r"Could not locate \w+ '([^']+)'", str(error))
    if unknown:
        return (
            f"it holds {unknown[-1]}, which is no layer or function of Keras or of bcn_keras. "
            "Build the model from those, or define that in a script, under "
            "@keras.saving.register_keras_serializable(), and call bcn_keras there"
        )
    if "safe_mode=False" in str(error):
        return "it holds a Lambda layer, whose code is not run from a file. Use keras.ops instead"
    return first_line(error)
