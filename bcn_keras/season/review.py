"""The `review` command's job: the pictures that are most worth labelling, or a random sample."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import write_text
from bcn_keras.common.options import as_flags
from bcn_keras.common.outputs import replacing, require_replaceable
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.directions import centred_directions
from bcn_keras.dataset.identity import identified, recognised, recognised_table, with_digests
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.boxes import box_text
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.inference.decision import Prediction
from bcn_keras.readers.corrections import CANNOT_TELL, files_in, read_corrections
from bcn_keras.readers.lists.paths import paths_in
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import list_images, named_in
from bcn_keras.runs import cached_outputs
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import (
    drawn_for_audits,
    in_audit_order,
    note_draw,
    read_draws,
    settled_in,
    spent,
)
from bcn_keras.season.options import ReviewOptions
from bcn_keras.season.review_order import Unreviewed, clusters, review_order
from bcn_keras.season.review_page import Card, render

CHOICES = 5
ROUNDING = 0.002  # What float32 makes of the distance between two copies.
DOUBT_EVERY = 5  # Cards, until the doubted training labels run out.
TELLING_NAMES = 0.5  # Of the way from chance to certainty: the mean score of names that tell.


def review(run: StoredRun, options: ReviewOptions) -> Path:
    """Gives the output's path. Without `--images` it shows the doubted training labels alone."""
    output = Path(options.output).expanduser()
    if output.is_dir() or not output.suffix:
        output /= "review.html"
    require_replaceable([output], [*named_in(options.pictures), *paths_in(options.audited or "")])
    own, is_list = run.dataset(options.pictures.image_root), output.suffix.lower() == ".csv"
    if options.audit:
        sample = _sample(run, own, options)
        cards = [Card(x, "", ()) for x in sample] if is_list else _audit_cards(run, sample)
    else:
        cards = _picks(run, own, options)
    if not cards:
        raise UserError(
            f"--images={options.pictures.images} holds no new picture that can be read."
        )
    command, labels = _next_command(run, options), _earlier_labels(run, options, cards)
    with replacing(output):
        if is_list:
            _write_list(output, [card.picture for card in cards], labels)
        else:
            train = own.usable().split("train")
            write_text(output, render(run, cards, train, command, bool(options.audit), labels))
    note_draw(run.folder, "audit" if options.audit else "picks", [x.picture for x in cards])
    advice = "Open it, and it will say what to run next."
    if is_list:
        doubts = ", with ? where you cannot tell" if options.audit else ""
        advice = f"Fill in the labels{doubts}, and run:\n{command}{shlex.quote(str(output))}"
    log.info("Wrote %s, with %d pictures. %s", output, len(cards), advice)
    return output


def _sample(run: StoredRun, table: Dataset, options: ReviewOptions) -> list[Record]:
    """Draws the audit, from the pictures that the run has not learnt from."""
    listed = with_digests(list_images(options.pictures))
    settled = settled_in(recognised_table(table, listed))
    used_up = spent(read_draws(run.folder, "audit", listed), settled)
    return in_audit_order(listed, settled.keys() | used_up)[: options.audit]


def _earlier_labels(run: StoredRun, options: ReviewOptions, cards: list[Card]) -> dict[str, str]:
    """Gives the labels of `--audited` by the pictures' keys, as a person would write them."""
    files, root = files_in(options.audited or ""), options.pictures.image_root
    decisions = read_corrections(files, root, run.record.vocabulary(), "audited")
    decisions = recognised(decisions, [card.picture for card in cards])
    return {x.key: "?" if x.label == CANNOT_TELL else x.label for x in decisions}


def _audit_cards(run: StoredRun, sample: list[Record]) -> list[Card]:
    return [
        Card(picture, "Drawn at random. Judge it by your own eyes", _choices(answer))
        for picture, answer, _ in _answered(run, sample)
    ]


def _picks(run: StoredRun, own: Dataset, options: ReviewOptions) -> list[Card]:
    doubts = _doubts(run, own)
    listed = list_images(options.pictures) if options.pictures.images or not doubts else []
    new = _new_to(own, identified([each for each in listed if not each.problem]))
    audited = drawn_for_audits(run.folder, new)
    if len(free := [each for each in new if each.key not in audited]) < len(new):
        log.info("Left out %d pictures that serve as the audit.", len(new) - len(free))
    cards = _new_cards(run, free, options.limit)
    for turn, card in enumerate(doubts, start=1):
        cards.insert(turn * DOUBT_EVERY - 1, card)
    return cards[: options.limit]


def _new_to(own: Dataset, pictures: list[Record]) -> list[Record]:
    """One of each that nobody has labelled or discarded, and that is no part of a test picture."""
    own = recognised_table(own, pictures)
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
        for name in (picture.digest, *picture.file_digests, picture.path)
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


def _answered(
    run: StoredRun, pictures: list[Record]
) -> Iterator[tuple[Record, Prediction, Arrays]]:
    unreadable = []
    for picture, each in zip(
        pictures, cached_outputs.outputs(run, pictures, "Predicting"), strict=True
    ):
        if isinstance(each, UnreadableError):
            unreadable.append(f"{picture.path} ({each})")
        else:
            yield picture, run.decision.prediction(picture.path, [each], CHOICES), each
    if unreadable:
        log.warning(
            "Skipping %d pictures that cannot be read: %s.", len(unreadable), some(unreadable)
        )


def _new_cards(run: StoredRun, pictures: list[Record], limit: int) -> list[Card]:
    if not (rows := [(x, answer, own["vector"]) for x, answer, own in _answered(run, pictures)]):
        return []
    readable, answers, vectors = zip(*rows, strict=True)
    numbers = {name: i for i, name in enumerate(run.class_names)}
    counts, radius = np.array(run.record.class_counts), run.record.near_duplicate_radius
    novelty = run.decision.novelty
    pool = Unreviewed(
        (novelty.centred if novelty else centred_directions)(np.stack(vectors)),
        np.array([[numbers[name] for name in answer.labels] for answer in answers]),
        np.array([answer.scores for answer in answers]),
        np.array([bool(answer.novel) for answer in answers]),
    )
    telling = TELLING_NAMES + (1 - TELLING_NAMES) / len(counts)
    if is_guessing := not counts.any() and pool.scores[:, 0].mean() < telling:
        log.info("The classes' names say little about these pictures, so it opens with clusters.")
    order, twins = review_order(pool, counts, limit, max(radius, ROUNDING))
    if twins:
        log.info("Left out %d near-duplicates of pictures on the page.", twins)
    nameless = [row for row in order if is_guessing or pool.novel[row]]
    places = dict(zip(nameless, clusters(pool.directions[nameless]), strict=True))
    is_rare = counts[pool.classes[:, 0]] < run.record.group_thresholds[0]
    return [
        Card(
            readable[row],
            _reason(answers[row], is_rare[row]),
            _choices(answers[row]),
            *places.get(row, (answers[row].label, 1 - pool.scores[row, 0])),
        )
        for row in order
    ]


def _reason(answer: Prediction, is_rare: bool) -> str:
    reasons = {
        "Novel: unlike anything that the model knows": answer.novel,
        "The model is unsure": answer.unsure,
        "Likely one of a rare class": is_rare,
        "The model is sure": True,
    }
    return next(filter(reasons.get, reasons))


def _choices(answer: Prediction) -> list[tuple[str, str]]:
    return [(x, f"{score:.0%}") for x, score in zip(answer.labels, answer.scores, strict=True)]


def _write_list(output: Path, pictures: Sequence[Record], labels: Mapping[str, str]) -> None:
    """The digests keep its labels off any later picture that gets one of these paths."""
    columns = ["path", "label", "digest"]
    if any(picture.box for picture in pictures):
        columns.insert(2, "box")
    with writing_rows(output, columns) as write:
        for picture in pictures:
            path, box = os.path.abspath(picture.path), box_text(picture.box)
            label = (labels[picture.key] or "discard") if picture.key in labels else ""
            cells = {"path": path, "label": label, "box": box, "digest": picture.digest}
            write([cells[name] for name in columns])


def _next_command(run: StoredRun, options: ReviewOptions) -> str:
    """It works from any folder, and ends where the name of the file of labels belongs."""
    if options.audit:
        usual, own = ImagesOptions().values(), options.pictures.values()
        flags = {"workdir": run.folder} | {k: x for k, x in own.items() if x != usual[k]}
        for name in flags.keys() & {"images", "image_root"}:
            flags[name] = ",".join(map(os.path.abspath, paths_in(str(flags[name]))))
        words = ["bcn_keras.count", *as_flags(flags), "--audited="]
    else:
        stem = re.sub(r"-\d{1,3}$", "", str(run.folder))
        new = next(x for n in itertools.count(2) if not os.path.exists(x := f"{stem}-{n}"))
        words = ["bcn_keras.train", f"--add_to={run.folder}", f"--workdir={new}", "--corrections="]
    return shlex.join(["python", "-m", *words])
