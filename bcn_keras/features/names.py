"""What a text tower makes of the classes' names."""

import re
from collections.abc import Sequence

import numpy as np

from bcn_keras.common.cache import cache_entry, read_checked, write_checked
from bcn_keras.common.files import printable
from bcn_keras.images.digests import digest_of
from bcn_keras.models.backbones.spec import BackboneSpec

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
    # A file for each text, so that an added class costs only its own.
    entry = cache_entry("names", spec.weights, spec.config)
    paths = {text: entry / digest_of(text.encode()) for text in texts}
    # Weights without a revision may have changed since.
    stored = {text: read_checked(path) for text, path in paths.items() if spec.weights.revision}
    vectors = {text: np.frombuffer(each, np.float32) for text, each in stored.items() if each}
    if new := [text for text in paths if text not in vectors]:
        with spec.weights.loading():
            embedded = spec.embed_texts(spec, new)
        for text, vector in zip(new, embedded, strict=True):
            vectors[text] = (vector / np.linalg.norm(vector)).astype(np.float32)
            write_checked(paths[text], vectors[text].tobytes())
    return np.stack([vectors[text] for text in texts])
