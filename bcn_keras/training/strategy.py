"""Which devices train."""

import tensorflow as tf

from bcn_keras.errors import UserError
from bcn_keras.training.settings import HardwareSettings


def uses_gpu(settings: HardwareSettings) -> bool:
    return settings.cpu_replicas == 1 and bool(tf.config.list_physical_devices("GPU"))


def make_strategy(settings: HardwareSettings) -> tf.distribute.Strategy:
    """Must come before TensorFlow's first op, which fixes the devices."""
    if settings.cpu_replicas > 1:
        if settings.strategy == "single":
            raise UserError("--cpu_replicas needs --strategy=mirrored or auto, not single.")
        parts = [tf.config.LogicalDeviceConfiguration()] * settings.cpu_replicas
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    devices = tf.config.list_logical_devices("GPU" if uses_gpu(settings) else "CPU")
    if settings.strategy == "mirrored" or (settings.strategy == "auto" and len(devices) > 1):
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    return tf.distribute.get_strategy()
