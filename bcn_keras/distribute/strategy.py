"""Which devices train."""

import os

import tensorflow as tf

from bcn_keras.console import log
from bcn_keras.distribute.settings import HardwareSettings
from bcn_keras.errors import UserError, first_line
from bcn_keras.hardware import cores

EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


def uses_gpu(settings: HardwareSettings) -> bool:
    return settings.cpu_replicas == 1 and bool(tf.config.list_physical_devices("GPU"))


def device_names(on_gpu: bool) -> str:
    if not on_gpu:
        return f"the CPU, with {cores()} core(s)"
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return ", ".join(each.get("device_name", "a GPU") for each in details)


def make_strategy(settings: HardwareSettings) -> tf.distribute.Strategy:
    """Must come before TensorFlow's first op, which fixes the devices."""
    if settings.cpu_replicas > 1:
        if settings.strategy not in ("auto", "mirrored"):
            raise UserError(
                f"--cpu_replicas needs --strategy=mirrored or auto, not {settings.strategy}."
            )
        parts = [tf.config.LogicalDeviceConfiguration()] * settings.cpu_replicas
        [cpu] = tf.config.list_physical_devices("CPU")
        try:
            tf.config.set_visible_devices([], "GPU")
            tf.config.set_logical_device_configuration(cpu, parts)
        except RuntimeError:
            raise UserError(
                "--cpu_replicas needs a process in which TensorFlow has not run yet."
            ) from None
    if settings.strategy == "multi_worker":
        return _multi_worker()
    devices = tf.config.list_logical_devices("GPU" if uses_gpu(settings) else "CPU")
    if settings.strategy == "mirrored" or (settings.strategy == "auto" and len(devices) > 1):
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    return tf.distribute.get_strategy()


def _multi_worker() -> tf.distribute.Strategy:
    try:
        if not os.environ.get("TF_CONFIG"):
            raise ValueError("it is not set")
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        cluster = resolver.cluster_spec()
        address = cluster.task_address(resolver.task_type, resolver.task_id)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"--strategy=multi_worker cannot use TF_CONFIG ({first_line(error)}). Set it on each "
            f"machine, with that machine's dataset: TF_CONFIG='{EXAMPLE}'."
        ) from None
    log.info("Waiting at %s for the other workers.", address)
    return tf.distribute.MultiWorkerMirroredStrategy(resolver)
