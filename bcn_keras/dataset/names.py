"""What the name of a folder, a file or a split says."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import SPLIT_NAMES, class_name

SPLIT_WORDS = {
    **SPLIT_NAMES,
    "trn": "train",
    **dict.fromkeys(("eval", "evaluation", "validate"), "val"),
    **dict.fromkeys(("tst", "holdout"), "test"),
}
CONTAINERS = "images?|imgs?|pictures?|pics?|photos?|jpe?gs?|pngs?|jpegimages|files|frames|dcim|data"
# Beside a split's word these say nothing: training_set, TestData, train_mini.
FILLERS = f"{CONTAINERS}|set|dataset|split|dir|folder|labels?|list|mini|public|private"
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
YEAR = r"(19|20)\d\d"
DATE = re.compile(
    rf"({YEAR}([./_-]\d\d?){{0,2}}|{YEAR}[01]\d[0-3]\d|\d\d?[./_-]\d\d?[./_-](19|20)?\d\d)"
    rf"([ t_]\d.*)?|[\d. -]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d, _-]*{YEAR}",
    re.IGNORECASE,
)
SITE_WORDS = {"site", "station", "camera", "cam", "location", "deployment", "plot", "haul", "card"}
UNLABELLED = re.compile(
    r"[\W_]*((un|no|not|to)[ _-]?(label(s|l?ed)?|tag(s|ged)?|sort(ed)?|class(ified)?|annotated?"
    r"|categori[sz]ed)|unsure)[\W_\d]*|\?+",
    re.IGNORECASE,
)
MARKS = re.compile(r"\d+|(?<![^\W\d])[^\W\d]{1,2}(?![^\W\d])")  # Numbers, and words of 2 letters.


def is_container(name: str) -> bool:
    return bool(re.fullmatch(CONTAINERS, name, re.IGNORECASE))


def is_storage(name: str) -> bool:
    """Whether a folder says where or when pictures were stored, and not what they show."""
    return bool(STORAGE.fullmatch(name))


@functools.lru_cache(4096)
def is_unlabelled(name: str) -> bool:
    """Whether a would-be class, such as unsorted or no_label, only says that there is none."""
    return bool(UNLABELLED.fullmatch(name))


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@functools.lru_cache(4096)
def _split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    """For seg_train, "train" and ("seg",)."""
    words = [
        re.sub(rf"^(?:{FILLERS})?({'|'.join(SPLIT_WORDS)})(?:{FILLERS})?$", r"\1", word)
        for word in words_in(name)
    ]
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    if splits == {"train", "val"}:
        splits = {"train"}
    if splits == {"test"} and "public" in name.lower():
        splits = {"val"}  # The private one is the test.
    rest = tuple(w for w in words if w not in SPLIT_WORDS and not re.fullmatch(FILLERS, w))
    return (splits.pop() if len(splits) == 1 else None), rest


def split_of(name: str) -> str | None:
    """The split that a name can mean by itself: train, val, test or none."""
    split, rest = _split_and_rest(name)
    return None if rest else split


def splits_among(names: Collection[str]) -> dict[str, str]:
    """Those of some neighbours that name splits.

    seg_train does beside seg_test, and freight_train does not beside test_tube. Beside a plain
    train, train_2 may be a copy, and is none.
    """
    plain = {name: SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}
    parsed = [
        (name, split, rest) for name in names for split, rest in [_split_and_rest(name)] if split
    ]
    return plain | {
        name: split
        for name, split, rest in parsed
        if split not in plain.values()
        and (not rest or any(rest == same and split != other for _, other, same in parsed))
    }


def resemblance(names: Collection[str]) -> str | None:
    """What most of these would-be classes look like, if that is splits, dates or sites."""
    splits = splits_among(names)
    if 2 * len(splits) >= len(names) and len({*splits.values()}) >= min(len(names), 2) > 0:
        return "splits"
    if 2 * sum(bool(DATE.fullmatch(name)) for name in names) > len(names):
        return "dates"
    # One Station wagon is a car, where Station north and Station south are sites.
    sites = [x for x in names if is_storage(x) or (len(names) > 1 and SITE_WORDS & {*words_in(x)})]
    return "sites or batches" if 2 * len(sites) > len(names) else None


def split_on_the_way(folders: Collection[str]) -> str | None:
    """The split that the outermost of a path's folders names."""
    return next(filter(None, map(split_of, folders)), None)


def speller(known: Collection[str]) -> Callable[[str], str]:
    """Gives a label as the known classes spell it, whatever its case, word breaks and zeros."""
    exact, spellings = {*known}, defaultdict(list)
    for name in known:
        spellings[_folded(name)].append(name)

    def spelt(written: str) -> str:
        name = class_name(written)
        fits = [name] if name in exact else spellings.setdefault(_folded(name), [name])
        if len(fits) > 1:
            raise UserError(f"The label {name!r} could mean {' or '.join(fits)}. Spell it as one.")
        return fits[0]

    return spelt


def is_one_slip_from(written: str, known: str) -> bool:
    """Whether one wrong, missing, extra or swapped letter is all that parts two names.

    A number or a letter that stands alone, as in `grade 2` or `type b`, is never taken for a slip.
    """
    written, known = _folded(written), _folded(known)
    if abs(len(written) - len(known)) > 1 or written == known:
        return False
    if MARKS.findall(written) != MARKS.findall(known):
        return False
    while written[:1] == known[:1]:
        written, known = written[1:], known[1:]
    swapped = written[1:2] + written[:1] + written[2:]
    return known in (written[1:], swapped) or known[1:] in (written, written[1:])


def _folded(name: str) -> str:
    spaced = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name.casefold())
    return re.sub(r"^0+(?=\d+$)", "", " ".join(spaced.split()))
