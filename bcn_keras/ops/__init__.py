"""The maths as pure functions, on `keras.ops` and NumPy alone."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any  # Each Keras back end has a class of its own.
Shape: TypeAlias = tuple[Any, ...]
