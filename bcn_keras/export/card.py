"""The model card, which goes with every export. It names no file, place or column of the user's."""

import re
from typing import Any

from bcn_keras.common.console import table
from bcn_keras.common.files import printable
from bcn_keras.common.hub import HUB
from bcn_keras.inference.recall import percent
from bcn_keras.models.backbones import RANDOM_WEIGHTS
from bcn_keras.models.backbones.presets import PRESETS
from bcn_keras.runs.archive import public_record
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.stored_run import TRAINED_ON_BOXES, StoredRun

MEASURED_ON = {
    "test": "test pictures, which had no part in training",
    "val": "held-out pictures, which may also have calibrated the scores",
    "folds": "training pictures, by cross-validation",
    "train": "pictures that it has trained on, so the figures flatter it",
}
FRAMINGS = {"crop": "cut to their centres", "stretch": "stretched square", "pad": "padded square"}
IMAGENET_NOTE = " Its training pictures, ImageNet-1k, are for non-commercial use."
HUB_HEADER = "---\npipeline_tag: image-classification\ntags:\n- bcn_keras\n---\n\n"


def model_card(run: StoredRun, usage: str) -> str:
    """Returns the card as Markdown. `usage` says how this export is run."""
    record, metrics, pictures = public_record(run.record), run.metrics, run.pictures
    sections = {
        "Use": usage,
        "Accuracy": _describe_figures(metrics, holds_out_places=run.record.holds_out_places),
        "Answers": _describe_rule(record),
        "Backbone and licence": _describe_backbones(record),
        "Classes": _class_table(metrics),
    }
    opening = (
        f"# A classifier of {len(record.class_names):,} classes\n\n"
        f"It was made with bcn_keras {_as_text(record.versions.get('bcn_keras', ''))}, from "
        f"{sum(record.class_counts):,} labelled pictures. It sees pictures "
        f"{FRAMINGS[pictures.framing]}, at {pictures.image_size} pixels.\n"
    )
    return printable(
        opening + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    )


def _describe_figures(metrics: dict[str, Any], holds_out_places: bool) -> str:
    if not metrics["num_images"]:
        return "Nothing has measured it. It knows its classes by their names alone."
    rows = [("Figure", "Value")]
    titles = {
        "balanced_accuracy": "Balanced accuracy, the mean recall of the classes",
        "top1": "Share of the pictures that are right",
        "sure_coverage": "Share of the answers that are sure",
        "sure_precision": "Share of the sure answers that are right",
    }
    rows += [
        (title, f"{metrics[name]:.1%}")
        for name, title in titles.items()
        if metrics.get(name) is not None
    ]
    if metrics.get("balanced_accuracy_interval"):
        low, high = metrics["balanced_accuracy_interval"]
        rows.insert(2, ("Its 95% interval", f"{low:.1%} to {high:.1%}"))
    is_at_new_places = holds_out_places and metrics["split"] in ("val", "folds")
    places = (
        " They come from other places than those that it learnt from." if is_at_new_places else ""
    )
    return (
        f"It was measured on {metrics['num_images']:,} {MEASURED_ON[metrics['split']]}.{places} "
        f"Pictures from other cameras, places or seasons may do far worse.\n\n{table(rows)}"
    )


def _describe_rule(record: RunRecord) -> str:
    if record.unsure_below > 1:
        sentences = ["Every answer is marked `unsure`, since its target precision is not proven."]
    else:
        sentences = [
            f"An answer with a score under {record.unsure_below:.3f} is marked `unsure`. The "
            f"others are meant to be right {percent(record.flags['target_precision'])} of the time."
        ]
    if record.trained_on_boxes:
        sentences.append(TRAINED_ON_BOXES)
    if record.knows_novel:
        sentences.append(
            "A picture that is unlike all the classes is marked `novel`, but a new class that "
            "looks like a known one often is not."
        )
    for limit in record.decision(None, None).recall_limits:
        sentences.append(limit._replace(name=_as_text(limit.name)).describe())
    return " ".join(sentences)


def _describe_backbones(record: RunRecord) -> str:
    flags = record.flags
    if record.is_adopted:
        return "Its author has trained the network, so ask them what it started from."
    lines = [_describe_backbone(flags["backbone"], flags["weights"])]
    if flags["second_backbone"]:
        lines.append(_describe_backbone(flags["second_backbone"], None))
    lines.append(
        "\nThe model holds those weights. The terms of its own training pictures may bind it too."
    )
    return "\n".join(lines)


def _describe_backbone(name: str, weights: str | None) -> str:
    """Returns a list item with a backbone's origin and licence."""
    if (weights or "").lower() == RANDOM_WEIGHTS:
        return f"- {_as_text(name)}, trained from random weights."
    by_handle = {HUB + preset.repository: preset for preset in PRESETS.values()}
    preset = by_handle.get(weights) if weights else PRESETS.get(name) or by_handle.get(name)
    if not (preset and preset.licence):
        source = f", with the weights {_as_text(weights)}" if weights else ""
        return f"- {_as_text(name)}{source}. Its licence has not been checked, so see its source."
    note = IMAGENET_NOTE if preset.repository.endswith("in1k") else ""
    return (
        f"- {_as_text(name)}, from `{preset.repository}`, under the licence {preset.licence}.{note}"
    )


def _class_table(metrics: dict[str, Any]) -> str:
    rows = [("Class", "Trained on", "Measured on", "Recall", "Precision")]
    for name, figures in metrics["per_class"].items():
        recall, precision = (
            "" if figures[share] is None else f"{figures[share]:.1%}"
            for share in ("recall", "precision")
        )
        rows.append(
            (_as_text(name), figures["training_images"], figures["num_images"], recall, precision)
        )
    return table(rows)


def _as_text(name: str) -> str:
    """Escapes a user's text, so that Markdown shows it as it is, on one line."""
    return re.sub(
        r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", " ".join(name.split())
    )
