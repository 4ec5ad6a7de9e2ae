"""The usual probes, as peers: scikit-learn on a frozen backbone, and SigLIP 2's names alone.

python -m experiments.benchmarks.probes probes RUN

They get the data, framing and dtype of that run, and its features where the cache has them.
"""

import dataclasses

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import IMAGE_SIZE, run_workload

with loading_tensorflow():
    import numpy as np
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.preprocessing import normalize

    from bcn_keras.features.names import class_vectors
    from bcn_keras.features.store import FeatureStore
    from bcn_keras.models.backbones import build_backbone, describe
    from bcn_keras.runs.stored_run import StoredRun


def probes(folder: str) -> dict[str, float]:
    """Returns each peer's balanced test accuracy, and the sizes of `train` and `test`."""
    run = StoredRun.open(folder)
    dataset = run.dataset().usable()
    train, test = dataset.split("train"), dataset.split("test")
    pictures = dataclasses.replace(run.pictures, image_size=IMAGE_SIZE)
    figures = {}
    for name in ("dinov2_small", "siglip2_base"):
        spec = describe(name)
        store = FeatureStore(build_backbone(spec, IMAGE_SIZE), pictures, dtype=run.record.precision)
        train_vectors, test_vectors = store.vectors(train), store.vectors(test)
        predictions = _ridge_predictions(train_vectors, train.labels, test_vectors)
        figures[f"{name} probe"] = balanced_accuracy_score(test.labels, predictions)
        if spec.embed_texts:
            similarities = test_vectors @ class_vectors(spec, dataset.class_names).T
            predictions = similarities.argmax(axis=1)
            figures[f"{name} names"] = balanced_accuracy_score(test.labels, predictions)
    return figures | {"train": len(train), "test": len(test)}


def _ridge_predictions(
    train_vectors: np.ndarray, labels: np.ndarray, test_vectors: np.ndarray
) -> np.ndarray:
    """Classifies the test vectors by ridge regression on centred vectors of unit length.

    Leave-one-out cross-validation on the training vectors chooses the penalty.
    """
    centre = train_vectors.mean(axis=0)
    ridge = RidgeClassifierCV(np.logspace(-2, 2, 9), class_weight="balanced")
    ridge.fit(normalize(train_vectors - centre), labels)
    return ridge.predict(normalize(test_vectors - centre))


if __name__ == "__main__":
    run_workload(probes)
