"""The report's opening: what to do next, from the run's own figures."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.common.console import some
from bcn_keras.reports import places
from bcn_keras.reports.scores import LEFT_OUT, Scored, missed_classes
from bcn_keras.runs.record import RunRecord

MAX_CLASSES_LISTED = 5
MAX_PAIRS_LISTED = 3
MAX_LABELS_LISTED = 3
MIN_PICTURES_TO_JUDGE_CLASS = 5
SPLIT_DESCRIPTIONS = {
    "test": "test pictures, which had no part in training",
    "val": "held-out pictures, which may also have set the model's scores",
    "folds": "training pictures, each answered by a model that had seen neither it nor its "
    "look-alikes",
    "train": "training pictures, which flatter it",
    "all": "pictures",
}


def paragraphs(record: RunRecord, scored: Scored) -> dict[str, str]:
    """Returns each paragraph of advice by its heading, in the order of the page."""
    more_places = places.more_places_advice(scored.metrics)
    if more_places:
        first = {"More places": more_places}
    else:
        first = {"More pictures": _more_pictures_advice(record, scored.metrics)}
    return first | {
        "Look-alikes": _describe_confused_pairs(scored),
        "Labels": _describe_doubted_labels(record),
        "The headline": _describe_headline(scored.metrics)
        + _explain_gap_to_folds(record, scored.metrics),
    }


def _more_pictures_advice(record: RunRecord, metrics: dict[str, Any]) -> str:
    """Says which classes need more pictures most, and what more pictures would gain."""
    per_class = metrics["per_class"]
    counts = {name: figures["training_images"] for name, figures in per_class.items()}
    miss_rates = {
        name: 1 - figures["recall"]
        for name, figures in per_class.items()
        if figures["recall"] not in (None, 1)
    }
    sentences = []
    # No picture of these can be held out, so no figure shows what they lack.
    too_small = [name for name, count in counts.items() if count <= 1 and name not in miss_rates]
    if too_small:
        listed = some(too_small, 10)
        sentences.append(f"These have one picture or none, and need more first: {listed}.")
    if not miss_rates:
        sentences.append("Every class that was scored was found every time. Try harder pictures.")
        return " ".join(sentences)

    # First those with the most to gain for each picture taken.
    neediest = sorted(miss_rates, key=lambda name: -miss_rates[name] / (counts[name] + 1))
    listed = ", ".join(f"{name} ({counts[name]:,} now)" for name in neediest[:MAX_CLASSES_LISTED])
    sentences.append(f"They would help most in {listed}.")
    if record.errors_after_doubling is not None:
        sentences.append(
            _describe_doubling(record.errors_after_doubling, metrics["balanced_accuracy"])
        )
    return " ".join(sentences)


def _describe_doubling(share_of_errors_left: float, balanced_accuracy: float) -> str:
    """Says how many points of accuracy twice the training pictures would add."""
    gain = 100 * (1 - share_of_errors_left) * (1 - balanced_accuracy)
    if gain < 0.5:
        return "But twice as many of every class would add under half a point."
    points = f"{gain:.0f} points" if gain >= 1.5 else "one point"
    return f"Twice as many of every class would add roughly {points}."


def _describe_confused_pairs(scored: Scored) -> str:
    """Names the pairs of classes that are mixed up most, in either direction."""
    names = scored.record.class_names
    is_wrong = (scored.labels >= 0) & ~scored.right
    unordered = np.sort([scored.labels[is_wrong], scored.answers.classes[is_wrong, 0]], axis=0)
    pairs = Counter(zip(*unordered.tolist(), strict=True)).most_common(MAX_PAIRS_LISTED)
    if not pairs:
        return "No two classes were mixed up."
    listed = "; ".join(
        f"{names[first]} and {names[second]} ({count:,})" for (first, second), count in pairs
    )
    total = sum(count for _, count in pairs)
    return (
        f"These make {total:,} of the {is_wrong.sum():,} mistakes: {listed}. Check that their "
        f"labels agree, and that a photo can tell them apart. {_describe_worst_class(scored)}"
    )


def _describe_worst_class(scored: Scored) -> str:
    """Names the class with the lowest recall, and what it is most often taken for."""
    worst = missed_classes(scored.metrics)[0]
    in_class = scored.labels == scored.record.class_names.index(worst)
    [(answer, count)] = Counter(scored.answers.classes[in_class & ~scored.right, 0]).most_common(1)
    return (
        f"The class that is found least is {worst}: {count:,} of its {in_class.sum():,} pictures "
        f"are taken for {scored.record.class_names[answer]}."
    )


def _describe_doubted_labels(record: RunRecord) -> str:
    """Says how many of the training labels look wrong, with a few examples."""
    checked, doubted = record.labels_checked, record.doubted_labels
    if not checked:
        return "This run did not check the training labels. The check_data command does."
    if not doubted:
        return f"None of the {checked:,} training labels that were checked looks wrong."
    examples = [
        f"{Path(doubt['path']).name} ({doubt['label']}, or {doubt['answer']}?)" for doubt in doubted
    ]
    verb = "looks" if len(doubted) == 1 else "look"
    return (
        f"{len(doubted):,} of the {checked:,} training labels that were checked "
        f"{verb} wrong: {some(examples, MAX_LABELS_LISTED)}. "
        "Between look-alikes, many are the model's own mistakes. The review command shows them."
    )


def _describe_headline(metrics: dict[str, Any]) -> str:
    """Says what the headline figure measures, how exact it is, and what it leaves out."""
    low, high = metrics["balanced_accuracy_interval"]
    pictures = SPLIT_DESCRIPTIONS[metrics["split"]]
    text = (
        f"It is the balanced accuracy on {metrics['num_images']:,} {pictures}. "
        f"On more pictures of this kind it would probably lie between {low:.1%} and {high:.1%}."
    )
    for reason, count in metrics["left_out"].items():
        if count:
            text += f" It leaves out {count:,} pictures that {LEFT_OUT[reason]}."
    sizes = [figures["num_images"] for figures in metrics["per_class"].values()]
    unscored = sizes.count(0)
    if unscored:
        text += f" It leaves out {unscored:,} of the {len(sizes):,} classes, for lack of pictures."
    limit = MIN_PICTURES_TO_JUDGE_CLASS
    small_classes = len([size for size in sizes if 0 < size < limit])
    if small_classes:
        text += f" In {small_classes:,} of the classes it rests on under {limit} pictures."
    return text


def _explain_gap_to_folds(record: RunRecord, metrics: dict[str, Any]) -> str:
    """Says why the search's accuracy differs from the headline, if it lies outside its interval.

    The text starts with a space, since it follows the headline's.
    """
    if not record.search:
        return ""
    on_folds = record.search[0]["accuracy"]
    low, high = metrics["balanced_accuracy_interval"]
    if low <= on_folds <= high:
        return ""
    if on_folds < low:
        cause = "each fold learns from fewer pictures, or these pictures are easier"
    elif metrics["split"] == "folds":
        cause = "that figure had the luck of being the best of many, or mixed the places"
    else:
        cause = (
            "the training pictures are more like each other than like these, as those of one "
            "place, day or camera are. Pictures from more of them would close the gap"
        )
    return (
        f" On the folds of the training pictures, the search got {on_folds:.1%}. Go by the "
        f"headline: {cause}."
    )
