"""The `review` command's job."""

from pathlib import Path

import numpy as np

from bcn_keras.audit import worth
from bcn_keras.console import log, some
from bcn_keras.data.dataset import Dataset, Record
from bcn_keras.data.directions import centred_directions
from bcn_keras.data.identity import identified
from bcn_keras.data.pixels import UnreadableError
from bcn_keras.data.sources.images import list_images, named_in
from bcn_keras.errors import UserError
from bcn_keras.files import write_text
from bcn_keras.outputs import replacing, require_replaceable
from bcn_keras.pipeline.settings import ReviewSettings
from bcn_keras.reports import review as page
from bcn_keras.reports.review import Card
from bcn_keras.runs.judge import Prediction
from bcn_keras.runs.migrate import own_pictures
from bcn_keras.runs.run import Run

CHOICES = 5
ROUNDING = 0.002  # What float32 makes of the distance between two copies.
DOUBT_EVERY = 5  # Cards, until the doubted training labels run out.


def review(run: Run, settings: ReviewSettings) -> Path:
    """Gives the page's path. Without `--images` it shows the doubted training labels alone."""
    output = Path(settings.output).expanduser()
    if output.is_dir() or not output.suffix:
        output /= "review.html"
    require_replaceable([output], named_in(settings.pictures))
    own = own_pictures(run, settings.pictures.image_root)
    doubts = _doubts(run, own)
    listed = list_images(settings.pictures) if settings.pictures.images or not doubts else []
    new = _new_to(own, identified([each for each in listed if not each.problem]))

    cards = _new_cards(run, new, settings.limit)
    for turn, card in enumerate(doubts, start=1):
        cards.insert(turn * DOUBT_EVERY - 1, card)
    if not (cards := cards[: settings.limit]):
        raise UserError(
            f"--images={settings.pictures.images} holds no new picture that can be read."
        )
    html = page.render(run.folder.name, run.class_names, cards, own.usable().split("train"))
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


def _doubts(run: Run, own: Dataset) -> list[Card]:
    doubted = {}
    for each in run.record.doubted_labels:  # An older run knows them by their paths alone.
        doubted[each.get("digest", each["path"]), tuple(each["box"])] = each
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


def _new_cards(run: Run, pictures: list[Record], limit: int) -> list[Card]:
    answered, vectors, unreadable = list[tuple[Record, Prediction]](), [], []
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


def _card(picture: Record, answer: Prediction, is_rare: bool) -> Card:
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
