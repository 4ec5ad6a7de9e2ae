"""A run as one .zip file, which may be handed to anyone, and may come from anyone.

It holds only what is listed here, so a new field of a run stays private until it is added. The
same lists apply when it is opened, since a stranger's archive may hold anything.
"""

import dataclasses
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from bcn_keras.common import hub
from bcn_keras.common.cache import cache_entry, cached_folder
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import as_json, write_json
from bcn_keras.common.options import Flags
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers.layouts.packed import ARCHIVE_ERRORS
from bcn_keras.readers.options import DataOptions
from bcn_keras.runs.migrate import read_metrics, read_record
from bcn_keras.runs.record import (
    CLASS_SCORES,
    FORMAT_VERSION,
    METRICS,
    MODEL,
    NOVELTY,
    RECORD,
    TRADE_OFF,
    RunRecord,
    write_pictures,
)

SUFFIX = ".zip"
ARCHIVE = "model.zip"  # Its usual name, and the one that it must have on the hub.
CARD = "README.md"
LEARNT = "learnt.txt"  # The digests of the pictures that can measure nothing.
COPIED_FILES = (MODEL, NOVELTY, TRADE_OFF, CLASS_SCORES)
FILES = (RECORD, METRICS, LEARNT, CARD, *COPIED_FILES)
FIRST_FORMAT = 4
MAX_GIGABYTES = 6  # Unpacked, and again for what its .keras and .npz files unpack to.
MAX_TEXT_BYTES = 200 * 2**20

PUBLIC_FIELDS = (
    *("class_names", "class_counts", "class_lineages", "class_norms", "named_classes", "renames"),
    *("temperature", "calibrated_on", "unsure_below", "parent_from", "novel_parent_from"),
    *("recall_limits", "knows_novel", "novel_caught", "near_duplicate_radius", "precision"),
    *("trained_on_boxes", "model_fingerprint", "finished", "versions"),
)
PUBLIC_METRICS = (
    *("split", "num_images", "left_out", "top1", "top1_with_seen", "top5", "balanced_accuracy"),
    *("balanced_accuracy_interval", "frequent", "common", "rare", "unscored_classes", "ece"),
    *("sure_coverage", "sure_precision", "target_precision", "provable", "min_recall", "novel"),
    *("novel_right", "parent_coverage", "parent_precision", "per_class"),
)
# Every other flag whose value is text may name a file or a column.
PUBLIC_TEXT_FLAGS = (
    *("recipe", "goal", "min_recall", "group_thresholds", "head", "start", "rebalance", "loss"),
    *("regularizer", "framing", "resampling", "value_range", "map_stage", "bilinear_root"),
    *("feature_precision", "optimizer", "schedule", "decay_at", "augmentation", "sampler"),
    *("precision", "bcn_norm", "bcn_weighting"),
)
CHECKPOINT_FLAGS = ("backbone", "second_backbone", "weights")

# Keras's safe mode loads any name of its own, and some of those read files or change its settings.
MODEL_PARTS = re.compile(
    r"keras(\.src)?\.(layers|ops|models|initializers|regularizers|constraints|activations|dtype_policies)\b"
)
PARTS_THAT_READ_FILES = re.compile(
    "Lambda|TFSMLayer|TorchModule|JaxLayer|FlaxLayer|Lookup|TextVectorization|Tokenizer"
)


def is_archive(source: str) -> bool:
    """Returns whether a flag that names a run names an archive, here or on the hub."""
    is_zip = source.lower().endswith(SUFFIX) and not Path(source).expanduser().is_dir()
    return is_zip or source.startswith(hub.HUB)


def absolute(source: str) -> str:
    """Returns the name by which an archive is found from any working folder."""
    return source if source.startswith(hub.HUB) else str(Path(source).expanduser().absolute())


def write(file: Path, folder: Path, record: RunRecord, table: Dataset, card: str) -> None:
    """Writes the archive of a run.

    Args:
        file: The archive.
        folder: The run's folder.
        record: Its record, with the thresholds that the archive is to have.
        table: Its pictures, of which only some digests are kept.
        card: Its model card.
    """
    learnt = sorted(set(table.digests[table.seen_by != ""]) - {""})
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr(CARD, card)
        zipped.writestr(RECORD, as_json(dataclasses.asdict(public_record(record))))
        zipped.writestr(METRICS, as_json(_public_metrics(folder)))
        zipped.writestr(LEARNT, "".join(f"{digest}\n" for digest in learnt))
        for name in COPIED_FILES:
            if (folder / name).exists():  # Weights hardly shrink.
                zipped.write(folder / name, name, zipfile.ZIP_STORED)


def check(file: Path) -> None:
    """Raises `UserError` if `unpack` would refuse a new archive for its size or its layers."""
    try:
        _require_small(file)
        with zipfile.ZipFile(file) as zipped, zipped.open(MODEL) as model:
            _require_plain_layers(model)
    except ValueError as error:
        raise UserError(f"Nobody could open this run as an archive: {error}.") from None


def public_record(record: RunRecord) -> RunRecord:
    """Returns a record that answers as this one does, and names no file, place or column."""
    flags = _public_flags(record.flags)
    fields = {name: getattr(record, name) for name in PUBLIC_FIELDS}
    return RunRecord(request=flags, flags=flags, data_fingerprint="", **fields)


def unpack(source: str, flag: str) -> Path:
    """Returns a folder in the cache that holds an archive's run. It is unpacked only once.

    Raises:
        UserError: If it is missing, damaged, too large, or not from `export --format=run`.
    """
    if source.startswith(hub.HUB):
        file = hub.download(source, ARCHIVE, MAX_GIGABYTES)
    else:
        file = Path(source).expanduser()
    if not file.is_file():
        raise UserError(f"--{flag}={source} is no file.")
    try:
        folder = cache_entry("unpacked", "run", FORMAT_VERSION, stamp(str(file)))
        return cached_folder(folder, lambda draft: _extract(file, draft))
    except (*ARCHIVE_ERRORS, UserError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"--{flag}={source} cannot be opened: {first_line(error)}.") from None


def _extract(file: Path, folder: Path) -> None:
    """Unpacks the `FILES` alone, under their fixed names, and checks what they hold."""
    with zipfile.ZipFile(file) as zipped:
        members = {member.filename: member for member in zipped.infolist()}
        if not {RECORD, METRICS, LEARNT, MODEL} <= members.keys():
            raise ValueError(
                "`export --format=run` has not made it. Unpack it, and give its folder"
            )
        _require_small(file)
        for name in members.keys() & set(FILES):
            with zipped.open(members[name]) as packed, (folder / name).open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
    for name in members.keys() & set(COPIED_FILES):
        _require_small(folder / name)
    _require_plain_layers(folder / MODEL)

    # Older formats are read by following their paths.
    version = json.loads((folder / RECORD).read_bytes())["format_version"]
    if not FIRST_FORMAT <= version <= FORMAT_VERSION:
        raise ValueError(f"it has format {version}. Upgrade to a newer bcn_keras")
    public_record(read_record(folder)).write(folder)
    write_json(folder / METRICS, _public_metrics(folder))
    digests = (folder / LEARNT).read_text("ascii").split()
    learnt = (Record("", digest=digest, seen_by="backbone") for digest in digests)
    write_pictures(folder, Dataset.from_records(learnt))


def _require_small(file: Path) -> None:
    """Refuses a zip file whose contents are too large. No member unpacks past its stated size."""
    with zipfile.ZipFile(file) as zipped:
        members = zipped.infolist()
    texts = [member for member in members if member.filename.endswith((".json", ".txt", ".md"))]
    if sum(member.file_size for member in members) > MAX_GIGABYTES * 1e9:
        raise ValueError(f"it unpacks to more than the limit of {MAX_GIGABYTES} GB")
    if sum(member.file_size for member in texts) > MAX_TEXT_BYTES:
        raise ValueError(f"its text is over the limit of {MAX_TEXT_BYTES // 2**20} MB")


def _require_plain_layers(model: Path | IO[bytes]) -> None:
    """Refuses a model that names anything of Keras's but the parts of a network."""
    with zipfile.ZipFile(model) as zipped:
        config = json.loads(zipped.read("config.json"))
    for part in _serialised_objects(config):
        module, name = str(part.get("module")), str(part["class_name"])
        if name == "function":
            name = str(part.get("config"))
        is_of_keras = module.split(".")[0] == "keras"
        is_plain = (
            MODEL_PARTS.match(module)
            or (module, name) == ("keras", "DTypePolicy")
            or name == "Sequential"
        )
        if PARTS_THAT_READ_FILES.search(name) or (is_of_keras and not is_plain):
            raise ValueError(f"its model holds {name}, which could run code or read files")


def _serialised_objects(config: Any) -> Iterator[dict[str, Any]]:
    """Yields each class or function that a model's config names, however deep it lies."""
    if isinstance(config, dict):
        if "class_name" in config:
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for value in config:
            yield from _serialised_objects(value)


def _public_flags(flags: Flags) -> Flags:
    public = {
        name: value if name in PUBLIC_TEXT_FLAGS or not isinstance(value, str) else None
        for name, value in flags.items()
        if name not in DataOptions.flags()
    }
    for name in filter(flags.get, CHECKPOINT_FLAGS):
        is_handle = "://" in flags[name]
        public[name] = flags[name] if is_handle else PureWindowsPath(flags[name]).name
    return public


def _public_metrics(folder: Path) -> dict[str, Any]:
    metrics = read_metrics(folder)
    return {name: metrics[name] for name in PUBLIC_METRICS if name in metrics} | {"caveats": []}
