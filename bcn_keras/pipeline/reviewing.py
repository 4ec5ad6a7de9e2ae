"""The `review` command's job."""

import os
from pathlib import Path

import numpy as np

from bcn_keras.audit import worth
from bcn_keras.console import log, some
from bcn_keras.data.directions import centred_directions
from bcn_keras.data.index import Index, Listed
from bcn_keras.data.pixels import UnreadableError
from bcn_keras.data.sources.images import list_images, named_in
from bcn_keras.errors import UserError
from bcn_keras.files import require_replaceable, write_text
from bcn_keras.pipeline.settings import ReviewSettings
from bcn_keras.reports import review as page
from bcn_keras.reports.review import Card
from bcn_keras.runs import own_data
from bcn_keras.runs.judge import Prediction
from bcn_keras.runs.run import Run

CHOICES = 5
ROUNDING = 0.002  # What float32 makes of the distance between two copies.
DOUBT_EVERY = 5  # Cards, until the doubted training labels run out.


def review(run: Run, settings: ReviewSettings) -> Path:
    """Gives the page's path. Without `--images` it shows the doubted training labels alone."""
    output = Path(settings.output).expanduser()
    if output.is_dir() or not output.suffix:
        output /= "review.html"
    require_replaceable(output, page.MARK, named_in(settings.pictures))
    doubts = _doubts(run)
    listed = list_images(settings.pictures) if settings.pictures.images or not doubts else []
    own = _own_pictures(run).split("train")
    labelled = {
        (os.path.realpath(path), box) for path, box in zip(own.paths, own.boxes, strict=True)
    }
    unique = {
        (os.path.realpath(x.path), x.box): Listed(x.path, x.box) for x in listed if not x.problem
    }
    new = [picture for key, picture in unique.items() if key not in labelled]
    if len(new) < len(unique):
        log.info("Left out %d pictures that the run was trained on.", len(unique) - len(new))

    cards = _new_cards(run, new, settings.limit)
    for turn, card in enumerate(doubts, start=1):
        cards.insert(turn * DOUBT_EVERY - 1, card)
    if not (cards := cards[: settings.limit]):
        raise UserError(
            f"--images={settings.pictures.images} holds no new picture that can be read."
        )
    write_text(output, page.render(run.folder.name, run.class_names, cards, own))
    log.info(
        "Wrote %s, with %d pictures. Open it, save corrections.csv, and then run: python -m "
        "bcn_keras.train --add_to=%s --corrections=corrections.csv --workdir=NEW_RUN",
        *(output, len(cards), run.folder),
    )
    return output


def _own_pictures(run: Run) -> Index:
    try:
        return own_data.read(run)
    except UserError as error:
        log.warning("The page shows no training examples, since the run's data is gone: %s", error)
        return Index.from_records([])


def _doubts(run: Run) -> list[Card]:
    return [
        Card(
            Listed(each["path"], tuple(each["box"])),
            "A training picture whose label may be wrong",
            [(each["label"], "its label now"), (each["answer"], f"{each['score']:.0%}")],
        )
        for each in run.record.doubted_labels
        if os.path.exists(each["path"])
    ]


def _new_cards(run: Run, pictures: list[Listed], limit: int) -> list[Card]:
    answered, vectors, unreadable = list[tuple[Listed, Prediction]](), [], []
    outputs = run.outputs(pictures, "Predicting") if pictures else ()
    for picture, each in zip(pictures, outputs, strict=True):
        if isinstance(each, UnreadableError):
            unreadable.append(f"{picture.path} ({each})")
        else:
            answered.append((picture, run.judge.answer(picture.path, [each], CHOICES)))
            vectors.append(each["vector"])
    if unreadable:
        log.warning(
            "Skipping %d pictures that cannot be read: %s.", len(unreadable), some(unreadable)
        )
    if not answered:
        return []
    numbers = {name: i for i, name in enumerate(run.class_names)}
    counts, radius = np.array(run.record.class_counts), run.record.near_duplicate_radius
    novelty = run.judge.trust.novelty
    pool = worth.Pool(
        (novelty.centred if novelty else centred_directions)(np.stack(vectors)),
        np.array([[numbers[name] for name in answer.labels] for _, answer in answered]),
        np.array([answer.scores for _, answer in answered]),
        np.array([bool(answer.novel) for _, answer in answered]),
    )
    order, twins = worth.in_order(pool, counts, limit, max(radius, ROUNDING))
    if twins:
        log.info("Left out %d near-duplicates of pictures on the page.", twins)
    is_rare = counts[pool.classes[:, 0]] < run.record.thresholds[0]
    return [_card(*answered[row], is_rare[row]) for row in order]


def _card(picture: Listed, answer: Prediction, is_rare: bool) -> Card:
    reasons = {
        "Novel: unlike anything that the model knows": answer.novel,
        "The model is unsure": answer.unsure,
        "Likely one of a rare class": is_rare,
        "The model is sure": True,
    }
    notes = (f"{score:.0%}" for score in answer.scores)
    return Card(
        picture, next(filter(reasons.get, reasons)), list(zip(answer.labels, notes, strict=True))
    )
