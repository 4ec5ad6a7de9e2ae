"""Reads picture files for their digests and faults, and caches that until a file changes."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bcn_keras.common.cache import cache_entry
from bcn_keras.common.cache_table import CacheTable
from bcn_keras.common.console import progress
from bcn_keras.common.hardware import cores
from bcn_keras.common.parallel import for_each_file, in_lists, in_processes
from bcn_keras.common.stamps import stamp
from bcn_keras.images.boxes import Box, box_text
from bcn_keras.images.decoding import UnreadableError, decode, read_file
from bcn_keras.images.digests import file_digests, picture_digest
from bcn_keras.images.encoding import Encoding

VERSION = 6  # Rises when the same file would get another inspection.
PICTURES_PER_CORE = 256  # Between two writes to the cache.
REPLACED = "the file holds another picture now"

FileAndBox = tuple[str, Box]


class Inspection(NamedTuple):
    """A file's digest and what decoding it showed, or what is wrong with it.

    The cache stores the fields in this order.

    Attributes:
        digest: The picture's digest, in which metadata plays no part.
        encoding: The fields of its `Encoding`, if it was decoded and not only hashed.
        extent: The fields of its samples' `Extent`, if it has one.
        problem: Why it cannot be used. It is empty for a good picture.
        file_digests: The digests that runs of older formats know it by.
    """

    digest: str = ""
    encoding: Sequence[Any] | None = None
    extent: Sequence[Any] | None = None
    problem: str = ""
    file_digests: Sequence[str] = ()

    def is_of(self, digest: str) -> bool:
        """Returns whether this is the picture that some run, of any format, knows by `digest`."""
        return digest == self.digest or digest in self.file_digests


class ListedPicture(NamedTuple):
    """A picture to inspect, with the digest that it should have. That is empty if any will do."""

    path: str
    box: Box
    expected_digest: str


def inspect_all(
    pictures: Sequence[ListedPicture], decodes: bool, job_size: int = 0
) -> Iterator[Inspection]:
    """Yields each picture's inspection, with a problem if it has not the expected digest.

    Args:
        pictures: The pictures. Only the files that the cache does not know are opened.
        decodes: Whether to check that each one decodes, and not only to hash it.
        job_size: The number of pictures in the whole job, if these are only some of them.
    """
    stamps = for_each_file(stamp, [picture.path for picture in pictures])
    with progress("Checking" if decodes else "Identifying", len(pictures)) as bar:
        for chunk in in_lists(zip(pictures, stamps, strict=True), PICTURES_PER_CORE * cores()):
            keys = {
                (path, box): file_stamp + box_text(box).encode()
                for (path, box, _), file_stamp in chunk
            }
            inspections = _inspect_with_cache(keys, decodes, max(job_size, len(pictures)))
            for (path, box, expected_digest), _ in chunk:
                found = inspections[path, box]
                if not expected_digest or found.is_of(expected_digest):
                    yield found
                else:
                    yield Inspection(expected_digest, problem=found.problem or REPLACED)
            bar.update(len(chunk))


def cached_inspections() -> CacheTable:
    """Returns the table from a file's stamp and box to its inspection, as JSON."""
    return CacheTable(cache_entry("pictures", VERSION))


def _inspect_with_cache(
    keys: dict[FileAndBox, bytes], decodes: bool, job_size: int
) -> dict[FileAndBox, Inspection]:
    """Returns pictures' inspections: from the cache, by their `keys`, or else from their files.

    Only good pictures are cached, so a bad one is tried again the next time.
    """
    table = cached_inspections()
    cached = table.get(list(keys.values()))
    known = {}
    for picture, key in keys.items():
        if key in cached:
            found = Inspection(*json.loads(cached[key]))
            if found.encoding or not decodes:
                known[picture] = found

    unknown = [picture for picture in keys if picture not in known]
    inspect = functools.partial(_inspect_files, decodes=decodes)
    fresh = dict(zip(unknown, in_processes(inspect, unknown, job_size), strict=True))
    good = {picture: found for picture, found in fresh.items() if not found.problem}
    table.put({keys[picture]: json.dumps(found).encode() for picture, found in good.items()})
    return known | fresh


def _inspect_files(pictures: list[FileAndBox], decodes: bool) -> list[Inspection]:
    """Reads a few files at once, and then inspects them one after the other."""
    files = for_each_file(_contents_or_error, [path for path, _ in pictures])
    return [
        _inspect(contents, box, decodes) for contents, (_, box) in zip(files, pictures, strict=True)
    ]


def _contents_or_error(path: str) -> bytes | UnreadableError:
    try:
        return read_file(path)
    except UnreadableError as error:
        return error


def _inspect(contents: bytes | UnreadableError, box: Box, decodes: bool) -> Inspection:
    """Hashes a file. If `decodes`, it checks that the picture in its `box` decodes too."""
    if isinstance(contents, UnreadableError):
        return Inspection(problem=str(contents))
    hashed = Inspection(picture_digest(contents), file_digests=file_digests(contents))
    if not decodes:
        return hashed
    try:
        decoded = decode(contents, box=box, min_side=1)
    except UnreadableError as error:
        return Inspection(problem=str(error))
    encoding = Encoding.of(contents, decoded.picture, is_box=bool(box))
    return hashed._replace(encoding=encoding, extent=decoded.extent)
