"""What `trust.py` measures. Each takes a run folder, and gives fractions.

python -m experiments.benchmarks.trust_workloads withheld RUN
"""

import itertools
from collections import defaultdict

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import serve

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
    from experiments.benchmarks.cached import Cached

STRANGERS, BURST, SEEDS = 70, 3, 3
BLANKS = [*((grey,) * 3 for grey in (0, 12, 64, 128, 200, 255)), (110, 160, 230), (60, 90, 40)]


def strangers(folder: str, *manifests: str) -> dict[str, float]:
    """The run's own answers for the other sets' pictures, and for flat frames with sensor noise."""
    run, rng = bcn_keras.open_run(folder), np.random.default_rng(0)
    tests = (read_dataset(DataOptions(manifest)).split("test") for manifest in manifests)
    others = [path for test in tests for path in rng.permutation(test.paths)[:STRANGERS]]
    blanks = [
        rng.normal(colour, noise, (480, 640, 3)).clip(0, 255).astype(np.uint8)
        for colour, noise in itertools.product(BLANKS, (0, 2, 6))
    ]
    shares = (np.mean([bool(x.novel) for x in run.predict(each)]) for each in (others, blanks))
    return {
        "Known pictures kept": 1 - run.metrics["novel"],
        **dict(
            zip(("Another kind caught", "Blank frames caught"), map(float, shares), strict=True)
        ),
    }


def withheld(folder: str) -> dict[str, float]:
    """Each fifth of the classes is withheld in turn. Then bursts, with all of them."""
    run = bcn_keras.open_run(folder)
    cached, figures = Cached.of(run, run.record.flags["data"]), defaultdict(list)
    labels, vectors = cached.dataset.labels, normalize(cached.vectors)
    train, test = (np.flatnonzero(cached.dataset.splits == split) for split in ("train", "test"))
    fifths = np.random.default_rng(0).permutation(len(run.class_names))[labels] % 5
    for fifth in range(5):
        seen, is_new = train[fifths[train] != fifth], fifths[test] == fifth
        (logits, novel, _), novelty, *_ = cached.answers(seen, test)
        for name, scores in {
            "novel": novelty,
            "top score": -softmax(logits.astype(float), axis=1).max(axis=1),
            "nearest neighbour": -(vectors[test] @ vectors[seen].T).max(axis=1),
        }.items():
            figures[f"AUROC, {name}"].append(roc_auc_score(is_new, scores))
            caught = scores[is_new] > np.quantile(scores[~is_new], 0.95)
            figures[f"Caught with 95% kept, {name}"].append(caught.mean())
        figures["Own threshold: caught"].append(novel[is_new].mean())
        figures["Own threshold: kept"].append(1 - novel[~is_new].mean())

    evidence = cached.answers(train, test).evidence
    bursts = np.concatenate(
        [
            rows[: len(rows) // BURST * BURST].reshape(-1, BURST)
            for rows in rows_by_class(labels[test])
        ]
    )
    joint = [Evidence(*(x[burst] for x in evidence)).pooled().logits.argmax() for burst in bursts]
    truths, singles = labels[test][bursts], evidence.logits.argmax(axis=1)[bursts]
    figures["Single pictures"].append(balanced_accuracy_score(truths.ravel(), singles.ravel()))
    figures[f"Groups of {BURST}"].append(balanced_accuracy_score(truths[:, 0], joint))
    return {key: float(np.mean(values)) for key, values in sorted(figures.items())}


def picks(folder: str, manifest: str, per_round: str, rounds: str) -> dict[str, float]:
    """Balanced test accuracy after each round of labels. Random picks get twice as many."""
    run, figures, step = bcn_keras.open_run(folder), defaultdict(list), int(per_round)
    cached = Cached.of(run, manifest, first_alone=True)  # The pool is large.
    dataset, own = cached.dataset, {*run.dataset().paths}
    test, is_train = np.flatnonzero(dataset.splits == "test"), dataset.splits == "train"
    is_own = np.array([path in own for path in dataset.paths])
    start, unused = np.flatnonzero(is_train & is_own), np.flatnonzero(is_train & ~is_own)

    def accuracy(logits: np.ndarray) -> float:
        return balanced_accuracy_score(dataset.labels[test], logits[: len(test)].argmax(axis=1))

    for seed in range(SEEDS):
        train, pool = start, np.random.default_rng(seed).permutation(unused)
        for count in range(step, 2 * step * int(rounds) + 1, step):
            answers = cached.answers(np.append(start, pool[:count]), test, seed)
            figures[f"{count} random"].append(accuracy(answers.evidence.logits))
        for turn in range(int(rounds) + 1):
            answers = cached.answers(train, np.append(test, pool), seed)
            figures[f"{turn * step} picked"].append(accuracy(answers.evidence.logits))
            directions, logits, novel, _ = (
                x[len(test) :] for x in (answers.directions, *answers.evidence)
            )
            best = np.argsort(-logits, axis=1, kind="stable")[:, :CHOICES_PER_CARD]
            scores = np.take_along_axis(softmax(logits, axis=1), best, axis=1)
            counts, radius = np.bincount(dataset.labels[train]), run.record.near_duplicate_radius
            order, _ = review_order(
                Unreviewed(directions, best, scores, novel), counts, step, radius
            )
            train, pool = np.append(train, pool[order]), np.delete(pool, order)
    return {key: float(np.mean(values)) for key, values in figures.items()}


if __name__ == "__main__":
    serve(strangers, withheld, picks)
