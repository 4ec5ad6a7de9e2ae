"""Photos that have been tagged in a photo manager: their XMP keywords are the labels."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from bcn_keras.common.console import caveat, log, progress, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import in_parallel
from bcn_keras.dataset.grouping import SITES, SUBJECTS, folder_among
from bcn_keras.dataset.names import resemblance
from bcn_keras.dataset.table import class_name
from bcn_keras.readers.formats.class_folders import pure_folders
from bcn_keras.readers.formats.export import Annotation, Branch, Export, names_of, to_reading
from bcn_keras.readers.formats.xmp import keywords_of
from bcn_keras.readers.layouts.folders import likely_readings
from bcn_keras.readers.layouts.layout import Location, Reading
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import Choices, QuestionError, flag
from bcn_keras.readers.walk import is_picture_name

Tagged = dict[Path, set[Branch]]

# Branches that say where, who, when or how good, and those that the programs keep for themselves.
OTHER_BRANCHES = re.compile(
    r"places?|locations?|sites?|stations?|where|orte?|lieux?|people|persons?|personen|personnes"
    r"|who|faces?|photographers?|events?|trips?|when|dates?|years?|ratings?|quality|workflow|status"
    r"|cameras?|lens(es)?|darktable|_digikam_internal_tags_|(pick|colou?r) label.*|auto",
    re.IGNORECASE,
)
RATING = re.compile(r"[0-5] ?(stars?|\*)|[*★☆]+|favou?rites?|picks?|reject(ed)?", re.IGNORECASE)
OF_CLASSES = re.compile(
    r"species|tax(on|a|onomy)|labels?|class(es)?|wildlife|fauna|flora"
    r"|(animal|bird|mammal|insect|plant|reptile|amphibian)s?|fish|fungi|aves|mammalia|animalia",
    re.IGNORECASE,
)
GLANCE = 8  # Photos whose headers are read in what seem to be class folders,
SAMPLE = 60  # and where any of those has keywords.
OVERLAP = 0.25  # Keywords that share more of their photos say different kinds of thing.


def read(location: Location) -> Reading | None:
    """Class folders come first, unless `--keywords` is given."""
    photos = [file for file in location.files if is_picture_name(file.name)]
    named = location.options.keywords
    placed, depths = ({}, {}) if named else likely_readings(location)
    if depths:
        # Whoever has made folders for the splits has made them of classes.
        is_plain = any(each.split != "train" for each in placed.values())
        if not is_plain and _seem_tagged(location, photos):
            _name_the_other_reading(location, _tagged(location, _spread(photos, SAMPLE)), depths)
        return None
    tagged = _tagged(location, photos)
    chosen = _named(location, tagged, named) if named else _only_reading(location, tagged)
    if not chosen:
        return None
    if others := {each for own in tagged.values() for each in own} - chosen:
        log.info("Other keywords are no labels: %s.", some(sorted(map("|".join, others))))
    names = names_of(chosen)
    depth = len(shared_start(photo.parent.parts for photo in photos))
    annotations = [
        _in_its_folders(photo, depth, location.options)._replace(
            label=names.get(each, ""), lineage=each[:-1]
        )
        for photo, own in tagged.items()
        for each in sorted(own & chosen) or [()]
    ]
    export = Export("photos with XMP keywords", location.path, annotations)
    return to_reading(location, [export])._replace(flags=("keywords",))


def _in_its_folders(photo: Path, depth: int, options: DataOptions) -> Annotation:
    """Gives a photo with any site or subject that its folders name. All share the first `depth`."""
    folders = photo.parent.parts[depth:]
    site = folder_among(folders, SITES)
    subject = folder_among(folders, SUBJECTS) if options.find_groups else ""
    event = f"{site}/{subject}" if site and subject else subject
    return Annotation(photo.name, str(photo), site=site, event=event)


def _spread(photos: Sequence[Path], count: int) -> Sequence[Path]:
    return photos[:: 1 + len(photos) // count]


def _seem_tagged(location: Location, photos: Sequence[Path]) -> bool:
    has_sidecars = any(file.name.lower().endswith(".xmp") for file in location.files)
    return has_sidecars or any(_tagged(location, _spread(photos, GLANCE)).values())


def _tagged(location: Location, photos: Sequence[Path]) -> Tagged:
    """A sidecar is a.jpg.xmp, or else a.xmp."""
    sidecars = {str(x).lower(): x for x in location.files if x.name.lower().endswith(".xmp")}
    damaged = []

    def of(photo: Path) -> set[Branch]:
        names = (f"{photo}.xmp".lower(), str(photo.with_suffix(".xmp")).lower())
        try:
            return keywords_of(photo, [sidecars[name] for name in names if name in sidecars])
        except (UserError, OSError):
            damaged.append(photo)
            return set()

    found = progress("Reading keywords", len(photos), iterable=in_parallel(of, photos))
    tagged = dict(zip(photos, found, strict=True))
    if damaged and any(tagged.values()):
        caveat(f"The keywords of these photos cannot be read: {some(sorted(damaged))}.")
    return tagged


def _named(location: Location, tagged: Tagged, names: str) -> set[Branch]:
    """A name may be that of a keyword, or of a branch at any depth, as in Nature|Birds."""
    every, chosen = {each for own in tagged.values() for each in own}, set()
    for name in filter(None, map(class_name, names.split(","))):
        wanted = f"|{name}|".casefold()
        if not (own := {x for x in every if wanted in f"|{'|'.join(x)}|".casefold()}):
            known = some(sorted({each[0] for each in every}), 10) or "none"
            raise UserError(
                f"--keywords={name} is on no photo in {location.path}. Their keywords: {known}."
            )
        chosen |= own
    return chosen


def _only_reading(location: Location, tagged: Tagged) -> set[Branch]:
    readings = _readings(tagged)
    if len(readings) > 1:
        raise QuestionError(
            f"The photos in {location.path} have several kinds of keywords.",
            {_flag(each): _classes(each, tagged) for each in readings},
        )
    return _under(readings[0], tagged) if readings else set()


def _name_the_other_reading(location: Location, sample: Tagged, depths: Choices) -> None:
    """Where keywords cut across the folders, either may be the classes, and the other places."""
    for branches in _readings(sample):
        chosen = _under(branches, sample)
        pairs = [(str(photo), each[-1]) for photo, own in sample.items() for each in own & chosen]
        folders = {name.casefold() for photo in sample for name in photo.parent.parts}
        if pure_folders(pairs) or any(each[-1].casefold() in folders for each in chosen):
            continue
        choice, classes = _flag(branches), _classes(branches, sample)
        if any(OF_CLASSES.fullmatch(name) for each in chosen for name in each[:-1]):
            raise QuestionError(
                f"In {location.path}, the folders and the keywords could each give the classes.",
                {choice: classes, **depths},
            )
        log.warning(
            "The folders give the labels. For the keywords %s, give %s.", some(classes), choice
        )


def _flag(branches: Collection[Branch]) -> str:
    return flag("keywords", ",".join(sorted(map("|".join, branches))))


def _classes(branches: Collection[Branch], tagged: Tagged) -> list[str]:
    return sorted(names_of(_under(branches, tagged)).values())


def _under(branches: Collection[Branch], tagged: Tagged) -> set[Branch]:
    every = {each for own in tagged.values() for each in own if not _is_other(each)}
    return {x for x in every if any(x[: depth + 1] in branches for depth in range(len(x)))}


def _is_other(keyword: Branch) -> bool:
    return any(map(OTHER_BRANCHES.fullmatch, keyword[:-1])) or bool(RATING.fullmatch(keyword[-1]))


def _readings(tagged: Tagged) -> list[set[Branch]]:
    """Sets of branches that could hold the classes: a photo has a keyword from one of each set."""
    pairs = [(photo, each) for photo, own in tagged.items() for each in own if not _is_other(each)]
    readings: list[tuple[bool, set[Branch], set[Path]]] = []
    for branch, photos, is_tree in sorted(_branches(pairs), key=lambda x: (-len(x[1]), x[0])):
        for of_trees, branches, taken in readings:
            if of_trees == is_tree and len(photos & taken) <= OVERLAP * len(photos):
                branches.add(branch)
                taken |= photos
                break
        else:
            readings.append((is_tree, {branch}, photos))
    classes = [(branches, _classes(branches, tagged)) for _, branches, _ in readings]
    return [branches for branches, names in classes if len(names) > 1 and not resemblance(names)]


def _branches(
    pairs: Sequence[tuple[Path, Branch]], depth: int = 1
) -> Iterator[tuple[Branch, set[Path], bool]]:
    """The broadest from which most photos have one keyword: its photos, and if it has a parent."""
    by_branch = defaultdict(list)
    for photo, keyword in pairs:
        by_branch[keyword[:depth]].append((photo, keyword))
    for branch, own in by_branch.items():
        photos, deepest = {photo for photo, _ in own}, max(len(keyword) for _, keyword in own)
        if len(own) > 1.5 * len(photos) and deepest > depth:
            yield from _branches(own, depth + 1)
        else:
            yield branch, photos, deepest > 1
