"""Sums up a run's figures in a few lines, for a terminal and for the report."""

from pathlib import Path
from typing import Any

from bcn_keras.common.shell import command_line
from bcn_keras.inference.recall import RecallLimit, percent
from bcn_keras.inference.trade_off import Offer, describe_offers
from bcn_keras.reports.places import describe_places
from bcn_keras.reports.scores import CLASS_SIZE_GROUPS, LEFT_OUT, missed_classes
from bcn_keras.runs.record import REPORT

WORST_CLASSES_LISTED = 3


UNTESTED = (
    "The model knows its classes by their names alone. Nothing has measured its accuracy, and none "
    "of its answers is sure."
)


def summarize(metrics: dict[str, Any]) -> str:
    """Returns the main figures of `metrics.json` in a few lines."""
    if not metrics["num_images"]:
        return UNTESTED
    lines = [  # Each is empty where it does not apply.
        _describe_accuracy(metrics),
        *headline_warnings(metrics),
        _describe_left_out(metrics),
        _describe_unscored_classes(metrics),
        _describe_lowest_recall(metrics),
        _describe_recall_by_class_size(metrics),
        *describe_min_recall(metrics),
        describe_sure_answers(metrics) + more_labels_advice(metrics),
        describe_offers([Offer(**offer) for offer in metrics["provable"]]),
        _describe_parents(metrics),
        _describe_unknown_classes(metrics),
        describe_comparison(metrics),
    ]
    return "\n".join(line for line in lines if line)


def summarize_job(folder: Path, metrics: dict[str, Any]) -> str:
    """Returns the summary of the finished run in `folder`, and says what to do next."""
    if metrics["num_images"]:
        advice = f"open {folder / REPORT} to see what would improve it, or classify new photos"
        command = "predict"
    else:
        advice, command = "teach it by labelling some photos", "review"
    return (
        f"{summarize(metrics)}\nNext, {advice}:\n"
        f"  {command_line(command, {'workdir': folder, 'images': 'FOLDER'})}"
    )


def headline_warnings(metrics: dict[str, Any]) -> list[str]:
    """Lists what a reader must know to take the headline rightly."""
    return [line for line in (chance_warning(metrics), describe_places(metrics)) if line]


def chance_warning(metrics: dict[str, Any]) -> str:
    """Returns a warning if the headline is no better than guessing."""
    chance = 1 / len(metrics["per_class"])
    if metrics["balanced_accuracy"] > chance + 1e-9:
        return ""
    return (
        f"That is no better than guessing, which gets {chance:.1%}. Either the model has learnt "
        "nothing, or these pictures are unlike those that it has learnt from. Do not rely on it."
    )


def describe_comparison(metrics: dict[str, Any]) -> str:
    """Says whether the run is better or worse than the one that it was compared with."""
    pair = metrics["against"]
    if not pair:
        return ""
    low, high = pair["difference_interval"]
    if low > 0:
        verdict = "better"
    elif high < 0:
        verdict = "worse"
    else:
        verdict = "not clearly different"
    return (
        f"On the same {pair['num_images']:,} pictures: {pair['before']:.1%} before "
        f"({pair['run']}), and {pair['now']:.1%} now. That is {verdict}: "
        f"{100 * pair['difference']:+.1f} points (95% interval {100 * low:+.1f} to "
        f"{100 * high:+.1f}), with {pair['mended']:,} answers mended and {pair['broken']:,} broken."
    )


def more_labels_advice(metrics: dict[str, Any]) -> str:
    """Says how many more labels or places would make more answers sure.

    The text starts with a space, since it follows the sentence about the sure answers.
    """
    outlook = metrics["more_labels"]
    if not outlook:
        return ""
    more_places = outlook.get("places")
    if more_places:
        return (
            f" It has seen too few places to prove more. With {more_places:,} more values of "
            f"{metrics['places']['column']!r}, it could be sure of {outlook['coverage']:.0%}."
        )
    val_size = outlook.get("val")
    if val_size:
        needed = f"a val split of about {val_size:,}"
    else:
        needed = f"about {outlook['labels']:,} more"
    return (
        f" It has too few labels to prove more. With {needed}, of other subjects or scenes, it "
        f"could be sure of {outlook['coverage']:.0%}."
    )


def _describe_accuracy(metrics: dict[str, Any]) -> str:
    low, high = metrics["balanced_accuracy_interval"]
    return (
        f"Balanced accuracy {metrics['balanced_accuracy']:.1%} (95% interval {low:.1%} to "
        f"{high:.1%}), top-1 {metrics['top1']:.1%}, on {metrics['num_images']:,} pictures "
        f"({metrics['split']})."
    )


def _describe_left_out(metrics: dict[str, Any]) -> str:
    reasons = [
        f"pictures that {LEFT_OUT[reason]} ({count:,})"
        for reason, count in metrics["left_out"].items()
        if count
    ]
    if not reasons:
        return ""
    text = f"Left out: {', and '.join(reasons)}."
    if metrics["top1_with_seen"] is not None:
        text += f" On the whole split, as papers count, top-1 is {metrics['top1_with_seen']:.1%}."
    return text


def _describe_unscored_classes(metrics: dict[str, Any]) -> str:
    unscored = metrics["unscored_classes"]
    if not unscored:
        return ""
    total = len(metrics["per_class"])
    worst_case = metrics["balanced_accuracy"] * (total - unscored) / total
    return (
        f"That leaves out {unscored:,} of the {total:,} classes, which had no picture to test on. "
        f"If those were all missed, it would be {worst_case:.1%}."
    )


def _describe_lowest_recall(metrics: dict[str, Any]) -> str:
    """Names the few classes with the lowest recall."""
    per_class = metrics["per_class"]
    listed = []
    for name in missed_classes(metrics)[:WORST_CLASSES_LISTED]:
        recall, size = per_class[name]["recall"], per_class[name]["num_images"]
        listed.append(f"{name} {recall:.0%} ({round(size * (1 - recall)):,} of {size:,} missed)")
    return f"Lowest recall: {', '.join(listed)}." if listed else ""


def _describe_recall_by_class_size(metrics: dict[str, Any]) -> str:
    groups = [group for group in reversed(CLASS_SIZE_GROUPS) if metrics[group] is not None]
    if len(groups) < 2:  # It would repeat the balanced accuracy.
        return ""
    recalls = ", ".join(f"{group} {metrics[group]:.1%}" for group in groups)
    return f"Recall by class size: {recalls}."


def describe_min_recall(metrics: dict[str, Any]) -> list[str]:
    """Says for each class of `--min_recall` what it costs, and how it has done here."""
    lines = []
    for figures in metrics["min_recall"]:
        line = RecallLimit(**figures["limit"]).describe()
        if figures["num_images"]:
            line += (
                f" Here ({metrics['split']}) it finds {figures['found']:,} of "
                f"{figures['num_images']:,}, and raises a false alarm on "
                f"{figures['wrongly_found']:,} of the {figures['num_others']:,} others."
            )
        lines.append(line)
    return lines


def describe_sure_answers(metrics: dict[str, Any]) -> str:
    """Says how many answers are sure, and whether those have reached the target precision."""
    text = f"It is sure of {metrics['sure_coverage']:.1%} of the pictures"
    reached, target = metrics["sure_precision"], metrics["target_precision"]
    if reached is not None:
        text += f", and right on {reached:.1%} of those"
    if target is None:
        return f"{text}."
    if reached is not None and reached < target:
        return f"{text}, which is short of the {percent(target)} that they were meant to reach."
    return f"{text}, at a target precision of {percent(target)}."


def _describe_parents(metrics: dict[str, Any]) -> str:
    if metrics["parent_precision"] is None:
        return ""
    return (
        f"It names a parent for {metrics['parent_coverage']:.1%} of the rest, and "
        f"{metrics['parent_precision']:.1%} of those are right."
    )


def _describe_unknown_classes(metrics: dict[str, Any]) -> str:
    total = sum(metrics["unknown_classes"].values())
    if not total:
        return ""
    sure = round(total * (1 - metrics["unknown_unsure"]))
    text = f"Of {total:,} more pictures, of unknown classes, it answered {sure:,} with confidence"
    if metrics["unknown_novel"] is not None:
        text += f", and marked {round(total * metrics['unknown_novel']):,} as novel"
    return f"{text}."
