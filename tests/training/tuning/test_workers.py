"""Two real workers on the loopback address, each with a cache and a --workdir of its own."""

import signal

import numpy as np
import pytest

from bcn_keras.common.errors import UserError
from tests.helpers import (
    assert_same_state,
    await_checkpoint,
    finish,
    read_csv,
    read_json,
    top_scores,
)


@pytest.fixture
def start_training(start_workers, tmp_path):
    def start(*flags, second=()):
        command = ["-m", "bcn_keras.train", *flags]
        workdirs = [f"--workdir={tmp_path}/run{index}" for index in (0, 1)]
        return start_workers([*command, workdirs[0]], [*command, *second, workdirs[1]])

    return start


def test_two_workers_survive_a_kill_and_a_stop_and_make_one_workers_updates(
    start_training, train, one_replica_run, photos, tmp_path
):
    longer = read_json(one_replica_run / "run.json")["flags"] | {"head_epochs": 60}
    alone, run = train(tmp_path / "alone", **longer), tmp_path / "run0"
    flags = [f"--flagfile={alone}/run.flags", "--checkpoint_minutes=0"]

    chief, other = start_training(*flags)
    await_checkpoint(chief, run)
    other.kill()
    assert "Error: Another worker has stopped" in finish(chief, check=False).stderr

    before = max(run.glob("checkpoints/[0-9]*"))
    chief, other = start_training(*flags)
    await_checkpoint(chief, run, after=before)
    other.send_signal(signal.SIGTERM)
    for worker in (chief, other):
        stopped = finish(worker, check=False)
        assert (stopped.returncode, "Saved at step" in stopped.stdout) == (130, True), stopped

    assert all("Going on from" in finish(worker).stdout for worker in start_training(*flags))
    # Only shards that are disjoint and whole can add up to one worker's update.
    assert_same_state(alone, run, atol=1e-4, rtol=1e-3)
    scored = [row["path"] for row in read_csv(run / "predictions.csv")]
    assert scored == sorted(map(str, photos.glob("test/*/*")))
    np.testing.assert_allclose(top_scores(run), top_scores(alone), atol=1e-4)
    assert not (tmp_path / "run1").exists()


def test_the_automatic_recipe_with_one_warm_cache(
    start_training, train, photos, tiny_resnet, tmp_path, monkeypatch
):
    monkeypatch.setenv("BCN_KERAS_CACHE", str(tmp_path / "cache0"))
    alone = train(tmp_path / "alone", recipe="auto")
    for worker in start_training(
        f"--data={photos}", f"--backbone={tiny_resnet}", "--image_size=32"
    ):
        finish(worker)
    np.testing.assert_allclose(top_scores(tmp_path / "run0"), top_scores(alone), atol=5e-3)


def test_workers_with_other_flags_are_refused(start_training, one_replica_run):
    workers = start_training(f"--flagfile={one_replica_run}/run.flags", second=["--seed=3"])
    chief, other = (finish(worker, check=False).stderr for worker in workers)
    assert "same flags and pictures" in chief
    assert "--seed was 0 and is now 3" in other


@pytest.mark.parametrize("config", ["", "{", "{}", '{"cluster": {"worker": ["a:1"]}}'])
def test_a_missing_or_broken_tf_config(train, tmp_path, monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(UserError, match="cannot use TF_CONFIG"):
        train(tmp_path, strategy="multi_worker")
