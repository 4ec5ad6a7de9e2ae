"""Plain messages for a job that runs out of disk or device memory, or loses a worker."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from bcn_keras.common.devices import is_out_of_memory
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import NO_ROOM
from bcn_keras.common.workers import Workers

RESUME = "The same command goes on from the last checkpoint, and only the work since is lost."


@contextlib.contextmanager
def explaining_failures(workers: Workers) -> Iterator[None]:
    """Turns those failures into a `UserError` that says how to go on."""
    try:
        with workers.explaining_lost_worker(RESUME):
            yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise UserError(
            f"There is no room on the disk for {error.filename or 'the run'}. Free some. {RESUME}"
        ) from None
    except tf.errors.OpError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "The device's memory is full. Double --accumulation_steps, and the job goes on where "
            "it was. Or, in a new --workdir, lower --batch_size or --image_size."
        ) from None
