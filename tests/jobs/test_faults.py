"""Jobs that are killed, stopped, or run out of disk."""

import errno
import signal
import time

import numpy as np
import pytest

from bcn_keras.common.errors import UserError
from experiments.kills import survive
from tests.helpers import ROOT, assert_same_state, finish, start_python


def test_killed_at_random_moments_it_ends_with_the_same_weights(
    photos, tiny_resnet, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)
    flags = [f"--data={photos}", f"--backbone={tiny_resnet}", "--image_size=32", "--batch_size=8"]
    flags += ["--recipe=none", "--head=lrbp", "--regularizer=bcn", "--head_epochs=2", "--epochs=6"]
    difference, reached = survive(tmp_path, 2, flags)
    assert difference <= 1e-5
    assert len(set(reached)) > 1


def test_ctrl_c_saves_and_stops(photos, tiny_resnet, tmp_path):
    """`test_workers.py` sends SIGTERM."""
    flags = [f"--data={photos}", f"--backbone={tiny_resnet}", "--image_size=32", "--recipe=none"]
    job = start_python("-m", "bcn_keras.train", *flags, "--epochs=9999", f"--workdir={tmp_path}")
    while not (tmp_path / "tensorboard").exists():  # The first epoch has ended.
        assert job.poll() is None
        time.sleep(0.05)
    job.send_signal(signal.SIGINT)
    stopped = finish(job, check=False)
    [saved] = tmp_path.glob("checkpoints/*")
    assert f"Saved at step {int(saved.stem[2:])} of the full stage" in stopped.stdout
    assert stopped.returncode == 130
    assert "Traceback" not in stopped.stderr


def test_a_full_disk_loses_only_the_work_since_the_last_checkpoint(
    train, narrow_fc, tmp_path, monkeypatch
):
    flags = {"recipe": "none", "head": "fc", "head_epochs": 1, "epochs": 0, "checkpoint_minutes": 0}
    whole, savez = train(tmp_path / "whole", **flags), np.savez

    def until_full(draft, **arrays):
        if any(draft.parent.glob("*-000000002.npz")):
            draft.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(draft, **arrays)

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", until_full)
        with pytest.raises(UserError, match=r"no room .*0-000000003\.npz.*last checkpoint"):
            train(tmp_path / "cut", **flags)
    kept = sorted(path.name for path in (tmp_path / "cut/checkpoints").iterdir())
    assert kept == ["0-000000001.npz", "0-000000002.npz"]
    assert_same_state(whole, train(tmp_path / "cut", **flags), atol=1e-6)  # With dropout's seed.
