"""The `review` command's job: the pictures that are most worth labelling, or a random sample."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import write_text
from bcn_keras.common.outputs import replacing, require_replaceable
from bcn_keras.common.shell import command_line, quoted
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.directions import centred_directions
from bcn_keras.dataset.identity import identified, table_with_current_digests, with_digests
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.boxes import box_text
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.inference.decision import Prediction
from bcn_keras.readers.corrections import CANNOT_TELL, correction_files
from bcn_keras.readers.lists.paths import paths_in
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import list_images, named_paths
from bcn_keras.runs.deciding import decide
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import (
    in_audit_order,
    keys_drawn_for_audits,
    keys_of_spent_audits,
    read_draws,
    record_draw,
    settled_labels,
)
from bcn_keras.season.decided import read_decisions
from bcn_keras.season.options import ReviewOptions
from bcn_keras.season.review_order import Unreviewed, assign_clusters, review_order
from bcn_keras.season.review_page import Card, render

CHOICES_PER_CARD = 5  # How many of the model's best classes a card offers.
MIN_NEAR_DUPLICATE_RADIUS = 0.002  # The distance that rounding in float32 puts between two copies.
CARDS_PER_DOUBTED_LABEL = 5  # One card in so many shows a doubted label, until those run out.
# A model that knows its classes by name alone is guessing if its mean score is below this share of
# the way from chance to certainty.
MIN_NAME_CONFIDENCE = 0.5


def review(run: StoredRun, options: ReviewOptions) -> Path:
    """Writes a page, or a CSV file, of pictures for a person to label.

    With `--audit` they are a random sample. Otherwise they are the new pictures that would teach
    the model most, mixed with training pictures whose labels look wrong. Without `--images` it
    shows those training pictures alone.

    Returns:
        The path of the page or the CSV file.
    """
    output = _checked_output_file(options)
    is_csv = output.suffix.lower() == ".csv"
    run_pictures = run.dataset(options.pictures.image_root)

    # What to show, and the command that will take the person's labels.
    if options.audit:
        sample = _draw_audit(run, run_pictures, options)
        cards = _audit_cards(run, sample, with_choices=not is_csv)
        next_command = _count_command(run, options)
    else:
        cards = _picked_cards(run, run_pictures, options)
        next_command = _train_command(run)
    if not cards:
        raise UserError(
            f"--images={options.pictures.images} holds no new picture that can be read."
        )
    pictures = [card.picture for card in cards]
    earlier_labels = _read_earlier_labels(run, options, pictures)

    with replacing(output):
        if is_csv:
            _write_csv(output, pictures, earlier_labels)
        else:
            train = run_pictures.usable().split("train")
            page = render(
                run, cards, train, next_command, is_audit=bool(options.audit), labels=earlier_labels
            )
            write_text(output, page)
    record_draw(run.notes_folder, "audit" if options.audit else "picks", pictures)

    if is_csv:
        hint = ", with ? where you cannot tell" if options.audit else ""
        advice = f"Fill in the labels{hint}, and run:\n{next_command}{quoted(str(output))}"
    else:
        advice = "Open it, and it will say what to run next."
    log.info("Wrote %s, with %d pictures. %s", output, len(cards), advice)
    return output


def _checked_output_file(options: ReviewOptions) -> Path:
    """Returns the path of the output, once it has checked that the file may be written."""
    output = Path(options.output).expanduser()
    if output.is_dir() or not output.suffix:
        output /= "review.html"
    require_replaceable(
        [output], [*named_paths(options.pictures), *paths_in(options.audited or "")]
    )
    return output


def _draw_audit(run: StoredRun, run_pictures: Dataset, options: ReviewOptions) -> list[Record]:
    """Draws a random sample of the pictures that the run has not learnt from."""
    season = with_digests(list_images(options.pictures))
    settled = settled_labels(table_with_current_digests(run_pictures, season))
    spent_keys = keys_of_spent_audits(read_draws(run.notes_folder, "audit", season), settled)
    return in_audit_order(season, settled.keys() | spent_keys)[: options.audit]


def _audit_cards(run: StoredRun, sample: list[Record], with_choices: bool) -> list[Card]:
    """Returns the cards on which a person labels an audit's random sample.

    `with_choices` runs the model to offer its best classes, and leaves out unreadable pictures.
    """
    if not with_choices:  # They go into a CSV file, which shows no reason.
        return [Card(picture, reason="", choices=()) for picture in sample]
    return [  # With no scores, which would sway the person.
        Card(picture, "Drawn at random", [(label, "") for label in answer.labels])
        for picture, answer, _ in _score_pictures(run, sample)
    ]


def _read_earlier_labels(
    run: StoredRun, options: ReviewOptions, pictures: list[Record]
) -> dict[str, str]:
    """Returns the labels of `--audited` by the pictures' keys, as a person would write them."""
    files = correction_files(options.audited or "")
    decisions = read_decisions(run, files, pictures, options.pictures.image_root, "audited")
    return {
        decision.key: "?" if decision.label == CANNOT_TELL else decision.label
        for decision in decisions
    }


def _picked_cards(run: StoredRun, run_pictures: Dataset, options: ReviewOptions) -> list[Card]:
    """Returns the cards of an ordinary review: new pictures, with doubted labels in between."""
    doubt_cards = _doubted_label_cards(run, run_pictures)
    shows_doubts_alone = doubt_cards and not options.pictures.images
    listed = [] if shows_doubts_alone else list_images(options.pictures)
    candidates = identified([picture for picture in listed if not picture.problem])
    candidates = _without_known_pictures(candidates, run_pictures)
    candidates = _without_audited_pictures(candidates, run)

    cards = _new_picture_cards(run, candidates, options.limit)
    for number, card in enumerate(doubt_cards, start=1):
        cards.insert(number * CARDS_PER_DOUBTED_LABEL - 1, card)
    return cards[: options.limit]


def _without_known_pictures(pictures: list[Record], run_pictures: Dataset) -> list[Record]:
    """Returns one copy of each picture that is new to the run, sorted by path.

    A picture is not new if it has been labelled or discarded, or is any part of a photo in the
    validation or test split.
    """
    known = table_with_current_digests(run_pictures, pictures)
    settled_keys = set(known.keys[(known.labels >= 0) | (known.labelled_by == "review")])
    held_out_digests = set(known.digests[known.splits != "train"]) - {""}
    first_copies = {picture.key: picture for picture in reversed(pictures)}
    new_pictures = [
        picture
        for key, picture in first_copies.items()
        if key not in settled_keys and picture.digest not in held_out_digests
    ]
    num_known = len(first_copies) - len(new_pictures)
    if num_known:
        log.info(
            "Left out %d pictures that the run trained on, tests on or has discarded.", num_known
        )
    return sorted(new_pictures)


def _without_audited_pictures(pictures: list[Record], run: StoredRun) -> list[Record]:
    """Leaves out the pictures that an audit has drawn, since training on them would spoil it."""
    audited_keys = keys_drawn_for_audits(run.notes_folder, pictures)
    kept = [picture for picture in pictures if picture.key not in audited_keys]
    if len(kept) < len(pictures):
        log.info("Left out %d pictures that serve as the audit.", len(pictures) - len(kept))
    return kept


def _doubted_label_cards(run: StoredRun, run_pictures: Dataset) -> list[Card]:
    """Returns a card for each training label that the run doubts, the most doubted first.

    A label that a review has given is not asked about again.
    """
    doubts = run.record.doubted_labels
    unmatched_doubts = {(doubt["digest"], tuple(doubt["box"])): doubt for doubt in doubts}
    matches = []
    for picture in run_pictures.usable().records():
        if picture.labelled_by == "review":
            continue
        # An older run knows a picture by the digest of its whole file, or by its path.
        for identifier in (picture.digest, *picture.file_digests, picture.path):
            doubt = unmatched_doubts.pop((identifier, picture.box), None)
            if doubt:
                matches.append((picture, doubt))
    matches.sort(key=lambda match: doubts.index(match[1]))

    checked_pictures = identified([picture for picture, _ in matches])
    cards = []
    for picture, (_, doubt) in zip(checked_pictures, matches, strict=True):
        if not picture.problem:
            choices = [
                (doubt["label"], "its label now"),
                (doubt["answer"], f"{doubt['score']:.0%}"),
            ]
            cards.append(Card(picture, "A training picture whose label may be wrong", choices))
    return cards


class _ScoredPicture(NamedTuple):
    """A picture with the model's answer and the backbone's vector for it."""

    picture: Record
    answer: Prediction
    vector: np.ndarray


def _score_pictures(run: StoredRun, pictures: list[Record]) -> list[_ScoredPicture]:
    """Runs the model on the pictures. It leaves out those that cannot be read, with a warning."""
    for_answers, outputs = itertools.tee(run.outputs(pictures, "Predicting"))
    answers = decide(
        [[picture] for picture in pictures], for_answers, run.decision, CHOICES_PER_CARD
    )
    scored_pictures, unreadable = [], []
    for answer, output, picture in zip(answers, outputs, pictures, strict=True):
        if isinstance(output, UnreadableError):
            unreadable.append(f"{picture.path} ({output})")
        else:
            scored_pictures.append(_ScoredPicture(picture, answer, output["vector"]))
    if unreadable:
        log.warning(
            "Skipping %d pictures that cannot be read: %s.", len(unreadable), some(unreadable)
        )
    return scored_pictures


def _new_picture_cards(run: StoredRun, pictures: list[Record], limit: int) -> list[Card]:
    """Returns cards for up to `limit` of the new pictures, with the most worth labelling first."""
    scored_pictures = _score_pictures(run, pictures)
    if not scored_pictures:
        return []
    pool = _as_pool(run, scored_pictures)
    class_counts = np.array(run.record.class_counts)
    is_guessing = _is_guessing_from_names(pool, class_counts)
    if is_guessing:
        log.info("The classes' names say little about these pictures, so it opens with clusters.")

    radius = max(run.record.near_duplicate_radius, MIN_NEAR_DUPLICATE_RADIUS)
    picked_rows, num_near_duplicates = review_order(pool, class_counts, limit, radius)
    if num_near_duplicates:
        log.info("Left out %d near-duplicates of pictures on the page.", num_near_duplicates)

    if run.record.unsure_below > 1:  # All are unsure, so only the order can tell the doubtful.
        median_score = np.median(pool.scores[:, 0])
        picked_rows.sort(key=lambda row: not pool.novel[row] and pool.scores[row, 0] > median_score)

    # The grid piles pictures by predicted class, or by cluster where that class means nothing.
    clustered_rows = [row for row in picked_rows if is_guessing or pool.novel[row]]
    clusters = assign_clusters(pool.directions[clustered_rows])
    cluster_of = dict(zip(clustered_rows, clusters, strict=True))
    is_rare = class_counts[pool.classes[:, 0]] < run.record.group_thresholds[0]
    cards = []
    for row in picked_rows:
        picture, answer, _ = scored_pictures[row]
        pile: str | int | None
        if row in cluster_of:
            pile, distance = cluster_of[row]
        else:
            pile, distance = answer.label, 1 - pool.scores[row, 0]
        reason = _reason_to_show(answer, is_rare[row])
        cards.append(Card(picture, reason, _choices(answer), pile=pile, distance=distance))
    return cards


def _as_pool(run: StoredRun, scored_pictures: Sequence[_ScoredPicture]) -> Unreviewed:
    """Turns the pictures' answers and vectors into the arrays that the review's order needs."""
    vectors = np.stack([scored.vector for scored in scored_pictures])
    answers = [scored.answer for scored in scored_pictures]
    class_indices = {name: i for i, name in enumerate(run.class_names)}
    novelty = run.decision.novelty
    return Unreviewed(
        directions=novelty.centred(vectors) if novelty else centred_directions(vectors),
        classes=np.array([[class_indices[name] for name in answer.labels] for answer in answers]),
        scores=np.array([answer.scores for answer in answers]),
        novel=np.array([bool(answer.novel) for answer in answers]),
    )


def _is_guessing_from_names(pool: Unreviewed, class_counts: np.ndarray) -> bool:
    """Returns whether the model has only the classes' names to go by, and they tell it little."""
    if class_counts.any():
        return False
    min_mean_score = MIN_NAME_CONFIDENCE + (1 - MIN_NAME_CONFIDENCE) / len(class_counts)
    return bool(pool.scores[:, 0].mean() < min_mean_score)


def _reason_to_show(answer: Prediction, is_rare: bool) -> str:
    if answer.novel:
        return "Novel: unlike anything that the model knows"
    if answer.unsure:
        return "The model is unsure"
    if is_rare:
        return "Likely one of a rare class"
    return "The model is sure"


def _choices(answer: Prediction) -> list[tuple[str, str]]:
    """Returns an answer's classes, each with its score as a percentage."""
    return [
        (label, f"{score:.0%}") for label, score in zip(answer.labels, answer.scores, strict=True)
    ]


def _write_csv(output: Path, pictures: Sequence[Record], earlier_labels: Mapping[str, str]) -> None:
    """Writes the pictures as a list to fill in.

    The digests keep its labels off any later picture that gets one of these paths.
    """
    if any(picture.box for picture in pictures):
        columns = ["path", "label", "box", "digest"]
    else:
        columns = ["path", "label", "digest"]
    with writing_rows(output, columns) as write:
        for picture in pictures:
            label = earlier_labels.get(picture.key)
            if label is None:
                label = ""
            elif label == "":
                label = "discard"
            cells = {
                "path": os.path.abspath(picture.path),
                "label": label,
                "box": box_text(picture.box),
                "digest": picture.digest,
            }
            write([cells[column] for column in columns])


def _count_command(run: StoredRun, options: ReviewOptions) -> str:
    """Returns the command that counts the season with this audit.

    It works from any folder, and ends where the name of the file of labels belongs.
    """
    defaults = ImagesOptions().values()
    flags: dict[str, object] = {"workdir": run.source}
    for name, value in options.pictures.values().items():
        if value == defaults[name]:
            continue
        if name in ("images", "image_root", "detections"):
            flags[name] = ",".join(os.path.abspath(path) for path in paths_in(str(value)))
        else:
            flags[name] = value
    return f"{command_line('count', flags)} --audited="


def _train_command(run: StoredRun) -> str:
    """Returns the command that adds the review's labels to the run, in a new folder.

    It works from any folder, and ends where the name of the file of labels belongs. An archive has
    no pictures to add to, so there the labels are all that the new run learns from.
    """
    old_folder = Path(run.name).absolute() if run.is_archive else run.folder
    stem = re.sub(r"-\d{1,3}$", "", old_folder.name)
    numbered = (
        re.fullmatch(rf"{re.escape(stem)}-(\d+)", name) for name in os.listdir(old_folder.parent)
    )
    number = max((int(match[1]) for match in numbered if match), default=1) + 1
    start, labels = ("init_from", "data") if run.is_archive else ("add_to", "corrections")
    # The number stands outside any quotes, since the page counts it up with each saved file.
    workdir = f"--workdir={quoted(str(old_folder.with_name(stem)))}-{number}"
    return f"{command_line('train', {start: run.source})} {workdir} --{labels}="
