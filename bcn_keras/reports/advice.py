"""The report's opening: what to do next, from the run's own figures."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.common.console import some
from bcn_keras.reports import places
from bcn_keras.reports.scores import LEFT_OUT, Scored
from bcn_keras.runs.record import RunRecord

CLASSES, PAIRS, LABELS = 5, 3, 3
FEW_PICTURES = 5  # To judge one class by.
SCORED_ON = {
    "test": "test pictures, which had no part in training",
    "val": "held-out pictures, which may also have set the model's scores",
    "folds": "training pictures, each answered by a model that had seen neither it nor its "
    "look-alikes",
    "train": "training pictures, which flatter it",
    "all": "pictures",
}


def sentences(record: RunRecord, scored: Scored) -> dict[str, str]:
    """Each under its heading."""
    if more_places := places.advice(scored.metrics):
        first = {"More places": more_places}
    else:
        first = {"More pictures": _more_pictures(record, scored.metrics)}
    return first | {
        "Look-alikes": _pairs(scored),
        "Labels": _labels(record),
        "The headline": _headline(scored.metrics),
    }


def _more_pictures(record: RunRecord, metrics: dict[str, Any]) -> str:
    missed = {
        name: (1 - own["recall"], own["training_images"])
        for name, own in metrics["per_class"].items()
        if own["recall"] not in (None, 1)
    }
    # No picture of these can be held out, so no figure shows what they lack.
    lone = [
        x
        for x, own in metrics["per_class"].items()
        if own["training_images"] <= 1 and x not in missed
    ]
    first = f"These have one picture or none, and need more first: {some(lone, 10)}. " * bool(lone)
    if not missed:
        return f"{first}Every class that was scored was found every time. Try harder pictures."
    # The most to gain for each picture taken.
    needy = sorted(missed, key=lambda name: -missed[name][0] / (missed[name][1] + 1))[:CLASSES]
    listed = ", ".join(f"{name} ({missed[name][1]:,} now)" for name in needy)
    advice = f"{first}They would help most in {listed}."
    if (left := record.errors_after_doubling) is None:
        return advice
    if (gain := 100 * (1 - left) * (1 - metrics["balanced_accuracy"])) < 0.5:
        return f"{advice} But twice as many of every class would add under half a point."
    points = f"{gain:.0f} points" if gain >= 1.5 else "one point"
    return f"{advice} Twice as many of every class would add roughly {points}."


def _pairs(scored: Scored) -> str:
    wrong, names = (scored.labels >= 0) & ~scored.right, scored.record.class_names
    both = np.sort([scored.labels[wrong], scored.answers.classes[wrong, 0]], axis=0)
    if not (pairs := Counter(zip(*both.tolist(), strict=True)).most_common(PAIRS)):
        return "No two classes were mixed up."
    listed = "; ".join(f"{names[one]} and {names[other]} ({n:,})" for (one, other), n in pairs)
    return (
        f"These make {sum(n for _, n in pairs):,} of the {wrong.sum():,} mistakes: {listed}. Check "
        f"that their labels agree, and that a photo can tell them apart. {_worst_class(scored)}"
    )


def _worst_class(scored: Scored) -> str:
    figures = {x: own for x, own in scored.metrics["per_class"].items() if own["num_images"]}
    name = min(figures, key=lambda x: (figures[x]["recall"], -figures[x]["num_images"]))
    own = scored.labels == scored.record.class_names.index(name)
    [(answer, count)] = Counter(scored.answers.classes[own & ~scored.right, 0]).most_common(1)
    return (
        f"The class that is found least is {name}: {count:,} of its {own.sum():,} pictures are "
        f"taken for {scored.record.class_names[answer]}."
    )


def _labels(record: RunRecord) -> str:
    checked, doubted = record.labels_checked, record.doubted_labels
    if not checked:
        return "This run did not check the training labels. The check_data command does."
    if not doubted:
        return f"None of the {checked:,} training labels that were checked looks wrong."
    examples = [f"{Path(x['path']).name} ({x['label']}, or {x['answer']}?)" for x in doubted]
    return (
        f"{len(doubted):,} of the {checked:,} training labels that were checked "
        f"look{'s' * (len(doubted) == 1)} wrong: {some(examples, LABELS)}. "
        "Between look-alikes, many are the model's own mistakes. The review command shows them."
    )


def _headline(metrics: dict[str, Any]) -> str:
    low, high = metrics["balanced_accuracy_interval"]
    sizes = [own["num_images"] for own in metrics["per_class"].values()]
    text = (
        f"It is the balanced accuracy on {metrics['num_images']:,} {SCORED_ON[metrics['split']]}. "
        f"On more pictures of this kind it would probably lie between {low:.1%} and {high:.1%}."
    )
    for reason, count in metrics["left_out"].items():
        text += f" It leaves out {count:,} pictures that {LEFT_OUT[reason]}." * bool(count)
    if unscored := sizes.count(0):
        text += f" It leaves out {unscored:,} of the {len(sizes):,} classes, for lack of pictures."
    if few := sum(0 < size < FEW_PICTURES for size in sizes):
        text += f" In {few:,} of the classes it rests on under {FEW_PICTURES} pictures."
    return text
