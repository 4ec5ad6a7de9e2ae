"""Reads photos that have been tagged in a photo manager, whose XMP keywords are the labels.

Keywords form trees, as in Nature|Birds|Tit. A candidate is a set of branches whose keywords could
be the classes, because a photo seldom has more than one of them.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import caveat, log, progress, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.parallel import in_parallel
from bcn_keras.dataset.grouping import SITES, SUBJECTS, folder_among
from bcn_keras.dataset.names import non_class_kind
from bcn_keras.dataset.table import class_name
from bcn_keras.readers.formats.class_folders import labels_of_pure_folders
from bcn_keras.readers.formats.export import Annotation, Branch, Export, name_branches, to_reading
from bcn_keras.readers.formats.machine_tags import TAXONOMY
from bcn_keras.readers.formats.xmp import keywords_of
from bcn_keras.readers.layouts.folders import likely_readings
from bcn_keras.readers.layouts.layout import Location, Reading
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import Choices, QuestionError, format_flag
from bcn_keras.readers.walk import is_picture_name

KeywordsByPhoto = dict[Path, set[Branch]]

# Branches that say where, who, when or how good, and those that the programs keep for themselves.
NON_LABEL_BRANCH = re.compile(
    r"places?|locations?|sites?|stations?|where|orte?|lieux?|people|persons?|personen|personnes"
    r"|who|faces?|photographers?|events?|trips?|when|dates?|years?|ratings?|quality|workflow|status"
    r"|cameras?|lens(es)?|darktable|_digikam_internal_tags_|(pick|colou?r) label.*|auto",
    re.IGNORECASE,
)
RATING = re.compile(r"[0-5] ?(stars?|\*)|[*★☆]+|favou?rites?|picks?|reject(ed)?", re.IGNORECASE)
CLASS_BRANCH = re.compile(
    r"species|tax(on|a|onomy)|labels?|class(es)?|wildlife|fauna|flora"
    r"|(animal|bird|mammal|insect|plant|reptile|amphibian)s?|fish|fungi|aves|mammalia|animalia",
    re.IGNORECASE,
)
PLURAL_OR_FAMILY = re.compile(r"([^uis]s|idae|aceae)$")
# In what seem to be class folders, a few photos are probed for keywords. If any of those has
# keywords, a larger sample is read.
MAX_PHOTOS_PROBED = 8
MAX_PHOTOS_SAMPLED = 60
MAX_OVERLAP = 0.25  # Branches that share more of their photos say different kinds of thing.
MAX_KEYWORDS_PER_PHOTO = 1.5  # A branch with more, on average, is split into its children.


class BranchGroup(NamedTuple):
    """A set of branches, with the photos that have a keyword from them.

    Attributes:
        kind: What its keywords are like. Only branches of one kind are grouped.
    """

    branches: set[Branch]
    photos: set[Path]
    kind: str


def read(location: Location) -> Reading | None:
    """Reads a folder's photos with their keywords as labels, or returns `None` if no keyword fits.

    Class folders come first, unless `--keywords` is given.

    Raises:
        QuestionError: Several kinds of keywords could give the classes, or the folders could too.
    """
    photos = [file for file in location.files if is_picture_name(file.name)]
    requested = location.options.keywords
    if not requested and _has_class_folders(location, photos):
        return None
    tagged = _read_keywords(location, photos)
    if requested:
        chosen = _find_requested(location, tagged, requested)
    else:
        chosen = _choose_keywords(location, tagged)
    if not chosen:
        return None
    unused = _all_keywords(tagged) - chosen
    if unused:
        log.info("Other keywords are no labels: %s.", some(sorted(map("|".join, unused))))
    annotations = list(_annotate(tagged, chosen, location.options))
    export = Export("photos with XMP keywords", location.path, annotations)
    return to_reading(location, [export])._replace(flags=("keywords",))


def _has_class_folders(location: Location, photos: Sequence[Path]) -> bool:
    """Returns whether the folders look like classes, and tells the user if keywords do too."""
    records, depth_choices = likely_readings(location)
    if not depth_choices:
        return False
    # Whoever has made folders for the splits has made them of classes.
    has_split_folders = any(record.split != "train" for record in records.values())
    if not has_split_folders and _seem_tagged(location, photos):
        sample = _read_keywords(location, _sample_evenly(photos, MAX_PHOTOS_SAMPLED))
        _report_rival_keywords(location, sample, depth_choices)
    return True


def _annotate(
    tagged: KeywordsByPhoto, chosen: set[Branch], options: DataOptions
) -> Iterator[Annotation]:
    """Yields each photo once for each chosen keyword that it has, or unlabelled if it has none."""
    names = name_branches(chosen)
    shared_depth = len(shared_start(photo.parent.parts for photo in tagged))
    for photo, keywords in tagged.items():
        picture = _annotate_from_folders(photo, shared_depth, options)
        labels = sorted(keywords & chosen)
        for keyword in labels:
            yield picture._replace(label=names[keyword], lineage=keyword[:-1])
        if not labels:
            yield picture


def _annotate_from_folders(photo: Path, shared_depth: int, options: DataOptions) -> Annotation:
    """Returns a photo's unlabelled annotation, with any site or subject that its folders name.

    The first `shared_depth` folders are the same for all the photos, and are passed over.
    """
    folders = photo.parent.parts[shared_depth:]
    site = folder_among(folders, SITES)
    subject = folder_among(folders, SUBJECTS) if options.find_groups else ""
    event = f"{site}/{subject}" if site and subject else subject
    return Annotation(photo.name, str(photo), site=site, event=event)


def _sample_evenly(photos: Sequence[Path], max_count: int) -> Sequence[Path]:
    return photos[:: 1 + len(photos) // max_count]


def _seem_tagged(location: Location, photos: Sequence[Path]) -> bool:
    """Returns whether there are sidecars, or any of a few photos has keywords."""
    if any(file.name.lower().endswith(".xmp") for file in location.files):
        return True
    return any(_read_keywords(location, _sample_evenly(photos, MAX_PHOTOS_PROBED)).values())


def _read_keywords(location: Location, photos: Sequence[Path]) -> KeywordsByPhoto:
    """Reads each photo's keywords. The sidecar of a.jpg is a.jpg.xmp, or else a.xmp."""
    sidecars = {
        str(file).lower(): file for file in location.files if file.name.lower().endswith(".xmp")
    }
    damaged = []

    def read_one(photo: Path) -> set[Branch]:
        names = (f"{photo}.xmp".lower(), str(photo.with_suffix(".xmp")).lower())
        try:
            return keywords_of(photo, [sidecars[name] for name in names if name in sidecars])
        except (UserError, OSError):
            damaged.append(photo)
            return set()

    keywords = progress("Reading keywords", len(photos), iterable=in_parallel(read_one, photos))
    tagged = dict(zip(photos, keywords, strict=True))
    if damaged and any(tagged.values()):
        caveat(f"The keywords of these photos cannot be read: {some(sorted(damaged))}.")
    return tagged


def _all_keywords(tagged: KeywordsByPhoto) -> set[Branch]:
    return {keyword for keywords in tagged.values() for keyword in keywords}


def _find_requested(location: Location, tagged: KeywordsByPhoto, requested: str) -> set[Branch]:
    """Returns the keywords that `--keywords` selects.

    Each of its names may be that of a keyword, or of a branch at any depth, as in Nature|Birds.
    """
    keywords = _all_keywords(tagged)
    chosen = set()
    for name in filter(None, map(class_name, requested.split(","))):
        wanted = f"|{name}|".casefold()
        matches = {keyword for keyword in keywords if wanted in f"|{'|'.join(keyword)}|".casefold()}
        if not matches:
            known = some(sorted({keyword[0] for keyword in keywords}), 10) or "none"
            raise UserError(
                f"--keywords={name} is on no photo in {location.path}. Their keywords: {known}."
            )
        chosen |= matches
    return chosen


def _choose_keywords(location: Location, tagged: KeywordsByPhoto) -> set[Branch]:
    """Returns the keywords of the only candidate, if any, and asks the user if there are more."""
    candidates = _find_candidates(tagged)
    if len(candidates) > 1:
        raise QuestionError(
            f"The photos in {location.path} have several kinds of keywords.",
            {_flag_for(branches): _class_names(branches, tagged) for branches in candidates},
        )
    return _keywords_under(candidates[0], tagged) if candidates else set()


def _report_rival_keywords(
    location: Location, sample: KeywordsByPhoto, depth_choices: Choices
) -> None:
    """Warns of keywords that cut across the folders: either may be classes, and the other places.

    Raises:
        QuestionError: Such keywords lie under a branch, such as Species, that suggests classes.
    """
    folders = {name.casefold() for photo in sample for name in photo.parent.parts}
    for branches in _find_candidates(sample):
        chosen = _keywords_under(branches, sample)
        pairs = [
            (str(photo), keyword[-1])
            for photo, keywords in sample.items()
            for keyword in keywords & chosen
        ]
        names_a_folder = any(keyword[-1].casefold() in folders for keyword in chosen)
        if names_a_folder or labels_of_pure_folders(pairs):
            continue
        keywords_flag = _flag_for(branches)
        classes = _class_names(branches, sample)
        if any(CLASS_BRANCH.fullmatch(parent) for keyword in chosen for parent in keyword[:-1]):
            raise QuestionError(
                f"In {location.path}, the folders and the keywords could each give the classes.",
                {keywords_flag: classes, **depth_choices},
            )
        log.warning(
            "The folders give the labels. For the keywords %s, give %s.",
            some(classes),
            keywords_flag,
        )


def _flag_for(branches: Collection[Branch]) -> str:
    """Returns the `--keywords` flag that selects the branches."""
    return format_flag("keywords", ",".join(sorted(map("|".join, branches))))


def _class_names(branches: Collection[Branch], tagged: KeywordsByPhoto) -> list[str]:
    """Returns the names of the classes that the branches would give."""
    return sorted(name_branches(_keywords_under(branches, tagged)).values())


def _keywords_under(branches: Collection[Branch], tagged: KeywordsByPhoto) -> set[Branch]:
    """Returns the keywords at or below the branches that could be labels."""
    return {
        keyword
        for keyword in filter(_could_be_label, _all_keywords(tagged))
        if any(keyword[: depth + 1] in branches for depth in range(len(keyword)))
    }


def _could_be_label(keyword: Branch) -> bool:
    """Returns whether a keyword is no rating, and lies under no branch such as Places."""
    has_non_label_parent = any(map(NON_LABEL_BRANCH.fullmatch, keyword[:-1]))
    return not (has_non_label_parent or RATING.fullmatch(keyword[-1]))


def _find_candidates(tagged: KeywordsByPhoto) -> list[set[Branch]]:
    """Returns the sets of branches that could hold the classes.

    Starting with the most used, each branch joins the first group with which it shares few photos.
    So a photo tends to have a keyword from one branch of each group. A group is a candidate if it
    gives several classes that do not look like splits, dates or sites.
    """
    pairs = [
        (photo, keyword)
        for photo, keywords in tagged.items()
        for keyword in filter(_could_be_label, keywords)
    ]
    singles = _with_broad_keywords_apart(list(_broadest_branches(pairs)))
    singles.sort(key=lambda single: (-len(single.photos), min(single.branches)))
    groups: list[BranchGroup] = []
    for single in singles:
        max_shared = MAX_OVERLAP * len(single.photos)
        for group in groups:
            if group.kind == single.kind and len(single.photos & group.photos) <= max_shared:
                group.branches.update(single.branches)
                group.photos.update(single.photos)
                break
        else:
            groups.append(single)

    candidates = []
    for group in groups:
        classes = _class_names(group.branches, tagged)
        if len(classes) > 1 and not non_class_kind(classes):
            candidates.append(group.branches)
    return candidates


def _broadest_branches(
    pairs: Sequence[tuple[Path, Branch]], depth: int = 1
) -> Iterator[BranchGroup]:
    """Yields the broadest branches from which most photos have one keyword, each as a group of one.

    Args:
        pairs: A photo and one of its keywords, for all the keywords to consider.
        depth: The length of the branches to try first.
    """
    pairs_by_branch = defaultdict(list)
    for photo, keyword in pairs:
        pairs_by_branch[keyword[:depth]].append((photo, keyword))
    for branch, branch_pairs in pairs_by_branch.items():
        photos = {photo for photo, _ in branch_pairs}
        max_depth = max(len(keyword) for _, keyword in branch_pairs)
        if len(branch_pairs) > MAX_KEYWORDS_PER_PHOTO * len(photos) and max_depth > depth:
            yield from _broadest_branches(branch_pairs, depth + 1)
        else:
            yield BranchGroup({branch}, photos, _kind_of({keyword for _, keyword in branch_pairs}))


def _kind_of(keywords: Collection[Branch]) -> str:
    """Returns "flat", "nested", or for the keywords of a machine tag its field."""
    root, *below = max(keywords, key=len)
    if not below:
        return "flat"
    return root if root == TAXONOMY or ":" in root else "nested"


def _with_broad_keywords_apart(singles: list[BranchGroup]) -> list[BranchGroup]:
    """Gives a kind of their own to the flat keywords that are groups, as `bird` is of `tit`.

    Most photos of such a keyword have another, which no other photo has. Of two keywords on the
    same photos, only the names can tell which is the group.
    """
    flat = {min(single.branches)[0]: single.photos for single in singles if single.kind == "flat"}
    names_by_photo = defaultdict(set)
    for name, photos in flat.items():
        for photo in photos:
            names_by_photo[photo].add(name)
    covered = defaultdict[str, set[Path]](set)
    for name, photos in flat.items():
        for wider in set.intersection(*(names_by_photo[photo] for photo in photos)) - {name}:
            is_named_so = _sounds_broad(wider) and not _sounds_broad(name)
            if len(flat[wider]) > len(photos) or is_named_so:
                covered[wider] |= photos
    broad = {
        (name,) for name in covered if len(covered[name]) >= (1 - MAX_OVERLAP) * len(flat[name])
    }
    return [
        single._replace(kind="broad")
        if single.kind == "flat" and single.branches <= broad
        else single
        for single in singles
    ]


def _sounds_broad(name: str) -> bool:
    return bool(CLASS_BRANCH.fullmatch(name) or PLURAL_OR_FAMILY.search(name))
