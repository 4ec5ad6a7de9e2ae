"""Opens every picture once before it is used, so that a bad one cannot end a long run."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bcn_keras.console import caveat, progress, some
from bcn_keras.data.boxes import Box, box_text
from bcn_keras.data.conversion import convert, needs_conversion
from bcn_keras.data.dataset import Dataset, digest_of
from bcn_keras.data.decoding import decode
from bcn_keras.data.depth import warn_of_guesses
from bcn_keras.data.identity import REPLACED
from bcn_keras.data.known_good import KnownGood, stamp
from bcn_keras.data.pixels import UnreadableError, decoding, read_file
from bcn_keras.errors import UserError
from bcn_keras.files import atomic, cache_folder
from bcn_keras.hardware import cores

CHUNK = 512  # Pictures between two writes to the cache.
GUESSED = ".guessed.png"  # Ends the name of a copy whose brightness is a guess.


class Checked(NamedTuple):
    """The file to decode and the digest of the user's own, or what is wrong with the picture."""

    file: str = ""
    digest: str = ""
    problem: str = ""


def check_pictures(dataset: Dataset, strict: bool = False) -> Dataset:
    """Like `sort_out`, and names the labelled pictures that cannot be used."""
    checked = sort_out(dataset)
    labelled = checked.take(checked.labels >= 0)
    if problems := [
        f"{x.path} ({x.problem})" for x in labelled.take(~labelled.is_usable).records()
    ]:
        count = f"{len(problems):,} of {len(labelled):,} pictures"
        if strict or len(problems) == len(labelled):
            raise UserError(f"{count} cannot be read. Mend or remove them: {some(problems)}.")
        caveat(f"Skipping {count} that cannot be read: {some(problems, 20)}.")
    return checked


def sort_out(dataset: Dataset) -> Dataset:
    """With the `files`, `digests` and `problems` of its labelled pictures filled in."""
    files, digests, problems = (
        x.copy() for x in (dataset.files, dataset.digests, dataset.problems)
    )
    rows = np.flatnonzero(dataset.labels >= 0)
    paths, boxes = dataset.paths[rows].tolist(), dataset.boxes[rows].tolist()
    checks = progress(
        "Checking", len(rows), iterable=check_files(paths, cache_folder("pictures"), boxes)
    )
    for checked, row in zip(checks, rows, strict=True):
        problems[row] = checked.problem or (
            REPLACED if digests[row] not in ("", checked.digest) else ""
        )
        if not problems[row]:
            files[row], digests[row] = checked.file, checked.digest
    return dataclasses.replace(dataset, files=files, digests=digests, problems=problems)


def check_files(paths: Sequence[str], copies: Path, boxes: Sequence[Box] = ()) -> Iterator[Checked]:
    """Checks in parallel. A good file is remembered in `copies` until its size or time differs."""
    check = functools.partial(_check, copies=copies, decode_small=_small_decoder())
    pictures, guessed = zip(paths, boxes or itertools.repeat(()), strict=False), []
    with contextlib.closing(KnownGood(copies)) as known, ThreadPoolExecutor(cores()) as pool:
        while chunk := list(itertools.islice(pictures, CHUNK)):
            stamps = {(path, box): stamp(path) + box_text(box).encode() for path, box in chunk}
            results = {}
            for picture in chunk:
                if recalled := known.recall(stamps[picture]):
                    digest, copy = recalled
                    results[picture] = Checked(copy or picture[0], digest)
            new = [picture for picture in stamps if picture not in results]
            results.update(zip(new, pool.map(lambda each: check(*each), new), strict=True))
            known.add(
                (stamps[path, box], digest, "" if file == path else file)
                for path, box in new
                for file, digest, problem in [results[path, box]]
                if not problem
            )
            guessed += [path for path, box in chunk if results[path, box].file.endswith(GUESSED)]
            yield from map(results.__getitem__, chunk)
    warn_of_guesses(guessed)


@functools.cache
def _small_decoder() -> Callable[[tf.Tensor], tf.Tensor]:
    function = tf.function(lambda contents: decode(contents, min_side=1), autograph=False)
    return function.get_concrete_function(tf.TensorSpec((), tf.string))


def _check(
    path: str, box: Box, copies: Path, decode_small: Callable[[tf.Tensor], tf.Tensor]
) -> Checked:
    try:
        contents = read_file(path)
        if not (box or needs_conversion(contents)):
            # The errors quote raw bytes.
            with contextlib.suppress(tf.errors.OpError, UnicodeDecodeError), tf.device("CPU"):
                decode_small(tf.constant(contents))
                return Checked(path, digest_of(contents))
        with decoding():
            plain, is_guess = convert(contents, box)
    except UnreadableError as error:
        return Checked(problem=str(error))
    # Named by its own contents, so that features of another way of converting are not reused.
    copy = copies / (digest_of(plain) + (GUESSED if is_guess else ".png"))
    with atomic(copy) as draft:
        draft.write_bytes(plain)
    return Checked(str(copy), digest_of(contents))
