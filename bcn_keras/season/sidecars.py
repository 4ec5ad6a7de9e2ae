"""`predict --xmp`: labels as keywords in XMP sidecars. What a person has made or undone stays."""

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
from bcn_keras.readers.formats.markup import MAX_BYTES
from bcn_keras.readers.formats.xmp import (
    GUESSES,
    LABELS,
    REJECTED,
    SUBJECT,
    TREES,
    embedded_packet,
    pieces_of,
)
from bcn_keras.season.xmp_packet import Packet

NOT_IN_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".nef", ".orf", ".pef", ".raf", ".rw2")
RAW_HEADER = 2**20  # Bytes, in which a camera puts its XMP.
PACKET = re.compile(rb"<x:xmpmeta\b.*?</x:xmpmeta>", re.DOTALL)


@dataclasses.dataclass
class _Keywords:
    """What is to be said of one photo, which may have several boxes.

    Attributes:
        photo: The file that the sidecar belongs to.
        guesses: The model's.
        labels: A person's.
        is_corrected: Whether a person has labelled or discarded any of it.
    """

    photo: Path
    guesses: set[str] = dataclasses.field(default_factory=set)
    labels: set[str] = dataclasses.field(default_factory=set)
    is_corrected: bool = False


def write_keywords(
    answers: Sequence[tuple[str, Prediction]], corrections: Sequence[tuple[str, str]] = ()
) -> None:
    """Writes the model's answers and a person's labels, each given with its photo's path."""
    wanted = {
        sidecar: keywords
        for sidecar, keywords in _by_sidecar(answers, corrections).items()
        if keywords.guesses or keywords.labels or sidecar.exists()
    }
    skipped = []
    for sidecar in progress("Writing keywords", len(wanted), "sidecars", iterable=wanted):
        try:
            _update(sidecar, wanted[sidecar])
        except (OSError, ValueError, LookupError, ExpatError, RecursionError) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            skipped.append(f"{sidecar} ({first_line(error)})")
    if skipped:
        log.warning("%d sidecars are left as they were: %s.", len(skipped), some(skipped, 3))
    log.info("Wrote keywords to %d sidecars.", len(wanted) - len(skipped))


def _by_sidecar(
    answers: Sequence[tuple[str, Prediction]], corrections: Sequence[tuple[str, str]]
) -> dict[Path, _Keywords]:
    found: dict[Path, _Keywords] = {}

    def of(path: str) -> list[_Keywords]:
        sidecars = _sidecars(Path(path)) if os.path.isfile(path) else ()
        return [found.setdefault(sidecar, _Keywords(photo)) for sidecar, photo in sidecars]

    for path, answer in answers:
        for keywords in [] if answer.error else of(path):
            if answer.label and not answer.novel:
                keywords.guesses.add(_as_keyword(answer.label))
            if answer.unsure:
                keywords.guesses.add("unsure")
    for path, label in corrections:
        for keywords in of(path):
            keywords.is_corrected = True
            if label:
                keywords.labels.add(_as_keyword(label))
    return found


def _as_keyword(label: str) -> str:
    return NOT_IN_XML.sub(" ", printable(label)).strip()


def _sidecars(photo: Path) -> Iterator[tuple[Path, Path]]:
    """Gives a photo's sidecars, each with the file that it belongs to.

    digiKam reads a.jpg.xmp. Lightroom reads a.xmp, and that only for a raw file.
    """

    def found(stem: str, suffixes: Sequence[str]) -> Path | None:
        spellings = (photo.with_name(stem + x) for each in suffixes for x in (each, each.upper()))
        return next(filter(Path.exists, spellings), None)

    yield found(photo.name, [".xmp"]) or photo.with_name(f"{photo.name}.xmp"), photo
    short, raw = found(photo.stem, [".xmp"]), found(photo.stem, RAW_SUFFIXES)
    if short or raw:
        yield short or photo.with_suffix(".xmp"), raw or photo


def _update(sidecar: Path, keywords: _Keywords) -> None:
    contents = _read(sidecar)
    packet = Packet(contents) if contents else _copy_of_inside(keywords.photo)
    before = packet.to_bytes()
    _revise(packet, keywords)
    after = packet.to_bytes()
    if after != before:
        with atomic(sidecar.resolve(), durable=sidecar.exists()) as draft:
            draft.write_bytes(after)
            if sidecar.exists():
                shutil.copymode(sidecar, draft)


def _read(sidecar: Path) -> bytes:
    if not sidecar.exists():
        return b""
    if not sidecar.is_file() or sidecar.stat().st_size > MAX_BYTES:
        raise ValueError("it is no file of up to 64 MB")
    return sidecar.read_bytes()


def _copy_of_inside(photo: Path) -> Packet:
    """Begins a sidecar, which will hide the photo's own XMP unless it starts as a copy of that."""
    try:
        return Packet(_inside(photo))
    except (ValueError, ExpatError):  # No program can read it, so nothing is hidden.
        return Packet(b"")


def _inside(photo: Path) -> bytes:
    if photo.suffix.lower() not in RAW_SUFFIXES:
        return embedded_packet(photo)
    with photo.open("rb") as file:
        match = PACKET.search(file.read(RAW_HEADER))
    return match[0] if match else b""


def _revise(packet: Packet, wanted: _Keywords) -> None:
    """Replaces what an earlier `--xmp` added, and notes what is ours now."""
    old_guesses, old_labels = packet.items(GUESSES), packet.items(LABELS)
    if old_labels and not wanted.is_corrected:
        return
    listed = packet.items(SUBJECT)
    forms = {keyword: _forms(keyword, listed) for keyword in old_guesses | old_labels}
    persons = listed.difference(*forms.values()) | _names_in_branches(packet)

    rejected = packet.items(REJECTED) | {guess for guess in old_guesses if not forms[guess]}
    if wanted.guesses:  # Some box is undecided now, and an earlier label may be its own.
        labels = old_labels | wanted.labels - persons
    else:
        labels = wanted.labels - (persons - old_labels)
        rejected |= old_guesses - wanted.labels
    guesses = {
        guess
        for guess in wanted.guesses - labels - rejected
        if persons.isdisjoint({guess, *pieces_of(guess)})
    }

    outdated = forms.keys() - guesses - labels
    remove = outdated.union(*(forms[keyword] for keyword in outdated))
    # What was added before is still there, or else a person has deleted it.
    add = (guesses - old_guesses) | (labels - old_labels)
    packet.edit(SUBJECT, remove - persons, add)
    for field, marks in TREES.items():
        if packet.has(field):
            packet.edit(
                field,
                {keyword.replace(*marks) for keyword in remove},
                {keyword.replace(*marks) for keyword in add},
            )
    for field, keywords in ((GUESSES, guesses), (LABELS, labels), (REJECTED, rejected)):
        packet.replace(field, keywords)


def _forms(keyword: str, listed: set[str]) -> set[str]:
    """Gives what a keyword of ours is among the `listed` ones: whole, in pieces, or nothing."""
    return {keyword} if keyword in listed else pieces_of(keyword) & listed


def _names_in_branches(packet: Packet) -> set[str]:
    """Gives the names in keywords such as Birds|Heron, which only a person makes."""
    branches = (
        item.split(mark) for field, (mark, _) in TREES.items() for item in packet.items(field)
    )
    return {name.strip() for branch in branches if len(branch) > 1 for name in branch}
