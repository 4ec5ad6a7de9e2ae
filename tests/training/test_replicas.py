"""Each strategy gets a process of its own, since two in one process can collide."""

import json

import numpy as np

import bcn_keras
from tests.helpers import COLOURS, ROOT, draw, python, read_csv, read_json


def test_one_replica_and_two_make_the_same_updates(train, photos, tiny_resnet, tmp_path):
    flags = {"recipe": "none", "head": "lrbp", "regularizer": "bcn", "bcn_strength": 5.0}
    flags |= {"bcn_squared_anchor": True, "head_epochs": 9, "epochs": 1, "freeze_batch_norm": True}
    flags["batch_size"] = 40  # One full step: over many, rounding flips a ReLU somewhere.
    one = train(tmp_path / "one", **flags)
    two = tmp_path / "two"
    result = python(
        "-m",
        "bcn_keras.train",
        f"--flagfile={one}/run.flags",
        f"--workdir={two}",
        "--cpu_replicas=2",
    )
    assert "2 CPU replica" in result.stdout

    # The last checkpoint holds the model, BCN's Â and the optimiser's velocities.
    first, second = (np.load(max((run / "checkpoints").iterdir())) for run in (one, two))
    for name in set(first) - {"history"}:
        np.testing.assert_allclose(second[name], first[name], atol=1e-4, rtol=1e-3, err_msg=name)
    losses = [[e["loss"] for e in read_json(run / "run.json")["history"]] for run in (one, two)]
    np.testing.assert_allclose(*losses, rtol=1e-5)

    without = bcn_keras.load_model(train(tmp_path / "without", **flags | {"bcn_strength": 0.0}))
    assert abs(without.get_weights()[-3] - bcn_keras.load_model(two).get_weights()[-3]).max() > 1e-2

    alone, shared = read_csv(one / "predictions.csv"), read_csv(two / "predictions.csv")
    assert [row["path"] for row in shared] == sorted(map(str, photos.glob("test/*/*")))
    np.testing.assert_allclose(
        *([float(r["score"]) for r in rows] for rows in (alone, shared)), atol=1e-4
    )


def test_the_automatic_recipe_on_three_replicas(finished_run, tmp_path, empty_cache):
    flags = read_json(finished_run / "run.json")["flags"]
    given = [f"--{name}={flags[name]}" for name in ("data", "backbone", "image_size")]
    python("-m", "bcn_keras.train", *given, f"--workdir={tmp_path}/run", "--cpu_replicas=3")
    scores = (
        [float(r["score"]) for r in read_csv(run / "predictions.csv")]
        for run in (finished_run, tmp_path / "run")
    )
    np.testing.assert_allclose(*scores, atol=5e-3)


def test_the_inaturalist_recipe_steps_on_a_miniature(tmp_path):
    root = tmp_path / "data/inat2018"
    for part, counts in (("train", (5, 2, 1)), ("val", (1, 1, 1))):
        images, annotations = [], []
        for category, (colour, count) in enumerate(zip(COLOURS.values(), counts, strict=True)):
            for _ in range(count):
                name = f"train_val2018/Aves/{category}/{part}{len(images)}.jpg"
                draw(root / name, colour, len(images))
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
