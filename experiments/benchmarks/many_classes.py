"""Times `predict` with a made-up run that has iNaturalist's classes, ranks and vector width.

Its ResNet-50 sees few pixels, so that the work around the backbone stands out as on a GPU.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import bcn_keras
from bcn_keras.common.runtime import load_tensorflow
from bcn_keras.inference.novelty import Novelty
from bcn_keras.runs.record import MODEL, NOVELTY, RunRecord, write_arrays
from bcn_keras.training.recipe.options import TrainOptions
from experiments.benchmarks.timing import INAT_CLASSES, run_workload

IMAGE_SIZE = 32
CLASSES_PER_PARENT = (2000, 400, 150, 30, 8, 2)  # From a kingdom down to a genus.


def prepare(folder: str, photos: str) -> dict[str, float]:
    """Writes the run, and lets it answer one picture, so that its model is converted."""
    load_tensorflow()
    from bcn_keras.models.classifier import Classifier
    from bcn_keras.models.heads import Average

    backbone = bcn_keras.load_backbone("resnet50", IMAGE_SIZE, weights="none")
    flags = {name: flag.default for name, flag in TrainOptions.flags().items()}
    flags["image_size"] = IMAGE_SIZE
    labels = np.arange(INAT_CLASSES)
    record = RunRecord(
        request=flags,
        flags=flags,
        data_fingerprint="",
        class_names=[f"species {label}" for label in labels],
        class_counts=[2] * INAT_CLASSES,
        class_lineages=[[f"{n}-{label // n}" for n in CLASSES_PER_PARENT] for label in labels],
        finished=True,
        knows_novel=True,
    )
    record.write(Path(folder))
    Classifier.build(backbone, Average(), INAT_CLASSES).as_model().save(Path(folder, MODEL))
    width = backbone.output["mean"].shape[1]
    vectors = np.random.default_rng(0).random((2 * INAT_CLASSES, width), np.float32)
    write_arrays(Path(folder, NOVELTY), Novelty.from_vectors(vectors, labels.repeat(2)))
    bcn_keras.open_run(folder).predict(next(Path(photos).glob("*/*")))
    return {}


def predict(folder: str, photos: str) -> dict[str, float]:
    """Returns the speed of answering the photos, and the main thread's time for each."""
    run, count = bcn_keras.open_run(folder), len(list(Path(photos).glob("*/*")))
    run.predict(next(Path(photos).glob("*/*")))  # Opens the engines.
    began, used = time.perf_counter(), time.thread_time()
    with tempfile.TemporaryDirectory() as scratch:
        run.write_predictions(photos, Path(scratch, "answers.csv"))
    return {
        "pictures_per_second": count / (time.perf_counter() - began),
        "main_thread_ms": 1000 * (time.thread_time() - used) / count,
    }


if __name__ == "__main__":
    run_workload(prepare, predict)
