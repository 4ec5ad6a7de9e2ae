"""The `review` command's job: a page of the pictures that are most worth labelling."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.audit.options import ReviewOptions
from bcn_keras.audit.ordering import Pool, review_order
from bcn_keras.console import log, some
from bcn_keras.dataset.directions import centred_directions
from bcn_keras.dataset.identity import identified
from bcn_keras.dataset.table import Dataset, Record, digest_of, rows_by_class
from bcn_keras.dataset.unlabelled import list_images, named_in
from bcn_keras.errors import UserError
from bcn_keras.files import printable, write_text
from bcn_keras.images.boxes import box_text
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import PictureSpec
from bcn_keras.inference.decision import Prediction
from bcn_keras.inference.run import StoredRun
from bcn_keras.outputs import replacing, require_replaceable
from bcn_keras.reports import drawing

CHOICES = 5
ROUNDING = 0.002  # What float32 makes of the distance between two copies.
DOUBT_EVERY = 5  # Cards, until the doubted training labels run out.

SIDE, EXAMPLE_SIDE, EXAMPLES = 448, 160, 3


class Card(NamedTuple):
    """A picture to decide on, why, and the classes to offer, each with a note such as its score."""

    picture: Record
    reason: str
    choices: Sequence[tuple[str, str]]


def review(run: StoredRun, options: ReviewOptions) -> Path:
    """Gives the page's path. Without `--images` it shows the doubted training labels alone."""
    output = Path(options.output).expanduser()
    if output.is_dir() or not output.suffix:
        output /= "review.html"
    require_replaceable([output], named_in(options.pictures))
    own = run.dataset(options.pictures.image_root)
    doubts = _doubts(run, own)
    listed = list_images(options.pictures) if options.pictures.images or not doubts else []
    new = _new_to(own, identified([each for each in listed if not each.problem]))

    cards = _new_cards(run, new, options.limit)
    for turn, card in enumerate(doubts, start=1):
        cards.insert(turn * DOUBT_EVERY - 1, card)
    if not (cards := cards[: options.limit]):
        raise UserError(
            f"--images={options.pictures.images} holds no new picture that can be read."
        )
    html = _page(run, cards, own.usable().split("train"))
    with replacing(output):
        write_text(output, html)
    log.info(
        "Wrote %s, with %d pictures. Open it, save corrections.csv, and then run: python -m "
        "bcn_keras.train --add_to=%s --corrections=corrections.csv --workdir=NEW_RUN",
        *(output, len(cards), run.folder),
    )
    return output


def _new_to(own: Dataset, pictures: list[Record]) -> list[Record]:
    """One of each that nobody has labelled or discarded, and that is no part of a test picture."""
    settled = {*own.keys[(own.labels >= 0) | (own.labelled_by == "review")]}
    held_out = {*own.digests[own.splits != "train"]} - {""}
    unique = {each.key: each for each in reversed(pictures)}
    new = [x for key, x in unique.items() if key not in settled and x.digest not in held_out]
    if known := len(unique) - len(new):
        log.info("Left out %d pictures that the run trained on, tests on or has discarded.", known)
    return sorted(new)


def _doubts(run: StoredRun, own: Dataset) -> list[Card]:
    doubted = {(each["digest"], tuple(each["box"])): each for each in run.record.doubted_labels}
    pairs = [
        (picture, doubt)
        for picture in own.usable().records()
        for name in (picture.digest, picture.path)
        if picture.labelled_by != "review" and (doubt := doubted.pop((name, picture.box), None))
    ]
    pairs.sort(key=lambda pair: run.record.doubted_labels.index(pair[1]))
    return [
        Card(
            picture,
            "A training picture whose label may be wrong",
            [(doubt["label"], "its label now"), (doubt["answer"], f"{doubt['score']:.0%}")],
        )
        for picture, (_, doubt) in zip(identified([x for x, _ in pairs]), pairs, strict=True)
        if not picture.problem
    ]


def _new_cards(run: StoredRun, pictures: list[Record], limit: int) -> list[Card]:
    answered, vectors, unreadable = list[tuple[Record, Prediction]](), [], []
    outputs = run.outputs(pictures, "Predicting") if pictures else ()
    for picture, each in zip(pictures, outputs, strict=True):
        if isinstance(each, UnreadableError):
            unreadable.append(f"{picture.path} ({each})")
        else:
            answered.append((picture, run.decision.prediction(picture.path, [each], CHOICES)))
            vectors.append(each["vector"])
    if unreadable:
        log.warning(
            "Skipping %d pictures that cannot be read: %s.", len(unreadable), some(unreadable)
        )
    if not answered:
        return []
    numbers = {name: i for i, name in enumerate(run.class_names)}
    counts, radius = np.array(run.record.class_counts), run.record.near_duplicate_radius
    novelty = run.decision.novelty
    pool = Pool(
        (novelty.centred if novelty else centred_directions)(np.stack(vectors)),
        np.array([[numbers[name] for name in answer.labels] for _, answer in answered]),
        np.array([answer.scores for _, answer in answered]),
        np.array([bool(answer.novel) for _, answer in answered]),
    )
    order, twins = review_order(pool, counts, limit, max(radius, ROUNDING))
    if twins:
        log.info("Left out %d near-duplicates of pictures on the page.", twins)
    is_rare = counts[pool.classes[:, 0]] < run.record.group_thresholds[0]
    return [_card(*answered[row], is_rare[row]) for row in order]


def _card(picture: Record, answer: Prediction, is_rare: bool) -> Card:
    reasons = {
        "Novel: unlike anything that the model knows": answer.novel,
        "The model is unsure": answer.unsure,
        "Likely one of a rare class": is_rare,
        "The model is sure": True,
    }
    notes = (f"{score:.0%}" for score in answer.scores)
    choices = list(zip(answer.labels, notes, strict=True))
    return Card(picture, next(filter(reasons.get, reasons)), choices)


def _page(run: StoredRun, cards: Sequence[Card], train: Dataset) -> str:
    urls = drawing.thumbnails([card.picture for card in cards], run.pictures, SIDE)
    pictures = [
        {
            "path": os.path.abspath(picture.path),
            "box": box_text(picture.box),
            "digest": picture.digest,
            "reason": reason,
            "choices": choices,
            "src": url,
        }
        for (picture, reason, choices), url in zip(cards, urls, strict=True)
        if url
    ]
    # The browser keeps the work under this, so the same page made again finds it.
    key = digest_of(repr([(x["digest"], x["box"]) for x in pictures]).encode())[:16]
    data = {
        "key": key,
        "classes": run.class_names,
        "pictures": pictures,
        "examples": _examples(cards, train, run.pictures),
    }
    template = drawing.templates("bcn_keras.audit").get_template("review.html")
    return printable(template.render(title=run.folder.name, data=data))


def _examples(cards: Sequence[Card], train: Dataset, spec: PictureSpec) -> list[tuple[str, str]]:
    """A few of each class on offer, from all through its pictures, and none that is in doubt."""
    offered = {name for card in cards for name, _ in card.choices}
    shown = {card.picture.key for card in cards}
    train = train.take(np.array([key not in shown for key in train.keys], bool))
    rows = [
        row
        for own in rows_by_class(train.labels)
        if len(own) and train.class_names[train.labels[own[0]]] in offered
        for row in np.unique(own[np.linspace(0, len(own) - 1, EXAMPLES).astype(int)])
    ]
    urls = drawing.thumbnails(list(map(train.record, rows)), spec, EXAMPLE_SIDE)
    return [
        (train.class_names[train.labels[row]], url)
        for row, url in zip(rows, urls, strict=True)
        if url
    ]
