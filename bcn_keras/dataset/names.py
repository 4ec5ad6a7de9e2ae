"""Interprets the names of folders, files, splits and classes."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import SPLIT_NAMES, class_name

Key = TypeVar("Key")

SPLIT_WORDS = {
    **SPLIT_NAMES,
    "trn": "train",
    **dict.fromkeys(("eval", "evaluation", "validate"), "val"),
    **dict.fromkeys(("tst", "holdout"), "test"),
}
CONTAINERS = "images?|imgs?|pictures?|pics?|photos?|jpe?gs?|pngs?|jpegimages|files|frames|dcim|data"
# Beside a split's word these say nothing: training_set, TestData, train_mini.
FILLERS = f"{CONTAINERS}|set|dataset|split|dir|folder|labels?|list|mini|public|private"
# Followed by a number, these name one of a series of folders: day_2, cam01.
SERIES = (
    "day|week|visit|session|batch|part|run|trip|shoot|take|roll|site|cam|camera|seq|sequence|"
    "burst|video|clip|folder|set|shard|chunk|plate|slide|patient|subject|specimen|individual|"
    "participant|station|deployment|haul"
)
STORAGE = re.compile(
    rf"({CONTAINERS})([ _-]?\d+)?|(.*[ _-])?({SERIES})[ _-]?\d+"
    r"|(19|20)\d\d([_.-]?)[01]\d\6[0-3]\d([ _t-].*)?"  # A date.
    r"|\d{3}(canon|nikon|apple|media|msdcf|olymp|gopro|_pana|_fuji|recnx|ek113)",  # A camera's own.
    re.IGNORECASE,
)
MASK_FOLDER = re.compile("segmentation|mask|trimap", re.IGNORECASE)
YEAR = r"(19|20)\d\d"
DATE = re.compile(
    rf"({YEAR}([./_-]\d\d?){{0,2}}|{YEAR}[01]\d[0-3]\d|\d\d?[./_-]\d\d?[./_-](19|20)?\d\d)"
    rf"([ t_]\d.*)?|[\d. -]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d, _-]*{YEAR}",
    re.IGNORECASE,
)
SITE_WORDS = {"site", "station", "camera", "cam", "location", "deployment", "plot", "haul", "card"}
UNLABELLED = re.compile(
    r"[\W_]*((un|no|not|to)[ _-]?(label(s|l?ed)?|tag(s|ged)?|sort(ed)?|class(ified)?|annotated?"
    r"|categori[sz]ed|identified|identifiable|determined)|unsure)[\W_\d]*|\?+",
    re.IGNORECASE,
)
# A short word has one or two letters.
NUMBERS_AND_SHORT_WORDS = re.compile(r"\d+|(?<![^\W\d])[^\W\d]{1,2}(?![^\W\d])")


def is_container(name: str) -> bool:
    """Returns whether a folder's name, such as images or DCIM, only says that it holds pictures."""
    return bool(re.fullmatch(CONTAINERS, name, re.IGNORECASE))


def is_mask(path: str) -> bool:
    """Returns whether a picture's folder says that it is the mask of a photo with its name."""
    return bool(MASK_FOLDER.search(os.path.basename(os.path.dirname(path))))


def is_storage(name: str) -> bool:
    """Returns whether a name says where or when pictures were stored, and not what they show."""
    return bool(STORAGE.fullmatch(name))


@functools.lru_cache(4096)
def is_unlabelled(name: str) -> bool:
    """Returns whether a would-be class, such as unsorted or no_label, says that there is none."""
    return bool(UNLABELLED.fullmatch(name))


def words_in(name: str) -> list[str]:
    """Splits a name into lower-case words, at all but letters and at the capitals of camelCase."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@functools.lru_cache(4096)
def _split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Returns the split that a name mentions, if it is one, and the name's other telling words.

    For seg_train, those are "train" and ("seg",).
    """
    split_word_with_fillers = rf"^(?:{FILLERS})?({'|'.join(SPLIT_WORDS)})(?:{FILLERS})?$"
    words = [re.sub(split_word_with_fillers, r"\1", word) for word in words_in(name)]
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    if splits == {"train", "val"}:
        splits = {"train"}
    if splits == {"test"} and "public" in name.lower():
        splits = {"val"}  # The private one is the test.
    split = splits.pop() if len(splits) == 1 else None
    rest = [word for word in words if word not in SPLIT_WORDS and not re.fullmatch(FILLERS, word)]
    return split, tuple(rest)


def split_of(name: str) -> str | None:
    """Returns the split that a name can mean by itself: "train", "val", "test" or `None`."""
    split, rest = _split_and_rest(name)
    return None if rest else split


def splits_among(names: Collection[str]) -> dict[str, str]:
    """Maps those of some neighbouring folders or files that name a split to that split.

    seg_train does beside seg_test, and freight_train does not beside test_tube. Beside a plain
    train, train_2 may be a copy, and names none.
    """
    plain = {name: SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}
    parsed = {name: _split_and_rest(name) for name in names}
    splits_by_rest = defaultdict(set)
    for split, rest in parsed.values():
        if split:
            splits_by_rest[rest].add(split)
    splits = dict(plain)
    for name, (split, rest) in parsed.items():
        if not split or split in plain.values():
            continue
        has_counterpart = len(splits_by_rest[rest]) > 1
        if not rest or has_counterpart:
            splits[name] = split
    return splits


def non_class_kind(names: Collection[str]) -> str | None:
    """Returns "splits", "dates" or "sites or batches" if most would-be classes look like those."""
    if not names:
        return None
    splits = splits_among(names)
    if 2 * len(splits) >= len(names) and len(set(splits.values())) >= min(len(names), 2):
        return "splits"
    dates = [name for name in names if DATE.fullmatch(name)]
    if 2 * len(dates) > len(names):
        return "dates"
    # One Station wagon is a car, where Station north and Station south are sites.
    sites = [
        name
        for name in names
        if is_storage(name) or (len(names) > 1 and not SITE_WORDS.isdisjoint(words_in(name)))
    ]
    return "sites or batches" if 2 * len(sites) > len(names) else None


def split_in_folders(folders: Collection[str]) -> str | None:
    """Returns the split of the outermost of a path's folders that names one."""
    return next(filter(None, map(split_of, folders)), None)


def unique_names(names: Mapping[Key, str]) -> dict[Key, str]:
    """Appends its key to each name that several classes share."""
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def speller(known: Collection[str]) -> Callable[[str], str]:
    """Returns a function that spells a label as the `known` classes do.

    That function ignores case, word breaks and leading zeros. A new label keeps the spelling in
    which it first comes, and one that fits several classes raises `UserError`.
    """
    exact_names = set(known)
    spellings = defaultdict(list)
    for name in known:
        spellings[_normalised(name)].append(name)

    def spell(written: str) -> str:
        name = class_name(written)
        if name in exact_names:
            return name
        fits = spellings.setdefault(_normalised(name), [name])
        if len(fits) > 1:
            raise UserError(f"The label {name!r} could mean {' or '.join(fits)}. Spell it as one.")
        return fits[0]

    return spell


def is_one_typo_from(written: str, known: str) -> bool:
    """Returns whether two names differ only by one wrong, missing, extra or swapped letter.

    A number or a letter that stands alone, as in `grade 2` or `type b`, is never taken for a typo.
    """
    written, known = _normalised(written), _normalised(known)
    if abs(len(written) - len(known)) > 1 or written == known:
        return False
    if NUMBERS_AND_SHORT_WORDS.findall(written) != NUMBERS_AND_SHORT_WORDS.findall(known):
        return False
    while written[:1] == known[:1]:
        written, known = written[1:], known[1:]
    swapped = written[1:2] + written[:1] + written[2:]
    return (
        written[1:] == known[1:]  # A wrong letter.
        or written == known[1:]  # A missing one.
        or written[1:] == known  # An extra one.
        or swapped == known
    )


def _normalised(name: str) -> str:
    """Returns a name in lower case, with one space at each word break and no zeros before a number.

    The zeros go only where the number is the whole name.
    """
    spaced = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name.casefold())
    return re.sub(r"^0+(?=\d+$)", "", " ".join(spaced.split()))
