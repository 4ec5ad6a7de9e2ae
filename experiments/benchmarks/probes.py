"""The usual probes, as peers: scikit-learn on a frozen backbone, and SigLIP 2's names alone.

python -m experiments.benchmarks.probes probes RUN

They get the data, framing and precision of that run, and its features where the cache has them.
"""

import dataclasses

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import SIZE, serve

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
    """Balanced test accuracy. Leave-one-out on the training pictures chooses each penalty."""
    run, figures = StoredRun.open(folder), {}
    dataset, pictures = run.dataset().usable(), dataclasses.replace(run.pictures, image_size=SIZE)
    train, test = dataset.split("train"), dataset.split("test")
    for name in ("dinov2_small", "siglip2_base"):
        spec = describe(name)
        store = FeatureStore(build_backbone(spec, SIZE), pictures, dtype=run.record.precision)
        seen, unseen = store.vectors(train), store.vectors(test)
        centre = seen.mean(axis=0)
        ridge = RidgeClassifierCV(np.logspace(-2, 2, 9), class_weight="balanced")
        answers = ridge.fit(normalize(seen - centre), train.labels).predict(
            normalize(unseen - centre)
        )
        figures[f"{name} probe"] = balanced_accuracy_score(test.labels, answers)
        if spec.embed_texts:
            answers = (unseen @ class_vectors(spec, dataset.class_names).T).argmax(axis=1)
            figures[f"{name} names"] = balanced_accuracy_score(test.labels, answers)
    return figures | {"train": len(train), "test": len(test)}


if __name__ == "__main__":
    serve(probes)
