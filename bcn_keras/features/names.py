"""What a text tower makes of the classes' names."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from bcn_keras.backbones.spec import BackboneSpec
from bcn_keras.files import atomic, cache_folder, printable

LEADING_NUMBER = re.compile(r"^\d+[._)]\s*(?=[^\W\d])")  # As in 003.Ivory_Gull, and not 7-Up.
WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z]{2})(?=[A-Z][a-z])")


def caption(name: str) -> str:
    """`Fruit/Apple/Pink-Lady` is "a photo of a pink lady apple."."""
    *parents, own = (
        WORD_BREAK.sub(" ", LEADING_NUMBER.sub("", part)).lower().split()
        for part in name.split("/")
    )
    kind = [word for parent in parents[-1:] for word in parent if word not in own]
    return f"a photo of a {' '.join(own + kind)}."


def class_vectors(
    spec: BackboneSpec, names: Sequence[str], descriptions: Sequence[str] = ()
) -> np.ndarray:
    """A unit vector for each class, from its description or else its name."""
    assert spec.embed_texts
    described = zip(names, descriptions or [""] * len(names), strict=True)
    texts = [printable(description or caption(name)) for name, description in described]
    key = hashlib.sha256(repr((spec.weights, spec.config, texts)).encode()).hexdigest()[:16]
    path = cache_folder("names") / f"{key}.npy"
    if spec.weights.revision and path.exists():  # Other weights may have changed since.
        return np.load(path)
    with spec.weights.loading():
        vectors = spec.embed_texts(spec, texts)
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    with atomic(path) as draft:
        np.save(draft, vectors)
    return vectors
