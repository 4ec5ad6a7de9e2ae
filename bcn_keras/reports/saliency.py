"""Maps of where a model looks. Each is (height, width) at the input's size, from 0 to 1."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
import scipy.ndimage
import skimage.segmentation
import tensorflow as tf

from bcn_keras.layers.fisher_vector import FisherVector
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.models.backbones import member_backbones
from bcn_keras.models.classifier import Classifier, chain
from bcn_keras.models.graphs import (
    for_inference,
    for_lone_pictures,
    repeat_lone_picture,
    rewrite_layer_calls,
)
from bcn_keras.ops import Shape, Tensor

SUPERPIXEL_COUNTS = (6, 18, 54)  # From coarse to fine.
BLANK_LEVEL = 128.0  # The grey that replaces a superpixel.
BLUR_SHARE_OF_SIDE = 1 / 64  # Single pixels' gradients are too noisy to read.
BATCH_SIZE = 16
PREDICTED_CLASS = -1  # In place of a class: whichever the model answers.


class Saliency:
    """Computes saliency maps for one model.

    Each map's method takes one picture as the model sees it, in float32, and the index of a class.

    Attributes:
        head: The model from the backbone's outputs to the logits.
        has_useful_gradient: Whether the head's gradient shows what each location adds.
        map_name: The backbone's feature map that is explained.
        tapped_tokens: The list that a call of `backbone` adds each transformer's tokens to.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        classifier = Classifier.from_model(model)
        self.head = chain(classifier.pooling, classifier.scorer)
        self.has_useful_gradient = not isinstance(classifier.layer("pool"), FisherVector)
        self.map_name = "earlier_map" if "earlier_map" in self.head.input else "map"
        backbone, self.tapped_tokens = _with_token_tap(classifier.backbone)
        self.backbone = for_lone_pictures(backbone)

    def logits(self, pictures: np.ndarray) -> np.ndarray:
        """Returns the model's logits for any number of pictures."""
        batches = np.split(pictures, range(BATCH_SIZE, len(pictures), BATCH_SIZE))
        logits = [self._forward(repeat_lone_picture(batch))[: len(batch)] for batch in batches]
        return np.concatenate(logits)

    def gradcam(self, pixels: np.ndarray, label: int = PREDICTED_CLASS) -> np.ndarray:
        """Returns the features times the score's gradient on them, summed over the channels.

        Each location keeps its own gradient. Under average pooling all have the same one, which
        makes this Grad-CAM as published; under second-order pooling their mean would say little.
        """
        if self.has_useful_gradient:
            heat = self._heat_by_gradient(pixels[None], np.int32(label))
        else:
            heat = self._heat_by_removal(pixels[None], np.int32(label))
        return _resize_and_normalise(heat.numpy(), pixels)

    def gradient(self, pixels: np.ndarray, label: int) -> np.ndarray:
        """Returns how much the class's score changes with each pixel, blurred."""
        gradients = self._pixel_gradients(pixels[None], np.int32(label))[0]
        magnitudes = np.abs(gradients).max(axis=-1)
        blurred = scipy.ndimage.gaussian_filter(magnitudes, BLUR_SHARE_OF_SIDE * len(magnitudes))
        return _resize_and_normalise(blurred, pixels)

    def activation(self, pixels: np.ndarray, label: int) -> np.ndarray:
        """Returns the feature map's mean magnitude, which is the same for every class."""
        features = self.backbone(pixels[None])
        maps = features[self.map_name].numpy()[0]
        if "token" in features:  # LayerNorm gives all tokens one size, so take what stands out.
            maps = maps - np.median(maps, axis=(0, 1))
        means = _fold_mirror(tf.constant(np.abs(maps).mean(axis=-1))).numpy()
        return _resize_and_normalise(means - means.min(), pixels)

    def superpixel(self, pixels: np.ndarray, label: int) -> np.ndarray:
        """Blanks the least needed segments for as long as `label` wins, and masks what is left."""
        kept = np.ones(pixels.shape[:2], bool)
        for count in SUPERPIXEL_COUNTS:
            segments = skimage.segmentation.slic(pixels / 255, count, compactness=20, sigma=1)
            remaining = np.unique(segments[kept])
            while len(remaining) > 1:
                # A mask for each remaining segment, which leaves that one out.
                trials = kept & (segments != remaining[:, None, None])
                logits = self.logits(np.where(trials[..., None], pixels, BLANK_LEVEL))
                margins = logits[:, label] - np.delete(logits, label, axis=1).max(axis=1)
                if margins.max() <= 0:
                    break
                kept = trials[margins.argmax()]
                remaining = np.unique(segments[kept])
        return kept.astype(np.float32)

    def _class_score(self, features: dict[str, Tensor], label: Tensor) -> Tensor:
        """Returns a class's logit less the mean one, since a shift of all logits means nothing."""
        logits = self._head_logits(features)
        return logits[_resolve_label(label, logits)] - tf.reduce_mean(logits)

    def _head_logits(self, features: dict[str, Tensor]) -> Tensor:
        """Returns one picture's logits from the backbone's outputs."""
        return self.head({name: features[name] for name in self.head.input})[0]

    @functools.cached_property
    def _forward(self) -> tf.types.experimental.PolymorphicFunction:
        """The whole model as a graph, traced once for any batch size."""
        signature = [tf.TensorSpec(self.model.input.shape)]
        return tf.function(for_inference(self.model), signature, autograph=False)

    @tf.function(autograph=False)
    def _pixel_gradients(self, pictures: Tensor, label: Tensor) -> Tensor:
        return tf.gradients(self._class_score(self.backbone(pictures), label), pictures)[0]

    @tf.function(autograph=False)
    def _heat_by_gradient(self, pictures: Tensor, label: Tensor) -> Tensor:
        """Adds up the positive evidence for a class in the feature maps and the tapped tokens."""
        self.tapped_tokens.clear()
        features = self.backbone(pictures)
        maps = [features[self.map_name]]
        # Only a CNN's last map comes from its earlier one.
        if "token" in features and self.map_name != "map":
            maps.append(features["map"])
        score = self._class_score(features, label)
        gradients = tf.gradients(score, maps + self.tapped_tokens, unconnected_gradients="zero")
        map_gradients, token_gradients = gradients[: len(maps)], gradients[len(maps) :]

        terms = []
        for feature_map, gradient in zip(maps, map_gradients, strict=True):
            terms.append(tf.reduce_sum(feature_map * gradient, -1)[0])
        for tokens, gradient in zip(self.tapped_tokens, token_gradients, strict=True):
            # Under `--mirror` there are two views, which go side by side as they do in a map.
            views = map(_patch_evidence, tf.unstack(tokens), tf.unstack(gradient))
            terms.append(tf.concat(list(views), 1))
        # Each apart, or what one map holds against a place would hide what another finds there.
        heats = [tf.nn.relu(_fold_mirror(term))[..., None] for term in terms]
        return tf.add_n([tf.image.resize(heat, heats[0].shape[:2]) for heat in heats])[..., 0]

    @tf.function(autograph=False)
    def _heat_by_removal(self, pictures: Tensor, label: Tensor) -> Tensor:
        """Measures what the score loses without each location, which a Fisher gradient hides."""
        maps = self.backbone(pictures)[self.map_name]
        height, width = maps.shape[1:3]
        label = _resolve_label(label, self._head_logits({self.map_name: maps}))

        def score_without(location: Tensor) -> Tensor:
            kept = tf.reshape(tf.range(height * width) != location, (height, width, 1))
            mean = tf.reduce_mean(maps, axis=(1, 2), keepdims=True)
            return self._class_score({self.map_name: tf.where(kept, maps, mean)}, label)

        scores = tf.map_fn(score_without, tf.range(height * width), fn_output_signature=tf.float32)
        return _fold_mirror(tf.reshape(tf.reduce_mean(scores) - scores, (height, width)))


def _resolve_label(label: Tensor, logits: Tensor) -> Tensor:
    """Returns `label`, or the best class in place of `PREDICTED_CLASS`."""
    return tf.where(label == PREDICTED_CLASS, tf.argmax(logits, output_type=tf.int32), label)


def _patch_evidence(tokens: Tensor, gradients: Tensor) -> Tensor:
    """Returns each patch's evidence. What all patches have in common belongs to none of them."""
    side = math.isqrt(tokens.shape[0])
    patches, gradients = tokens[-side * side :], gradients[-side * side :]
    centred = patches - tf.reduce_mean(patches, axis=0)
    evidence = tf.reshape(tf.reduce_sum(centred * gradients, axis=-1), (1, side, side, 1))
    return tf.nn.avg_pool2d(evidence, 3, 1, "SAME")[0, ..., 0]  # Attention comes in spikes.


def _fold_mirror(heat: Tensor) -> Tensor:
    """Adds the mirror image that a map holds under `--mirror` back onto the picture beside it."""
    side = heat.shape[0]
    if heat.shape[1] == side:
        return heat
    return heat[:, :side] + heat[:, side:][:, ::-1]


def _resize_and_normalise(heat: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Resizes a map to its picture, drops what is negative, and scales its peak to 1."""
    heat = np.maximum(tf.image.resize(heat[..., None], pixels.shape[:2]).numpy()[..., 0], 0)
    return heat / max(heat.max(), np.finfo(np.float32).tiny)


def _with_token_tap(backbone: keras.Model) -> tuple[keras.Model, list[Tensor]]:
    """Returns the backbone, and a list that gets the tokens which a transformer last attends to.

    The class token reads the patches there for the last time. On the final map it has no gradient.
    """
    tapped_tokens: list[Tensor] = []
    layers_to_tap = [
        _layer_to_tap(member.get_layer("trunk"))
        for member, _ in member_backbones(backbone)
        if "token" in member.output
    ]
    if not layers_to_tap:
        return backbone, tapped_tokens

    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        if layer in layers_to_tap:
            return _TokenTap(layer, tapped_tokens.append)(x)
        return layer(x, **kwargs)

    return rewrite_layer_calls(backbone, call), tapped_tokens


def _layer_to_tap(trunk: keras.Model) -> keras.Layer:
    """Returns a transformer's last block, or the layer named `watched` if it has one.

    A family whose token is pooled after its blocks gives that name to the place.
    """
    for layer in trunk.layers:
        if layer.name == "watched":
            return layer
    blocks = [layer for layer in trunk.layers if _reads_tokens(layer)]
    return blocks[-1]


def _reads_tokens(layer: keras.Layer) -> bool:
    """Returns whether a layer multiplies a sequence by learned matrices, as a block does."""
    has_matrix = any(len(weight.shape) > 1 for weight in layer.weights)
    return has_matrix and len(keras.tree.flatten(layer.input)[0].shape) == 3


class _TokenTap(keras.Layer):
    """Wraps a block, and passes the tokens that it reads to `record`."""

    def __init__(self, block: keras.Layer, record: Callable[[Tensor], None]) -> None:
        super().__init__(name="tap")
        self.block = block
        self.record = record
        self.built = True

    def call(self, tokens: Tensor) -> Tensor:
        """Runs the block. A `TransformerBlock`'s tokens are recorded after its normalisation."""
        if not isinstance(self.block, TransformerBlock):
            self.record(tokens)
            return self.block(tokens)
        normalised = self.block.normalize(tokens)
        self.record(normalised)
        return self.block.update(tokens, normalised)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Returns the input's shape, so that Keras need not call the block to find it."""
        return input_shape
