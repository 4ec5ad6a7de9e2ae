"""What each loader of backbones gives, and how it says that weights cannot be had."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import keras

from bcn_keras.errors import UserError, first_line

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Trunk(NamedTuple):
    """A model from `pixels * scale + offset` to a feature map or a sequence of tokens."""

    model: keras.Model
    scale: float | list[float]
    offset: float | list[float] = 0.0

    @classmethod
    def standardizing(
        cls,
        model: keras.Model,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> Self:
        offset = [-m / s for m, s in zip(mean, std, strict=True)]
        return cls(model, [1 / (255 * s) for s in std], offset)


def plain_graph(model: keras.Model) -> keras.Model:
    """The same layers without their library's class, and without VGG's last pooling."""
    last = model.layers[-1]
    output = last.input if isinstance(last, keras.layers.MaxPooling2D) else model.outputs[0]
    return keras.Model(model.inputs[0], output, name="trunk")


@contextlib.contextmanager
def loading_weights(backbone: str, source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Hubs, networks and file formats each fail in ways of their own.
        raise UserError(
            f"The weights for --backbone={backbone} could not be loaded from {source} "
            f"({first_line(error)}). Download them on any machine and give --weights=PATH: the "
            "model's folder, or its .safetensors or .weights.h5 file. --weights=none trains from "
            "random weights."
        ) from None
