"""Helpers that the tests of the layouts share."""

import json
import os
import shlex

import pytest

from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import QuestionError
from bcn_keras.readers.reading import read_dataset
from tests.helpers import touch

# The right reading of most tests' data, as each picture's name, class and split.
PETS = [("1.jpg", "cat", "train"), ("2.jpg", "dog", "train"), ("3.jpg", "cat", "test")]
PETS_WITH_VAL = [(name, label, split.replace("test", "val")) for name, label, split in PETS]


def write(folder, pictures, files=None):
    """Writes empty pictures and files of text or JSON into `folder`, and returns it."""
    touch(folder, *pictures)
    for name, contents in (files or {}).items():
        put(folder / name, contents)
    return folder


def put(path, contents):
    """Writes a text, or anything else as JSON, and returns the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = contents if isinstance(contents, str) else json.dumps(contents)
    path.write_text(text, "utf-8")
    return path


def read(data, **flags):
    """Reads a path as `--data`, with further flags."""
    return read_dataset(DataOptions(data=str(data), **flags))


def found(data, **flags):
    """Returns the name, class and split of each listed picture that exists."""
    dataset = read(data, **flags)
    rows = zip(dataset.paths, dataset.labels, dataset.splits, strict=True)
    return sorted(
        (os.path.basename(path), dataset.class_names[label], str(split))
        for path, label, split in rows
        if os.path.exists(path)
    )


def answers(data):
    """Returns the classes that each choice of a question gives, once it is pasted into a shell."""
    with pytest.raises(QuestionError) as question:
        read(data)
    classes = {}
    for line in str(question.value).splitlines()[1:]:
        flags, shown = line.strip().split("   gives ")
        pairs = (word.removeprefix("--").split("=", 1) for word in shlex.split(flags))
        given = {name: int(value) if name == "class_depth" else value for name, value in pairs}
        names = read(**{"data": data} | given).class_names
        assert shown == ", ".join(names)
        classes[flags.replace(f"{data}/", "")] = names
    return classes
