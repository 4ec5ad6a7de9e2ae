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
from bcn_keras.models.backbones import members
from bcn_keras.models.classifier import Classifier, chain
from bcn_keras.models.graphs import (
    accompanied,
    for_inference,
    for_lone_pictures,
    rewritten,
)
from bcn_keras.ops import Shape, Tensor

SUPERPIXELS = (6, 18, 54)  # From coarse to fine.
BLANK = 128.0
BLUR = 1 / 64  # Of the side. Single pixels' gradients are too noisy to read.
BATCH = 16
ANSWER = -1  # In place of a class: whichever the model answers.


class Saliency:
    """Its methods take one picture as the model sees it, in float32, and the number of a class."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        classifier = Classifier.from_model(model)
        self.head = chain(classifier.pooling, classifier.scorer)
        self.is_smooth = not isinstance(classifier.layer("pool"), FisherVector)
        self.map_name = "earlier_map" if "earlier_map" in self.head.input else "map"
        self.backbone, self.tapped = _with_tap(classifier.backbone)
        self.backbone = for_lone_pictures(self.backbone)

    def logits(self, pictures: np.ndarray) -> np.ndarray:
        parts = np.split(pictures, range(BATCH, len(pictures), BATCH))
        return np.concatenate([self._forward(accompanied(part))[: len(part)] for part in parts])

    def gradcam(self, pixels: np.ndarray, label: int = ANSWER) -> np.ndarray:
        """Features times the score's gradient on them, summed over the channels.

        Each location keeps its own gradient. Under average pooling all have the same one, which
        makes this Grad-CAM as published; under second-order pooling their mean would say little.
        """
        evidence = self._evidence if self.is_smooth else self._evidence_by_removal
        return _picture_sized(evidence(pixels[None], np.int32(label)).numpy(), pixels)

    def gradient(self, pixels: np.ndarray, label: int) -> np.ndarray:
        """How much the class's score changes with each pixel."""
        slopes = np.abs(self._slopes(pixels[None], np.int32(label))[0]).max(axis=-1)
        return _picture_sized(scipy.ndimage.gaussian_filter(slopes, BLUR * len(slopes)), pixels)

    def activation(self, pixels: np.ndarray, label: int) -> np.ndarray:
        """The feature map's mean over its channels, which is the same for every class."""
        features = self.backbone(pixels[None])
        maps = features[self.map_name].numpy()[0]
        if "token" in features:  # LayerNorm gives all tokens one size, so take what stands out.
            maps = maps - np.median(maps, axis=(0, 1))
        means = _unmirrored(tf.constant(np.abs(maps).mean(axis=-1))).numpy()
        return _picture_sized(means - means.min(), pixels)

    def superpixel(self, pixels: np.ndarray, label: int) -> np.ndarray:
        """What is left when the least needed segments are blanked, for as long as `label` wins."""
        kept = np.ones(pixels.shape[:2], bool)
        for count in SUPERPIXELS:
            segments = skimage.segmentation.slic(pixels / 255, count, compactness=20, sigma=1)
            while len(left := np.unique(segments[kept])) > 1:
                trials = kept & (segments != left[:, None, None])
                logits = self.logits(np.where(trials[..., None], pixels, BLANK))
                leads = logits[:, label] - np.delete(logits, label, axis=1).max(axis=1)
                if leads.max() <= 0:
                    break
                kept = trials[leads.argmax()]
        return kept.astype(np.float32)

    def _score(self, features: dict[str, Tensor], label: Tensor) -> Tensor:
        """Against the mean class, since a shift of all the logits means nothing."""
        logits = self._logits(features)
        return logits[_meant(label, logits)] - tf.reduce_mean(logits)

    def _logits(self, features: dict[str, Tensor]) -> Tensor:
        return self.head({name: features[name] for name in self.head.input})[0]

    @functools.cached_property
    def _forward(self) -> tf.types.experimental.PolymorphicFunction:
        signature = [tf.TensorSpec(self.model.input.shape)]
        return tf.function(for_inference(self.model), signature, autograph=False)

    @tf.function(autograph=False)
    def _slopes(self, pictures: Tensor, label: Tensor) -> Tensor:
        return tf.gradients(self._score(self.backbone(pictures), label), pictures)[0]

    @tf.function(autograph=False)
    def _evidence(self, pictures: Tensor, label: Tensor) -> Tensor:
        self.tapped.clear()
        features = self.backbone(pictures)
        maps = [features[self.map_name]]
        # Only a CNN's last map comes from its earlier one.
        if "token" in features and self.map_name != "map":
            maps.append(features["map"])
        score = self._score(features, label)
        slopes = iter(tf.gradients(score, maps + self.tapped, unconnected_gradients="zero"))
        terms = [tf.reduce_sum(x * next(slopes), -1)[0] for x in maps]
        for tokens in self.tapped:
            views = zip(tf.unstack(tokens), tf.unstack(next(slopes)), strict=True)
            terms.append(tf.concat([_of_tokens(*view) for view in views], 1))
        # Each apart, or what one map holds against a place would hide what another finds there.
        heats = [tf.nn.relu(_unmirrored(term))[..., None] for term in terms]
        return tf.add_n([tf.image.resize(heat, heats[0].shape[:2]) for heat in heats])[..., 0]

    @tf.function(autograph=False)
    def _evidence_by_removal(self, pictures: Tensor, label: Tensor) -> Tensor:
        """What the score loses without each location, which a Fisher vector's gradient hides."""
        maps = self.backbone(pictures)[self.map_name]
        height, width = maps.shape[1:3]
        label = _meant(label, self._logits({self.map_name: maps}))

        def without(place: Tensor) -> Tensor:
            kept = tf.reshape(tf.range(height * width) != place, (height, width, 1))
            mean = tf.reduce_mean(maps, axis=(1, 2), keepdims=True)
            return self._score({self.map_name: tf.where(kept, maps, mean)}, label)

        scores = tf.map_fn(without, tf.range(height * width), fn_output_signature=tf.float32)
        return _unmirrored(tf.reshape(tf.reduce_mean(scores) - scores, (height, width)))


def _meant(label: Tensor, logits: Tensor) -> Tensor:
    return tf.where(label == ANSWER, tf.argmax(logits, output_type=tf.int32), label)


def _of_tokens(tokens: Tensor, slopes: Tensor) -> Tensor:
    """Each patch's evidence. What all the patches have in common belongs to none of them."""
    side = math.isqrt(tokens.shape[0])
    patches, slopes = tokens[-side * side :], slopes[-side * side :]
    centred = patches - tf.reduce_mean(patches, axis=0)
    evidence = tf.reshape(tf.reduce_sum(centred * slopes, axis=-1), (1, side, side, 1))
    return tf.nn.avg_pool2d(evidence, 3, 1, "SAME")[0, ..., 0]  # Attention comes in spikes.


def _unmirrored(heat: Tensor) -> Tensor:
    """Under `--mirror` a map holds the picture and, beside it, its mirror image."""
    side = heat.shape[0]
    return heat if heat.shape[1] == side else heat[:, :side] + heat[:, side:][:, ::-1]


def _picture_sized(heat: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    heat = np.maximum(tf.image.resize(heat[..., None], pixels.shape[:2]).numpy()[..., 0], 0)
    return heat / max(heat.max(), np.finfo(np.float32).tiny)


def _with_tap(backbone: keras.Model) -> tuple[keras.Model, list[Tensor]]:
    """The backbone, and a list that gets the tokens which a transformer's last block attends to.

    The class token reads the patches there for the last time. On the final map it has no gradient.
    A family whose token is pooled later names that place `watched`.
    """
    tapped: list[Tensor] = []
    trunks = [each.get_layer("trunk") for each, _ in members(backbone) if "token" in each.output]
    last = list(map(_last_reader, trunks))

    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        return _Tap(layer, tapped.append)(x) if layer in last else layer(x, **kwargs)

    return rewritten(backbone, call) if last else backbone, tapped


def _last_reader(trunk: keras.Model) -> keras.Layer:
    blocks = [x for x in trunk.layers if _reads_tokens(x)]
    return next((x for x in trunk.layers if x.name == "watched"), blocks[-1])


def _reads_tokens(layer: keras.Layer) -> bool:
    """Whether it multiplies a sequence by learned matrices, as a transformer's blocks do."""
    has_matrix = any(len(weight.shape) > 1 for weight in layer.weights)
    return has_matrix and len(keras.tree.flatten(layer.input)[0].shape) == 3


class _Tap(keras.Layer):
    def __init__(self, block: keras.Layer, record: Callable[[Tensor], None]) -> None:
        super().__init__(name="tap")
        self.block = block
        self.record = record
        self.built = True

    def call(self, tokens: Tensor) -> Tensor:
        if not isinstance(self.block, TransformerBlock):
            self.record(tokens)
            return self.block(tokens)
        normed = self.block.normalize(tokens)
        self.record(normed)
        return self.block.update(tokens, normed)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
