"""Seeds a job, without disturbing the random numbers of the script that has called it."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR


def seed_new_layers(seed: int) -> None:
    """Decides the weights and dropout of the layers that are made from now on.

    `keras.utils.set_random_seed` would also seed TensorFlow, which cannot be undone. No job draws
    from its global generator.
    """
    random.seed(seed)
    np.random.seed(seed)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, None)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Puts Python's, NumPy's and Keras's global generators back as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    keras_generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, None)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, keras_generator)
