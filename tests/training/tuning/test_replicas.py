"""Tests of training on several replicas.

Each strategy gets a process of its own, since two in one process can collide.
"""

import json

import numpy as np
import pytest

import bcn_keras
from tests.helpers import (
    COLOURS,
    ROOT,
    TWO_CPUS,
    assert_same_state,
    draw,
    python,
    read_csv,
    read_json,
    top_scores,
)


def on_two_replicas(run, workdir, *more):
    flags = [f"--flagfile={run}/run.flags", f"--workdir={workdir}", "--cpu_replicas=2", *more]
    assert "as 2 replicas" in python("-m", "bcn_keras.train", *flags).stdout
    return workdir


def test_one_replica_and_two_make_the_same_updates(one_replica_run, photos, tmp_path):
    """`test_workers.py` shows the same without XLA, and in one pass."""
    more = "--xla --accumulation_steps=4"
    one, two = one_replica_run, on_two_replicas(one_replica_run, tmp_path, *more.split())
    assert_same_state(one, two, atol=1e-4, rtol=1e-3)
    losses = [[e["loss"] for e in read_json(run / "run.json")["history"]] for run in (one, two)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    scored = [row["path"] for row in read_csv(two / "predictions.csv")]
    assert scored == sorted(map(str, photos.glob("test/*/*")))
    np.testing.assert_allclose(top_scores(two), top_scores(one), atol=1e-4)


def test_xla_in_mixed_precision_trains_every_kind_of_layer_on_four_replicas(
    tiny_resnet, tiny_siglip, photos, tmp_path
):
    """That is the default on several GPUs. BatchNorm and dropout have a state on each replica."""
    flags = [f"--data={photos}", "--recipe=none", "--image_size=32", "--batch_size=8", "--epochs=3"]
    flags += ["--cpu_replicas=4", "--xla", "--regularizer=bcn", "--cutmix=1", "--optimizer=adamw"]
    flags += ["--learning_rate=1e-3"]
    kinds = {
        "float16": [f"--backbone={tiny_resnet}"],
        "bfloat16": [f"--backbone={tiny_siglip}", "--head=token", "--stochastic_depth=0.3"],
    }
    for dtype, more in kinds.items():
        more += [f"--precision=mixed_{dtype}", f"--workdir={tmp_path / dtype}"]
        python("-m", "bcn_keras.train", *flags, *more)
        first, *_, last = read_json(tmp_path / dtype / "run.json")["history"]
        assert last["loss"] < first["loss"]


EMPTY_REPLICA = """
import keras, numpy as np
from bcn_keras.layers import BCNRegularizer
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    layers = [keras.layers.Dense(3), BCNRegularizer([9, 3, 1]), BCNRegularizer(norm="nuclear")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
batches = tf.data.Dataset.from_tensor_slices((np.eye(5, 3), np.arange(5) % 3)).batch(4)
assert np.isfinite(model.fit(batches, epochs=2, verbose=0).history["loss"]).all()
assert all(np.isfinite(weight).all() for weight in model.get_weights())
"""


def test_bcn_is_finite_on_a_replica_that_gets_no_picture():
    python("-c", TWO_CPUS + EMPTY_REPLICA)


def test_bcns_term_is_part_of_those_updates(train, one_replica_run, tmp_path):
    train(tmp_path, **read_json(one_replica_run / "run.json")["flags"] | {"bcn_strength": 0.0})
    with pytest.raises(AssertionError):
        assert_same_state(one_replica_run, tmp_path, atol=1e-2)


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_makes_nearly_the_same_update(one_replica_run, tmp_path, precision):
    more = [f"--precision={precision}", "--accumulation_steps=2"]
    runs = one_replica_run, on_two_replicas(one_replica_run, tmp_path, *more)
    exact, half = (np.load(max(run.glob("checkpoints/*")))["optimizer/2"] for run in runs)
    assert 1e-4 < np.linalg.norm(half - exact) / np.linalg.norm(exact) < 0.3
    stored = bcn_keras.load_model(tmp_path)
    assert {layer.compute_dtype for layer in stored._flatten_layers()} == {"float32"}


def test_the_automatic_recipe_on_three_replicas(finished_run, tmp_path, empty_cache):
    flags = read_json(finished_run / "run.json")["flags"]
    given = [f"--{name}={flags[name]}" for name in ("data", "backbone", "image_size")]
    python("-m", "bcn_keras.train", *given, f"--workdir={tmp_path}/run", "--cpu_replicas=3")
    np.testing.assert_allclose(top_scores(tmp_path / "run"), top_scores(finished_run), atol=5e-3)


def test_the_inaturalist_recipe_steps_on_a_miniature(tmp_path):
    root = tmp_path / "data/inat2018"
    for part, counts in (("train", (5, 2, 1)), ("val", (1, 1, 1))):
        images, annotations = [], []
        for category, (colour, count) in enumerate(zip(COLOURS.values(), counts, strict=True)):
            for _ in range(count):
                name = f"train_val2018/Aves/{category}/{part}{len(images)}.jpg"
                draw(root / name, colour, len(images) + 100 * (part == "val"))
                annotations.append({"image_id": len(images), "category_id": category})
                images.append({"id": len(images), "file_name": name})
        (root / f"{part}2018.json").write_text(
            json.dumps({"images": images, "annotations": annotations})
        )

    smaller = ["--epochs=1", "--batch_size=8", "--image_size=64", "--cpu_replicas=2"]
    python(
        "-m", "bcn_keras.train", f"--flagfile={ROOT}/experiments/inat.flags", *smaller, cwd=tmp_path
    )
    record = read_json(tmp_path / "runs/inat/run.json")
    assert (record["flags"]["backbone"], record["class_counts"]) == ("resnet50", [5, 2, 1])
    assert np.isfinite(record["history"][0]["loss"])
    assert read_json(tmp_path / "runs/inat/metrics.json")["num_images"] == 3
