"""The workloads of this package in the speed comparisons. `peers.py` has those of the other side.

Each returns pictures a second.
"""

import functools

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import (
    ADAPTER_RANK,
    BATCH_SIZE,
    IMAGE_SIZE,
    NUM_CLASSES,
    RESNETS,
    STUDENT,
    TRANSFORMERS,
    run_workload,
    seconds_per_call,
)

with loading_tensorflow():
    import keras
    import numpy as np
    import tensorflow as tf

    from bcn_keras.common.workers import Workers
    from bcn_keras.features.engine import Engine, OnnxEngine, open_engine
    from bcn_keras.features.pipeline import InputPipeline
    from bcn_keras.images.framing import PictureSpec
    from bcn_keras.models.backbones import build_backbone, describe
    from bcn_keras.models.classifier import Classifier
    from bcn_keras.models.graphs import for_training, has_bfloat16
    from bcn_keras.models.heads import Average, Token
    from bcn_keras.training.recipe.stages import FullStage
    from bcn_keras.training.tuning.blocks import AdaptedBlock, blocks_of, with_wrapped_blocks
    from bcn_keras.training.tuning.optimizers import SGD, AdamW
    from bcn_keras.training.tuning.sampling import Sampler
    from bcn_keras.training.tuning.step import BatchLoss, Stage, make_step

PIXELS = np.random.default_rng(0).integers(
    0, 256, (BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8
)


def features() -> dict[str, float]:
    """Returns the speed of each frozen backbone, in each dtype that this machine has for it."""
    figures = {}
    for name in (*RESNETS, *TRANSFORMERS):
        backbone = build_backbone(describe(name), IMAGE_SIZE)
        dtypes = ["float32", "int8", "bfloat16"] if name in TRANSFORMERS else ["float32"]
        for dtype in dtypes:
            engine = _engine_in_dtype(name, backbone, dtype)
            if engine is not None:
                seconds = seconds_per_call(functools.partial(_run_batch, engine))
                figures[f"features, {name}, {dtype}"] = BATCH_SIZE / seconds
    return figures


def _engine_in_dtype(name: str, backbone: keras.Model, dtype: str) -> Engine | None:
    """Opens an engine, or returns `None` if it would emulate `dtype` or quietly use float32."""
    if dtype == "bfloat16" and not has_bfloat16():
        return None
    engine = open_engine(("benchmark", name), lambda: backbone, dtype)
    if dtype == "int8" and not isinstance(engine, OnnxEngine):
        return None
    return engine


def _run_batch(engine: Engine) -> None:
    list(engine(PIXELS))


def training() -> dict[str, float]:
    """Returns the speed of training the ResNets, the student, and DINOv2's adapters."""
    figures = {}
    for name in RESNETS:
        model = for_training(_build_classifier(name).as_model())
        sgd = SGD(learning_rate=1e-4, momentum=0.9, decay=1e-4)
        figures[f"training step, {name}"] = _training_speed(model, sgd)

    student = for_training(_build_classifier(STUDENT).as_model())
    figures[f"training step, {STUDENT}"] = _training_speed(student, AdamW(1e-4, decay=0.01))

    classifier = _build_classifier("dinov2_small")
    classifier.backbone.trainable = False
    blocks = [AdaptedBlock(block, ADAPTER_RANK, seed=0) for block in blocks_of(classifier.backbone)]
    model = with_wrapped_blocks(classifier.as_model(), blocks)
    figures["adapter step, dinov2_small"] = _training_speed(model, AdamW(1e-4, decay=0.01))
    return figures


def _build_classifier(name: str) -> Classifier:
    """Builds a linear head on the named backbone."""
    head = Token() if name in TRANSFORMERS else Average()
    return Classifier.build(build_backbone(describe(name), IMAGE_SIZE), head, NUM_CLASSES)


def _training_speed(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> float:
    """Returns the pictures a second of training steps on pixels that are in memory."""
    spec = FullStage(batch_size=BATCH_SIZE)
    labels = np.zeros(BATCH_SIZE, np.int32)
    stage = Stage(
        spec=spec,
        pipeline=InputPipeline(BATCH_SIZE, PIXELS.__getitem__, Workers()),
        framing=PictureSpec(IMAGE_SIZE),
        sampler=Sampler(labels, BATCH_SIZE),
        model=model,
        loss=BatchLoss(spec.objective, np.ones(NUM_CLASSES)),
        optimizer=optimizer,
    )
    optimizer.build(stage.trained)
    step = make_step(stage)
    passes = [(tf.constant(PIXELS), tf.constant(labels))]
    return BATCH_SIZE / seconds_per_call(lambda: step(passes, tf.constant(0.0)).numpy())


if __name__ == "__main__":
    run_workload(features, training)
