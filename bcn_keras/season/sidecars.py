"""Writes labels as keywords in XMP sidecars, for `predict --xmp`.

A sidecar records which of its keywords this module has added. So a later call replaces only those,
and whatever a person has added or deleted stays as they left it.
"""

import dataclasses
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.parsers.expat import ExpatError

from bcn_keras.common.console import log, progress, some
from bcn_keras.common.errors import first_line
from bcn_keras.common.files import NO_ROOM, atomic, printable
from bcn_keras.inference.decision import Prediction
from bcn_keras.readers.formats.markup import MAX_XML_BYTES
from bcn_keras.readers.formats.xmp import (
    GUESSES_FIELD,
    LABELS_FIELD,
    REJECTED_FIELD,
    SUBJECT_FIELD,
    TREE_FIELDS,
    embedded_packet,
    split_at_commas,
)
from bcn_keras.season.xmp_packet import Packet

NOT_IN_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".nef", ".orf", ".pef", ".raf", ".rw2")
RAW_HEADER_BYTES = 2**20  # A camera puts its XMP within so many bytes of a raw file's start.
XMP_PACKET = re.compile(rb"<x:xmpmeta\b.*?</x:xmpmeta>", re.DOTALL)


@dataclasses.dataclass
class _Keywords:
    """The keywords that are wanted for one photo, which may have several boxes.

    Attributes:
        photo: The file that the sidecar belongs to.
        guesses: The keywords from the model's answers.
        labels: The keywords from a person's corrections.
        is_corrected: Whether a person has labelled or discarded any of the photo.
    """

    photo: Path
    guesses: set[str] = dataclasses.field(default_factory=set)
    labels: set[str] = dataclasses.field(default_factory=set)
    is_corrected: bool = False


def write_keywords(
    answers: Sequence[tuple[str, Prediction]], corrections: Sequence[tuple[str, str]] = ()
) -> None:
    """Writes the model's answers and a person's labels to the photos' sidecars.

    A sidecar that cannot be read or written is left as it is, and named in a warning. Only a lack
    of room on the disk stops the job.

    Args:
        answers: Each photo's path with the model's answer.
        corrections: Each photo's path with a person's label, which is empty for a discard.
    """
    wanted = {
        sidecar: keywords
        for sidecar, keywords in _keywords_by_sidecar(answers, corrections).items()
        if keywords.guesses or keywords.labels or sidecar.exists()
    }
    skipped = []
    for sidecar in progress("Writing keywords", len(wanted), "sidecars", iterable=wanted):
        try:
            _update_sidecar(sidecar, wanted[sidecar])
        except (OSError, ValueError, LookupError, ExpatError, RecursionError) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            skipped.append(f"{sidecar} ({first_line(error)})")
    if skipped:
        log.warning("%d sidecars are left as they were: %s.", len(skipped), some(skipped, 3))
    log.info("Wrote keywords to %d sidecars.", len(wanted) - len(skipped))


def _keywords_by_sidecar(
    answers: Sequence[tuple[str, Prediction]], corrections: Sequence[tuple[str, str]]
) -> dict[Path, _Keywords]:
    """Gathers the keywords that each sidecar is to get."""
    by_sidecar: dict[Path, _Keywords] = {}

    def entries_for(path: str) -> list[_Keywords]:
        if not os.path.isfile(path):
            return []
        return [
            by_sidecar.setdefault(sidecar, _Keywords(photo))
            for sidecar, photo in _sidecars_of(Path(path))
        ]

    for path, answer in answers:
        if answer.error:
            continue
        for keywords in entries_for(path):
            if answer.label and not answer.novel:
                keywords.guesses.add(_as_keyword(answer.label))
            if answer.unsure:
                keywords.guesses.add("unsure")
    for path, label in corrections:
        for keywords in entries_for(path):
            keywords.is_corrected = True
            if label:
                keywords.labels.add(_as_keyword(label))
    return by_sidecar


def _as_keyword(label: str) -> str:
    """Replaces the characters of a label that XML cannot hold."""
    return NOT_IN_XML.sub(" ", printable(label)).strip()


def _sidecars_of(photo: Path) -> Iterator[tuple[Path, Path]]:
    """Yields the sidecars to write for a photo, each with the file that it belongs to.

    digiKam reads a.jpg.xmp, which is always written. Lightroom reads a.xmp, and that only for a raw
    file. So a.xmp is written only where it or a raw file of that name exists.
    """
    digikam_sidecar = _find_sibling(photo, photo.name, [".xmp"])
    yield digikam_sidecar or photo.with_name(f"{photo.name}.xmp"), photo

    lightroom_sidecar = _find_sibling(photo, photo.stem, [".xmp"])
    raw_file = _find_sibling(photo, photo.stem, RAW_SUFFIXES)
    if lightroom_sidecar or raw_file:
        yield lightroom_sidecar or photo.with_suffix(".xmp"), raw_file or photo


def _find_sibling(photo: Path, stem: str, suffixes: Sequence[str]) -> Path | None:
    """Returns the first file beside a photo that has `stem` and a suffix in either case."""
    for suffix in suffixes:
        for spelling in (suffix, suffix.upper()):
            sibling = photo.with_name(stem + spelling)
            if sibling.exists():
                return sibling
    return None


def _update_sidecar(sidecar: Path, keywords: _Keywords) -> None:
    """Revises a sidecar's keywords, and writes the file only if they have changed."""
    contents = _read_sidecar(sidecar)
    packet = Packet(contents) if contents else _new_packet_for(keywords.photo)
    before = packet.to_bytes()
    _revise_keywords(packet, keywords)
    after = packet.to_bytes()
    if after != before:
        with atomic(sidecar.resolve(), durable=sidecar.exists()) as draft:
            draft.write_bytes(after)
            if sidecar.exists():
                shutil.copymode(sidecar, draft)


def _read_sidecar(sidecar: Path) -> bytes:
    """Returns a sidecar's contents, which are empty if it does not exist."""
    if not sidecar.exists():
        return b""
    if not sidecar.is_file() or sidecar.stat().st_size > MAX_XML_BYTES:
        raise ValueError("it is no file of up to 64 MB")
    return sidecar.read_bytes()


def _new_packet_for(photo: Path) -> Packet:
    """Starts a new sidecar as a copy of the photo's embedded XMP, which it would otherwise hide."""
    try:
        return Packet(_read_embedded_xmp(photo))
    except (ValueError, ExpatError):  # No program can read it, so nothing is hidden.
        return Packet(b"")


def _read_embedded_xmp(photo: Path) -> bytes:
    """Returns the XMP inside a photo or a raw file, which is empty if it has none."""
    if photo.suffix.lower() not in RAW_SUFFIXES:
        return embedded_packet(photo)
    with photo.open("rb") as file:
        match = XMP_PACKET.search(file.read(RAW_HEADER_BYTES))
    return match[0] if match else b""


def _revise_keywords(packet: Packet, wanted: _Keywords) -> None:
    """Replaces the keywords that an earlier `--xmp` added, and records the new ones."""
    old_guesses, old_labels = packet.items(GUESSES_FIELD), packet.items(LABELS_FIELD)
    if old_labels and not wanted.is_corrected:  # Only a correction replaces a correction.
        return

    # Tell the keywords that were added here from those that a person has added or deleted.
    listed = packet.items(SUBJECT_FIELD)
    forms = {keyword: _listed_forms(keyword, listed) for keyword in old_guesses | old_labels}
    added_by_person = listed.difference(*forms.values()) | _names_in_branches(packet)
    deleted_guesses = {guess for guess in old_guesses if not forms[guess]}

    rejected = packet.items(REJECTED_FIELD) | deleted_guesses
    if wanted.guesses:  # Some box is undecided, and an earlier label may be that box's.
        labels = old_labels | (wanted.labels - added_by_person)
    else:
        labels = wanted.labels - (added_by_person - old_labels)
        rejected |= old_guesses - wanted.labels
    guesses = {
        guess
        for guess in wanted.guesses - labels - rejected
        if added_by_person.isdisjoint({guess, *split_at_commas(guess)})
    }

    outdated = forms.keys() - guesses - labels
    to_remove = outdated.union(*(forms[keyword] for keyword in outdated))
    # What was added before is still there, or else a person has deleted it.
    to_add = (guesses - old_guesses) | (labels - old_labels)
    packet.edit(SUBJECT_FIELD, to_remove - added_by_person, to_add)
    _edit_keyword_trees(packet, to_remove, to_add)

    packet.replace(GUESSES_FIELD, guesses)
    packet.replace(LABELS_FIELD, labels)
    packet.replace(REJECTED_FIELD, rejected)


def _edit_keyword_trees(packet: Packet, to_remove: set[str], to_add: set[str]) -> None:
    """Edits Lightroom's and digiKam's own lists of keywords, where the packet has them.

    A separator of levels within a keyword becomes a look-alike, so that it makes no branch.
    """
    for field, (separator, look_alike) in TREE_FIELDS.items():
        if packet.has(field):
            packet.edit(
                field,
                remove={keyword.replace(separator, look_alike) for keyword in to_remove},
                add={keyword.replace(separator, look_alike) for keyword in to_add},
            )


def _listed_forms(keyword: str, listed: set[str]) -> set[str]:
    """Returns what is left of an added keyword among the `listed` ones.

    That is the whole keyword, or the pieces that darktable has split it into, or nothing.
    """
    return {keyword} if keyword in listed else split_at_commas(keyword) & listed


def _names_in_branches(packet: Packet) -> set[str]:
    """Returns the names in keywords such as Birds|Heron, which only a person makes."""
    names: set[str] = set()
    for field, (separator, _) in TREE_FIELDS.items():
        for keyword in packet.items(field):
            levels = keyword.split(separator)
            if len(levels) > 1:
                names.update(name.strip() for name in levels)
    return names
