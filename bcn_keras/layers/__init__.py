"""Keras 3 layers for any back end. Importing this package lets Keras load models that use them."""

from bcn_keras.layers import class_affine, mean_tokens, patch_embedding, transformer_block  # noqa: F401
from bcn_keras.layers.bcn_regularizer import BCNRegularizer
from bcn_keras.layers.bilinear_pooling import BilinearPooling
from bcn_keras.layers.cosine_classifier import CosineClassifier
from bcn_keras.layers.fisher_vector import FisherVector
from bcn_keras.layers.fully_connected_pooling import FullyConnectedPooling
from bcn_keras.layers.gated_aspp import GatedASPP
from bcn_keras.layers.isqrt_covariance import ISqrtCovariance
from bcn_keras.layers.low_rank_bilinear import LowRankBilinear
from bcn_keras.layers.random_maclaurin import RandomMaclaurin
from bcn_keras.layers.root_normalization import RootNormalization
from bcn_keras.layers.tensor_sketch import TensorSketch
from bcn_keras.ops.class_weights import count_classes
from bcn_keras.ops.decomposition import co_decompose

__all__ = [
    "BCNRegularizer",
    "BilinearPooling",
    "CosineClassifier",
    "FisherVector",
    "FullyConnectedPooling",
    "GatedASPP",
    "ISqrtCovariance",
    "LowRankBilinear",
    "RandomMaclaurin",
    "RootNormalization",
    "TensorSketch",
    "co_decompose",
    "count_classes",
]
