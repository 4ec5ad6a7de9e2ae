"""This package's side of the speed comparisons. `peers.py` has the other."""

import functools
import itertools
import time
from pathlib import Path

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import (
    ADAPTER_RANK,
    BATCH,
    CLASSES,
    PASSES,
    RESNETS,
    SIZE,
    STUDENT,
    TRANSFORMERS,
    seconds_per_call,
    serve,
)

with loading_tensorflow():
    import keras
    import numpy as np
    import tensorflow as tf

    from bcn_keras.common.workers import Workers
    from bcn_keras.dataset.identity import identified
    from bcn_keras.dataset.table import Dataset, Record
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

PIXELS = np.random.default_rng(0).integers(0, 256, (BATCH, SIZE, SIZE, 3), np.uint8)


def features(_: str) -> dict[str, float]:
    """Pictures a second, as every workload here gives. bfloat16 is left out on a CPU without it."""
    figures = {}
    for name in (*RESNETS, *TRANSFORMERS):
        backbone = build_backbone(describe(name), SIZE)
        for dtype in ["float32"] + (name in TRANSFORMERS) * ["int8", "bfloat16"]:
            if engine := _engine(name, backbone, dtype):
                seconds = seconds_per_call(functools.partial(_drain, engine))
                figures[f"features, {name}, {dtype}"] = BATCH / seconds
    return figures


def _engine(name: str, backbone: keras.Model, dtype: str) -> Engine | None:
    """`None` where the work would quietly be done in float32, or be emulated."""
    if dtype == "bfloat16" and not has_bfloat16():
        return None
    engine = open_engine(("benchmark", name), lambda: backbone, dtype)
    return engine if dtype != "int8" or isinstance(engine, OnnxEngine) else None


def _drain(engine: Engine) -> None:
    list(engine(PIXELS))


def _classifier(name: str) -> Classifier:
    head = Token() if name in TRANSFORMERS else Average()
    return Classifier.build(build_backbone(describe(name), SIZE), head, CLASSES)


def training(_: str) -> dict[str, float]:
    figures = {}
    for name in RESNETS:
        model = for_training(_classifier(name).as_model())
        figures[f"training step, {name}"] = BATCH / _step(model, SGD(1e-4, 0.9, 1e-4))
    student = for_training(_classifier(STUDENT).as_model())
    figures[f"training step, {STUDENT}"] = BATCH / _step(student, AdamW(1e-4, 0.01))
    classifier = _classifier("dinov2_small")
    classifier.backbone.trainable = False
    adapted = [AdaptedBlock(block, ADAPTER_RANK, 0) for block in blocks_of(classifier.backbone)]
    model = with_wrapped_blocks(classifier.as_model(), adapted)
    return figures | {"adapter step, dinov2_small": BATCH / _step(model, AdamW(1e-4, 0.01))}


def _stage(
    stream: InputPipeline, model: keras.Model, optimizer: keras.optimizers.Optimizer
) -> Stage:
    spec, labels = FullStage(batch_size=BATCH), np.zeros(stream.count, np.int32)
    loss = BatchLoss(spec.objective, np.ones(CLASSES))
    return Stage(spec, stream, Sampler(labels, BATCH), model, loss, optimizer)


def _step(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> float:
    stage = _stage(InputPipeline(BATCH, lambda row, _: PIXELS[row], Workers()), model, optimizer)
    optimizer.build(stage.trained)
    step, batches = make_step(stage), stage.batches(0)
    return seconds_per_call(lambda: step(batches, tf.constant(0.0)))


def pipeline(photos: str) -> dict[str, float]:
    # With their digests, since training checks a file against its own at each read.
    records = identified([Record(str(path), "photo") for path in Path(photos).iterdir()])
    pictures = Dataset.from_records(records * PASSES)
    stream = InputPipeline.of_pictures(
        pictures, PictureSpec(SIZE), Workers(), augmentation="resized_crop"
    )
    stage = _stage(stream, model=None, optimizer=None)
    batches = itertools.islice(stage.batches(0), stage.sampler.steps_per_epoch)
    start = time.perf_counter()
    count = sum(len(labels) for _, labels in batches)
    return {"input pipeline, 12 megapixels": count / (time.perf_counter() - start)}


if __name__ == "__main__":
    serve(features, training, pipeline)
