"""What `train` tells someone who has photos: what it will do, how long it takes, and what it chose.

The flags and figures of all that was tried are in the report.
"""

import dataclasses
import functools
import timeit
from collections import defaultdict
from collections.abc import Iterable, Sequence

import tensorflow as tf

from bcn_keras.common.cache import cache_folder
from bcn_keras.common.console import in_words, log
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import device_names
from bcn_keras.dataset.splits import FOLDS
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.engine import answering_dtype
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.backbones.spec import BackboneSpec
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.probe.search import Trial
from bcn_keras.training.probe.symmetry import OF_RARE, rows_to_turn
from bcn_keras.training.recipe.automatic import Request
from bcn_keras.training.recipe.building import Backbones, build_classifier
from bcn_keras.training.recipe.recipe import MAX_ROWS, Recipe
from bcn_keras.training.recipe.stages import TauNorm

SHARE_OF_PEAK = 0.6  # What a transformer reaches of the speed of one large product.
HALF_PRECISION = 0.6  # Its share of that time. int8 saves none on many CPUs.
SEARCH_OPERATIONS = 5e4  # For a head and a pair of pictures.
SECONDS_TO_CONCLUDE = 20  # For the calibration, the report and the files.
FRAMINGS = {"crop": "cut to its centre", "stretch": "stretched square", "pad": "padded square"}


def tell_plan(request: Request, recipe: Recipe, contests: Sequence[str]) -> None:
    """`contests` are the rounds of the race."""
    steps = [f"{stage.WORDS} for {stage.num_epochs} epochs" for stage in recipe.stages]
    if recipe.candidates:
        verb = "choose and fit" if len(recipe.candidates) > 1 else "fit"
        steps.insert(0, f"{verb} a head, which tells the classes apart by what the backbone sees")
    if isinstance(recipe.rebalance, TauNorm):
        steps.append("even out the classes' weights")
    raced = " and the ".join(contests)
    start = f"choose the {raced} on a sample" if contests else f"use {_seeing(recipe)}"
    replicas = f", as {request.replicas} replicas" if request.replicas > 1 else ""
    log.info("Plan: %s.\nDevice: %s%s.", ", then ".join([start, *steps]), device_names(), replicas)
    if recipe.pictures.levels:
        log.info(
            "Above 8 bits, %g is black and %g is white. --value_range changes that.",
            *recipe.pictures.levels,
        )


def tell_idle_flags(idle: dict[str, str], given: Iterable[str]) -> None:
    by_need = defaultdict(list)
    for name in filter(idle.get, given):
        by_need[idle[name]].append(f"--{name}")
    for need, names in by_need.items():
        log.warning("No effect without %s: %s.", need, ", ".join(names))


def tell_race(recipe: Recipe, entrants: Sequence[Recipe], pictures: int) -> None:
    """What will be downloaded, and how long a race on so many `pictures` may take."""
    for weights in dict.fromkeys(x.weights for each in (recipe, *entrants) for x in each.backbones):
        if (size := weights.megabytes_to_download()) != 0:
            log.info("To download: %s%s.", weights.source, f" ({size:,} MB)" if size else "")
    passes = {
        (spec.weights, each.pictures, each.features.mirror): _operations(spec, each)
        for each in entrants
        for spec in each.backbones
    }
    if work := sum(passes.values()) * pictures:
        log.info("Choosing should take %s, or less if some choices lose early.", _duration(work))


def tell_work(
    recipe: Recipe, dataset: Dataset, pool: Dataset, store: FeatureStore, has_raced: bool
) -> None:
    """What has won, how much its features will weigh, and how long they may take."""
    if has_raced:
        log.info("Chosen: %s.", _seeing(recipe))
    if store.use_cache and (size := store.bytes_needed(dataset, ["mean", *store.also])) > 1e8:
        log.info(
            "Its features will take up to %.1f GB in %s.", size / 1e9, cache_folder("features")
        )
    if (
        store.workers.is_alone
        and store.use_cache
        and store.has_room(dataset, ["mean", *store.also])
    ):
        seconds = _seconds_to_solve(recipe, dataset, pool, store)
        rest = "The features and the head's start" if recipe.stages else "The rest of the job"
        log.info("%s should take %s.", rest, in_words(seconds))


def tell_head(best: Trial, tried: int) -> None:
    names = ", helped by the classes' names" * bool(best.mix.names_weight)
    among = f"Of {tried} heads, the one that is chosen" if tried > 1 else "The head"
    log.info("%s works on %s%s.", among, best.candidate.head.WORDS, names)


def tell_self_training(pictures: int, taught: Trial, rival: Trial, objection: str) -> None:
    log.info(
        "On the folds the head scores %.1f%% with %s unlabelled pictures, and %.1f%% without. %s.",
        *(100 * taught.held_out.accuracy(), f"{pictures:,}", 100 * rival.held_out.accuracy()),
        f"They {objection}, and are not used" if objection else "They are used",
    )


def tell_sizes(recipe: Recipe, origin: StoredRun | None, num_classes: int) -> None:
    """Builds every head that the job may end with, on a backbone that needs no download."""
    store = Backbones(origin=origin, download=False).open(recipe)
    log.info(
        "The backbone has %s weights and gives a %s map.",
        f"{store.backbone.count_params():,}",
        " × ".join(map(str, store.backbone.output[recipe.head.map_name].shape[1:])),
    )
    # The last candidate of each head is its largest.
    for head, largest in {each.values()["head"]: each for each in recipe.variants()}.items():
        size = build_classifier(largest, store, num_classes).head_bytes() / 2**20
        log.info("With --head=%s the head weighs %.1f MB.", head, size)


def operations(recipe: Recipe) -> float:
    """Of a frozen pass over one picture. Zero where they are not known."""
    return sum(_operations(spec, recipe) for spec in recipe.backbones)


def _seconds_to_solve(
    recipe: Recipe, dataset: Dataset, pool: Dataset, store: FeatureStore
) -> float:
    """The passes are timed, and the search is reckoned from the machine's speed."""
    answering = dataclasses.replace(store, precision=answering_dtype(store.precision), also=())
    train, tests = dataset.split("train"), dataset.take(dataset.splits != "train")
    seconds = store.seconds_needed(train) + dataclasses.replace(store, also=()).seconds_needed(pool)
    rare = train.take(rows_to_turn(recipe, store, train))
    seconds += sum(dataclasses.replace(store, view=x).seconds_needed(rare) for x in OF_RARE)
    if not recipe.tunes_backbone:
        seconds += answering.seconds_needed(tests)
    searches = 1 if len(tests) else 1 + FOLDS * (1 - 1 / FOLDS) ** 2  # The estimate repeats it.
    rows = min(len(train), MAX_ROWS)
    work = searches * len(recipe.candidates) * SEARCH_OPERATIONS * rows**2
    return seconds + work / _operations_per_second() + SECONDS_TO_CONCLUDE


def _seeing(recipe: Recipe) -> str:
    features, pictures = recipe.features, recipe.pictures
    names = " and ".join(filter(None, (features.backbone, features.second_backbone)))
    mirror = ", with its mirror image" * features.mirror
    framing = FRAMINGS[pictures.framing]
    return f"{names} on each picture {framing}, at {pictures.image_size} pixels{mirror}"


def _operations(spec: BackboneSpec, recipe: Recipe) -> float:
    """In float32, or what takes as long."""
    is_halved = recipe.features.feature_precision == "bfloat16"
    cost = (1 + recipe.features.mirror) * (HALF_PRECISION if is_halved else 1)
    return cost * (spec.operations(recipe.pictures.image_size) or 0)


def _duration(work: float) -> str:
    return in_words(work / (SHARE_OF_PEAK * _operations_per_second()))


@functools.cache
def _operations_per_second() -> float:
    side = 4096 if has_gpu() else 1024
    x = tf.ones((side, side))
    return 2 * side**3 / min(timeit.repeat(lambda: (x @ x)[0, 0].numpy(), number=1, repeat=4))
