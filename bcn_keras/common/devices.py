"""Chooses and describes the devices that TensorFlow runs on."""

import functools
import os
import re
from typing import Any

import tensorflow as tf

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.hardware import DeviceOptions, cores
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers

TF_CONFIG_EXAMPLE = (
    '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
)

# A full GPU raises `Unknown` under XLA, and `NotFound` when none of cuDNN's algorithms has room.
OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _]memory|\bOOM\b|RESOURCE_EXHAUSTED|ALLOC_FAILED|failed to allocate"
    r"|No algorithm worked",
    re.IGNORECASE,
)
# The fastest policy for the GPUs from each major compute capability on.
MIXED_PRECISIONS = {8: "mixed_bfloat16", 7: "mixed_float16"}


def device_names() -> str:
    """Describes this worker's GPUs, or else its CPU, for a message."""
    if not has_gpu():
        return f"the CPU, with {cores()} core(s)"
    return ", ".join(gpu.get("device_name", "a GPU") for gpu in _gpu_details())


def fastest_training_policy() -> str:
    """Returns the mixed precision that all this worker's GPUs have, or else float32."""
    capabilities = [gpu.get("compute_capability", (0, 0))[0] for gpu in _gpu_details()]
    oldest = min(capabilities, default=0)
    policies = (policy for needed, policy in MIXED_PRECISIONS.items() if oldest >= needed)
    return next(policies, "float32")


def _gpu_details() -> list[dict[str, Any]]:
    gpus = tf.config.get_visible_devices("GPU")
    return [tf.config.experimental.get_device_details(gpu) for gpu in gpus]


def is_out_of_memory(error: tf.errors.OpError) -> bool:
    """Returns whether an error means that a device's memory is full, whatever its type."""
    is_exhausted = isinstance(error, tf.errors.ResourceExhaustedError)
    return is_exhausted or bool(OUT_OF_MEMORY.search(error.message))


def open_devices(options: DeviceOptions) -> Workers:
    """Returns the workers that `--strategy` and `--cpu_replicas` ask for.

    Call it before TensorFlow's first op, which fixes the devices.
    """
    kind = options.strategy
    if options.cpu_replicas > 1:
        if kind not in ("auto", "mirrored"):
            raise UserError(f"--cpu_replicas needs --strategy=mirrored or auto, not {kind}.")
        _split_cpu(options.cpu_replicas)
    if kind == "multi_worker":
        return Workers(_multi_worker_strategy())
    devices = tf.config.list_logical_devices("GPU" if has_gpu() else "CPU")
    if kind == "mirrored" or (kind == "auto" and len(devices) > 1):
        return Workers(tf.distribute.MirroredStrategy([device.name for device in devices]))
    return Workers()


@functools.cache
def all_local_devices() -> Workers:
    """Returns one worker with a replica on each of this machine's GPUs, or else on its CPU."""
    return open_devices(DeviceOptions())


def _split_cpu(count: int) -> None:
    """Hides any GPUs, and makes `count` logical devices of the CPU."""
    parts = [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
    [cpu] = tf.config.list_physical_devices("CPU")
    try:
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(cpu, parts)
    except RuntimeError:
        raise UserError(
            "--cpu_replicas needs a process in which TensorFlow has not run yet."
        ) from None


def _multi_worker_strategy() -> tf.distribute.Strategy:
    """Joins the cluster that `TF_CONFIG` describes, and waits for its other workers."""
    try:
        if not os.environ.get("TF_CONFIG"):
            raise ValueError("it is not set")
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        cluster = resolver.cluster_spec()
        address = cluster.task_address(resolver.task_type, resolver.task_id)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"--strategy=multi_worker cannot use TF_CONFIG ({first_line(error)}). Set it on each "
            f"machine, with that machine's index: TF_CONFIG='{TF_CONFIG_EXAMPLE}'."
        ) from None
    log.info("Waiting at %s for the other workers.", address)
    return tf.distribute.MultiWorkerMirroredStrategy(resolver)
