"""The workloads of `trust.py`. Each takes a run folder, and returns fractions.

python -m experiments.benchmarks.trust_workloads withheld RUN
"""

import itertools
from collections import defaultdict

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import run_workload

with loading_tensorflow():
    import numpy as np
    from scipy.special import softmax
    from sklearn.metrics import balanced_accuracy_score, roc_auc_score
    from sklearn.preprocessing import normalize

    import bcn_keras
    from bcn_keras.dataset.table import rows_by_class
    from bcn_keras.inference.decision import Evidence
    from bcn_keras.readers.options import DataOptions
    from bcn_keras.readers.reading import read_dataset
    from bcn_keras.season.review import CHOICES_PER_CARD
    from bcn_keras.season.review_order import Unreviewed, review_order
    from experiments.benchmarks.cached import Cached, ProbeAnswers

PICTURES_PER_OTHER_SET = 70
BLANK_GREYS = [(grey, grey, grey) for grey in (0, 12, 64, 128, 200, 255)]
BLANK_COLOURS = [*BLANK_GREYS, (110, 160, 230), (60, 90, 40)]
BLANK_NOISE_LEVELS = (0, 2, 6)  # Standard deviations, out of 255.
NUM_CLASS_FOLDS = 5
BURST_SIZE = 3
NUM_SEEDS = 3


def strangers(folder: str, *manifests: str) -> dict[str, float]:
    """Returns how the run's own novelty test does on pictures that are of none of its classes.

    Those are test pictures of the other sets' `manifests`, and flat frames with a sensor's noise.
    """
    run = bcn_keras.open_run(folder)
    rng = np.random.default_rng(0)
    other_kinds = []
    for manifest in manifests:
        test = read_dataset(DataOptions(manifest)).split("test")
        other_kinds += list(rng.permutation(test.paths)[:PICTURES_PER_OTHER_SET])
    blank_frames = [
        rng.normal(colour, noise, (480, 640, 3)).clip(0, 255).astype(np.uint8)
        for colour, noise in itertools.product(BLANK_COLOURS, BLANK_NOISE_LEVELS)
    ]

    def share_novel(pictures: list) -> float:
        return float(np.mean([bool(prediction.novel) for prediction in run.predict(pictures)]))

    return {
        "Known pictures kept": 1 - run.metrics["novel"],
        "Another kind caught": share_novel(other_kinds),
        "Blank frames caught": share_novel(blank_frames),
    }


def withheld(folder: str) -> dict[str, float]:
    """Returns how well probes on the run's features detect new classes, and answer bursts.

    Each fifth of the classes is withheld in turn. The probe for the bursts has all the classes.
    """
    run = bcn_keras.open_run(folder)
    cached = Cached.of(run, run.record.flags["data"])
    train = np.flatnonzero(cached.dataset.splits == "train")
    test = np.flatnonzero(cached.dataset.splits == "test")
    class_folds = np.random.default_rng(0).permutation(len(run.class_names)) % NUM_CLASS_FOLDS
    row_folds = class_folds[cached.dataset.labels]

    figures = defaultdict(list)
    for fold in range(NUM_CLASS_FOLDS):
        seen = train[row_folds[train] != fold]
        is_new = row_folds[test] == fold
        for name, value in _novelty_figures(cached, seen, test, is_new).items():
            figures[name].append(value)
    means = {name: float(np.mean(values)) for name, values in figures.items()}
    return dict(sorted((means | _burst_figures(cached, train, test)).items()))


def _novelty_figures(
    cached: Cached, train: np.ndarray, test: np.ndarray, is_new: np.ndarray
) -> dict[str, float]:
    """Compares the novelty score with two baselines. `is_new` marks the test rows to be caught."""
    answers = cached.answers(train, test)
    vectors = normalize(cached.vectors)
    detectors = {
        "novel": answers.novelty,
        "top score": -softmax(answers.evidence.logits.astype(float), axis=1).max(axis=1),
        "nearest neighbour": -(vectors[test] @ vectors[train].T).max(axis=1),
    }
    figures = {}
    for name, scores in detectors.items():
        figures[f"AUROC, {name}"] = roc_auc_score(is_new, scores)
        is_caught = scores[is_new] > np.quantile(scores[~is_new], 0.95)
        figures[f"Caught with 95% kept, {name}"] = is_caught.mean()
    figures["Own threshold: caught"] = answers.evidence.novel[is_new].mean()
    figures["Own threshold: kept"] = 1 - answers.evidence.novel[~is_new].mean()
    return figures


def _burst_figures(cached: Cached, train: np.ndarray, test: np.ndarray) -> dict[str, float]:
    """Returns the balanced accuracy on the same test pictures singly and in made-up bursts."""
    evidence = cached.answers(train, test).evidence
    labels = cached.dataset.labels[test]
    bursts = _make_bursts(labels)
    single_predictions = evidence.logits.argmax(axis=1)[bursts]
    burst_predictions = []
    for burst in bursts:
        of_burst = Evidence(*(column[burst] for column in evidence))
        burst_predictions.append(of_burst.pooled().logits.argmax())
    truths = labels[bursts]
    return {
        "Single pictures": balanced_accuracy_score(truths.ravel(), single_predictions.ravel()),
        f"Groups of {BURST_SIZE}": balanced_accuracy_score(truths[:, 0], burst_predictions),
    }


def _make_bursts(labels: np.ndarray) -> np.ndarray:
    """Groups neighbouring rows of each class, as (bursts, `BURST_SIZE`). Leftovers are dropped."""
    bursts = []
    for rows in rows_by_class(labels):
        num_bursts = len(rows) // BURST_SIZE
        bursts.append(rows[: num_bursts * BURST_SIZE].reshape(-1, BURST_SIZE))
    return np.concatenate(bursts)


def picks(folder: str, manifest: str, per_round: str, rounds: str) -> dict[str, float]:
    """Returns the balanced test accuracy after each round of labels, picked or drawn at random.

    The random labels go on to twice as many as are picked.

    Args:
        folder: The run whose training pictures are labelled at the start.
        manifest: Lists those, the test pictures, and the further training pictures to pick from.
        per_round: How many pictures are labelled in a round.
        rounds: The number of rounds.
    """
    labels_per_round, num_rounds = int(per_round), int(rounds)
    run = bcn_keras.open_run(folder)
    cached = Cached.of(run, manifest, first_backbone_only=True)  # The pool is large.
    dataset = cached.dataset
    run_paths = set(run.dataset().paths)
    is_in_run = np.array([path in run_paths for path in dataset.paths])
    is_train = dataset.splits == "train"
    labelled_at_start = np.flatnonzero(is_train & is_in_run)
    unused = np.flatnonzero(is_train & ~is_in_run)
    test = np.flatnonzero(dataset.splits == "test")

    def accuracy(answers: ProbeAnswers) -> float:
        """Scores answers whose first rows are those of the test pictures."""
        predictions = answers.evidence.logits[: len(test)].argmax(axis=1)
        return balanced_accuracy_score(dataset.labels[test], predictions)

    figures = defaultdict(list)
    for seed in range(NUM_SEEDS):
        pool = np.random.default_rng(seed).permutation(unused)
        for turn in range(1, 2 * num_rounds + 1):
            count = turn * labels_per_round
            answers = cached.answers(np.append(labelled_at_start, pool[:count]), test, seed)
            figures[f"{count} random"].append(accuracy(answers))

        train = labelled_at_start
        for turn in range(num_rounds + 1):
            answers = cached.answers(train, np.append(test, pool), seed)
            figures[f"{turn * labels_per_round} picked"].append(accuracy(answers))
            picked, _ = review_order(
                _as_unreviewed(answers, first_row=len(test)),
                counts=np.bincount(dataset.labels[train]),
                limit=labels_per_round,
                radius=run.record.near_duplicate_radius,
            )
            train = np.append(train, pool[picked])
            pool = np.delete(pool, picked)
    return {name: float(np.mean(values)) for name, values in figures.items()}


def _as_unreviewed(answers: ProbeAnswers, first_row: int) -> Unreviewed:
    """Returns the answers from `first_row` on as a pool for the review to pick from."""
    logits = answers.evidence.logits[first_row:]
    best = np.argsort(-logits, axis=1, kind="stable")[:, :CHOICES_PER_CARD]
    return Unreviewed(
        directions=answers.directions[first_row:],
        classes=best,
        scores=np.take_along_axis(softmax(logits, axis=1), best, axis=1),
        novel=answers.evidence.novel[first_row:],
    )


if __name__ == "__main__":
    run_workload(strangers, withheld, picks)
