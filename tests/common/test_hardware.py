import psutil
import pytest
import tensorflow as tf

from bcn_keras.common import devices, hardware
from tests.helpers import read_json

LIMITS = {
    "a container": ("0::/", {"memory.max": "1000"}),
    "a job under Slurm": ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}),
    "version 1": ("7:cpu:/a\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": "1000"}),
}


@pytest.mark.parametrize("kind", LIMITS)
def test_a_control_groups_limit_is_the_memory(tmp_path, monkeypatch, kind):
    groups, files = LIMITS[kind]
    (tmp_path / "cgroup").write_text(groups + "\n")
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    assert hardware.memory_bytes() == psutil.virtual_memory().total
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(limit + "\n")
    assert hardware.memory_bytes() == 1000


def pretend_gpus(monkeypatch, *capabilities):
    details = [{"compute_capability": capability} for capability in capabilities]
    monkeypatch.setattr(devices, "_gpu_details", lambda: details)


@pytest.mark.parametrize(
    ("capabilities", "policy"),
    [
        ([], "float32"),
        ([(6, 1)], "float32"),
        ([(9, 0), (7, 5)], "mixed_float16"),
        ([(8, 0), (12, 0)], "mixed_bfloat16"),
    ],
)
def test_the_oldest_gpu_decides_the_precision(monkeypatch, capabilities, policy):
    pretend_gpus(monkeypatch, *capabilities)
    assert devices.fastest_training_policy() == policy


def test_a_job_takes_it_unless_told_and_stays_the_same_job_elsewhere(train, tmp_path, monkeypatch):
    flags = {"recipe": "none", "epochs": 1, "image_size": 16}
    pretend_gpus(monkeypatch, (9, 0))
    runs = train(tmp_path / "a", **flags), train(tmp_path / "b", precision="float32", **flags)
    pretend_gpus(monkeypatch)
    train(tmp_path / "a", **flags)
    precisions = [read_json(run / "run.json")["flags"]["precision"] for run in runs]
    assert precisions == ["mixed_bfloat16", "float32"]


@pytest.mark.parametrize(
    ("kind", "message", "is_full"),
    [
        (tf.errors.ResourceExhaustedError, "", True),
        (
            tf.errors.UnknownError,
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate",
            True,
        ),
        (tf.errors.NotFoundError, "No algorithm worked!", True),
        (tf.errors.NotFoundError, "zoom/bloom.jpg; No such file or directory", False),
        (tf.errors.UnknownError, "JIT compilation failed.", False),
    ],
)
def test_a_full_device_is_known_by_its_message_too(kind, message, is_full):
    assert devices.is_out_of_memory(kind(None, None, message)) == is_full
