"""Embeds the classes' names with a backbone's text encoder, to compare them with pictures."""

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
    """Turns a class's name into a sentence for the text encoder.

    `Fruit/Apple/Pink-Lady` becomes "a photo of a pink lady apple."
    """
    *parents, words = map(_words, name.split("/"))
    if parents:
        words += [word for word in parents[-1] if word not in words]
    return f"a photo of a {' '.join(words)}."


def _words(name: str) -> list[str]:
    return WORD_BREAK.sub(" ", LEADING_NUMBER.sub("", name)).lower().split()


def class_vectors(
    spec: BackboneSpec, names: Sequence[str], descriptions: Sequence[str] = ()
) -> np.ndarray:
    """Returns a unit vector for each class, from its description or else its name."""
    assert spec.embed_texts
    described = zip(names, descriptions or [""] * len(names), strict=True)
    texts = [printable(description or caption(name)) for name, description in described]
    # A file for each text, so that an added class costs only its own.
    entry = cache_entry("names", spec.weights, spec.config)
    paths = {text: entry / digest_of(text.encode()) for text in texts}
    vectors = {}
    if spec.weights.revision:  # Weights without one may have changed since they were cached.
        for text, path in paths.items():
            cached = read_checked(path)
            if cached:
                vectors[text] = np.frombuffer(cached, np.float32)
    new = [text for text in paths if text not in vectors]
    if new:
        with spec.weights.loading():
            embedded = spec.embed_texts(spec, new)
        for text, vector in zip(new, embedded, strict=True):
            vectors[text] = (vector / np.linalg.norm(vector)).astype(np.float32)
            write_checked(paths[text], vectors[text].tobytes())
    return np.stack([vectors[text] for text in texts])
