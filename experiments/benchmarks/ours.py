"""This package's side of the speed comparisons. `peers.py` has the other."""

import tempfile
import time
from pathlib import Path

from bcn_keras.runtime import loading_tensorflow
from experiments.benchmarks.timing import BATCH, SIZE, seconds_per_call, serve

with loading_tensorflow():
    import numpy as np
    import tensorflow as tf

    from bcn_keras.backbones import build_backbone, describe
    from bcn_keras.data.feeds import Feed, picture_feed, training_batches
    from bcn_keras.data.picture_settings import PictureSettings
    from bcn_keras.data.sampling import Sampler
    from bcn_keras.features.store import Stream
    from bcn_keras.finetune.objective import Objective
    from bcn_keras.finetune.optimizers import SGD
    from bcn_keras.finetune.settings import ObjectiveSettings, OptimizerSpec, StageSpec
    from bcn_keras.finetune.step import Stage, make_step
    from bcn_keras.models.acceleration import for_inference, for_training
    from bcn_keras.models.classifier import Classifier
    from bcn_keras.models.settings import ModelSettings
    from bcn_keras.runs.record import RunRecord
    from bcn_keras.runs.run import Run
    from bcn_keras.serving.saved_model import export

CLASSES = 1000  # As timm's classifier has.


def speeds(photos: str) -> dict[str, float]:
    """Pictures a second."""
    pixels, figures = tf.random.uniform((BATCH, SIZE, SIZE, 3), 0, 255), {}
    for name in ("resnet18", "resnet50", "dinov2_small"):
        settings = ModelSettings(backbone=name)
        classifier = Classifier.build(build_backbone(describe(name), SIZE), settings, CLASSES)
        figures[f"features, {name}"] = BATCH / _features(classifier, pixels)
        figures[f"JPEG bytes to scores, {name}"] = BATCH / _exported(
            classifier, Path(photos, "small")
        )
        if name != "dinov2_small":
            figures[f"training step, {name}"] = BATCH / _training_step(classifier, pixels)
    return figures | {"input pipeline, 12 megapixels": _pipeline(Path(photos, "large"))}


def _features(classifier: Classifier, pixels: tf.Tensor) -> float:
    forward = tf.function(for_inference(classifier.backbone), autograph=False)
    return seconds_per_call(lambda: forward(pixels))


def _exported(classifier: Classifier, photos: Path) -> float:
    record = RunRecord({}, {}, "", list(map(str, range(CLASSES))), [1] * CLASSES)
    contents = tf.constant([path.read_bytes() for path in sorted(photos.iterdir())])
    with tempfile.TemporaryDirectory() as folder:
        loaded = tf.saved_model.load(export(Run(classifier.as_model(), record), Path(folder), 5))
    return seconds_per_call(lambda: loaded.signatures["serving_default"](image_bytes=contents))


def _training_step(classifier: Classifier, pixels: tf.Tensor) -> float:
    stream = Stream(
        Feed(np.arange(BATCH), lambda row, _: pixels[row]), tf.distribute.get_strategy()
    )
    sampler, settings = Sampler(np.zeros(BATCH, np.int32), BATCH), ObjectiveSettings()
    spec = StageSpec(
        "full", 1, "everything", 10**6, BATCH, "instance", 0, settings, OptimizerSpec("sgd", 1e-4)
    )
    model, objective = for_training(classifier.as_model()), Objective(settings, np.ones(CLASSES))
    stage = Stage(spec, stream, sampler, model, objective, SGD(1e-4, 0.9, 1e-4))
    stage.optimizer.build(stage.trained)
    step, batches = make_step(stage), stage.batches(0)
    return seconds_per_call(lambda: step(batches, tf.constant(0.0)))


def _pipeline(photos: Path) -> float:
    files = list(map(str, sorted(photos.iterdir()))) * 6
    feed = picture_feed(files, PictureSettings(SIZE, augmentation="resized_crop"))
    sampler = Sampler(np.zeros(len(files), np.int32), BATCH)
    steps = range(sampler.steps_per_epoch)
    batches = training_batches(feed, sampler, steps, np.arange(BATCH), BATCH).take(len(steps))
    start = time.perf_counter()
    return sum(len(labels) for _, labels in batches) / (time.perf_counter() - start)


if __name__ == "__main__":
    serve(speeds)
