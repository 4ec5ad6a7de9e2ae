"""This package's side of the speed comparisons. `peers.py` has the other."""

import functools
import time
from pathlib import Path

from bcn_keras.runtime import loading_tensorflow
from experiments.benchmarks.timing import (
    ADAPTER_RANK,
    BATCH,
    CLASSES,
    PASSES,
    RESNETS,
    SIZE,
    TRANSFORMERS,
    seconds_per_call,
    serve,
)

with loading_tensorflow():
    import keras
    import numpy as np
    import tensorflow as tf

    from bcn_keras.backbones import build_backbone, describe
    from bcn_keras.data.feeds import Feed, picture_feed, training_batches
    from bcn_keras.data.picture_settings import PictureSettings
    from bcn_keras.data.sampling import Sampler
    from bcn_keras.features import engines
    from bcn_keras.features.inference import KerasEngine
    from bcn_keras.features.store import Stream
    from bcn_keras.finetune.blocks import Adapted, blocks_of, wrapped
    from bcn_keras.finetune.objective import Objective
    from bcn_keras.finetune.optimizers import SGD, AdamW
    from bcn_keras.finetune.settings import ObjectiveSettings, OptimizerSpec, StageSpec
    from bcn_keras.finetune.step import Stage, make_step
    from bcn_keras.models.acceleration import for_training, has_bfloat16
    from bcn_keras.models.classifier import Classifier
    from bcn_keras.models.settings import ModelSettings

SHAPE = (BATCH, SIZE, SIZE, 3)


def features(_: str) -> dict[str, float]:
    """Pictures a second, as every workload here gives. bfloat16 is left out on a CPU without it."""
    pixels, figures = np.random.default_rng(0).uniform(0, 255, SHAPE).astype(np.float32), {}
    for name in (*RESNETS, *TRANSFORMERS):
        backbone = build_backbone(describe(name), SIZE)
        for precision in ["float32"] + (name in TRANSFORMERS) * ["int8", "bfloat16"]:
            if engine := _engine(name, backbone, precision):
                seconds = seconds_per_call(functools.partial(_drain, engine, pixels))
                figures[f"features, {name}, {precision}"] = BATCH / seconds
    return figures


def _engine(name: str, backbone: keras.Model, precision: str) -> engines.Engine | None:
    if precision == "bfloat16":
        return KerasEngine(backbone, precision) if has_bfloat16() else None
    return engines.converted(("benchmark", name), lambda: backbone, precision == "int8")


def _drain(engine: engines.Engine, pixels: np.ndarray) -> None:
    list(engine(pixels))


def _classifier(name: str) -> Classifier:
    settings = ModelSettings(backbone=name, head="token" if name in TRANSFORMERS else "average")
    return Classifier.build(build_backbone(describe(name), SIZE), settings, CLASSES)


def training(_: str) -> dict[str, float]:
    figures = {}
    for name in RESNETS:
        model = for_training(_classifier(name).as_model())
        figures[f"training step, {name}"] = BATCH / _step(model, SGD(1e-4, 0.9, 1e-4))
    classifier = _classifier("dinov2_small")
    classifier.backbone.trainable = False
    adapted = [Adapted(block, ADAPTER_RANK, 0) for block in blocks_of(classifier.backbone)]
    model = wrapped(classifier.as_model(), adapted)
    return figures | {"adapter step, dinov2_small": BATCH / _step(model, AdamW(1e-4, 0.01))}


def _step(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> float:
    pixels = tf.random.uniform(SHAPE, 0, 255)
    stream = Stream(
        Feed(np.arange(BATCH), lambda row, _: pixels[row]), tf.distribute.get_strategy()
    )
    sampler, settings = Sampler(np.zeros(BATCH, np.int32), BATCH), ObjectiveSettings()
    spec = StageSpec(
        "full", 1, "everything", 10**6, BATCH, "instance", 0, settings, OptimizerSpec("sgd", 1e-4)
    )
    stage = Stage(spec, stream, sampler, model, Objective(settings, np.ones(CLASSES)), optimizer)
    stage.optimizer.build(stage.trained)
    step, batches = make_step(stage), stage.batches(0)
    return seconds_per_call(lambda: step(batches, tf.constant(0.0)))


def pipeline(photos: str) -> dict[str, float]:
    files = list(map(str, sorted(Path(photos).iterdir()))) * PASSES
    feed = picture_feed(files, PictureSettings(SIZE, augmentation="resized_crop"))
    sampler = Sampler(np.zeros(len(files), np.int32), BATCH)
    steps = range(sampler.steps_per_epoch)
    batches = training_batches(feed, sampler, steps, np.arange(BATCH), BATCH).take(len(steps))
    start = time.perf_counter()
    count = sum(len(labels) for _, labels in batches)
    return {"input pipeline, 12 megapixels": count / (time.perf_counter() - start)}


if __name__ == "__main__":
    serve(features, training, pipeline)
