"""Times the step of `inat.flags` on a GPU, with Keras on JAX. `peers.gpu_step` times timm.

It needs no TensorFlow. JAX compiles the same Keras layers with XLA, as `train` does on a GPU. The
batch already lies on the device, so the figures are the speeds that the input must keep up with.

KERAS_BACKEND=jax python -m experiments.benchmarks.gpu_step pictures_per_second
"""

import itertools

import keras
import numpy as np

from bcn_keras.layers import BCNRegularizer
from bcn_keras.models.backbones import build_backbone, describe
from experiments.benchmarks.timing import (
    GPU_BATCH_SIZES,
    GPU_STEPS_PER_CALL,
    IMAGE_SIZE,
    INAT_CLASSES,
    run_workload,
    seconds_per_call,
)

POLICIES = ("float32", "mixed_bfloat16")


def pictures_per_second() -> dict[str, float]:
    """Returns the pictures a second of ResNet-50 with BCN, for each dtype policy and batch size."""
    return {
        f"{policy}, batch {size}": _speed(policy, size)
        for policy, size in itertools.product(POLICIES, GPU_BATCH_SIZES)
    }


def _speed(policy: str, batch_size: int) -> float:
    import jax

    keras.config.set_dtype_policy(policy)
    backbone = build_backbone(describe("resnet50", "none"), IMAGE_SIZE)
    keras.config.set_dtype_policy("float32")
    logits = keras.layers.Dense(INAT_CLASSES)(backbone.output["mean"])
    counts = np.geomspace(1000, 2, INAT_CLASSES).astype(int)
    model = keras.Model(backbone.input, BCNRegularizer(counts, strength=2.0)(logits))
    optimizer = keras.optimizers.SGD(1e-4, momentum=0.9)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    shape = (batch_size, IMAGE_SIZE, IMAGE_SIZE, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    batch = jax.device_put((pixels, np.arange(batch_size)))
    model._symbolic_build(data_batch=batch)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in groups)
    train_step = jax.jit(model.train_step, donate_argnums=0)

    def take_steps() -> None:
        nonlocal state
        for _ in range(GPU_STEPS_PER_CALL):
            _, state = train_step(state, batch)
        jax.block_until_ready(state)

    return GPU_STEPS_PER_CALL * batch_size / seconds_per_call(take_steps)


if __name__ == "__main__":
    run_workload(pictures_per_second)
