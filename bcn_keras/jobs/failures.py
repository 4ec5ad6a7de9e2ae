"""Plain messages for a job that runs out of disk or device memory, or loses a worker."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import NO_ROOM
from bcn_keras.common.workers import Workers

RESUME = "The same command goes on from the last checkpoint, and only the work since is lost."
LOST_WORKER = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


@contextlib.contextmanager
def explaining_failures(workers: Workers) -> Iterator[None]:
    """Turns those failures into a `UserError` that says how to go on."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise UserError(
            f"There is no room on the disk for {error.filename or 'the run'}. Free some. {RESUME}"
        ) from None
    except tf.errors.ResourceExhaustedError:
        raise UserError(
            "The device's memory is full. Double --accumulation_steps, and the job goes on where "
            "it was. Or, in a new --workdir, lower --batch_size or --image_size, or give "
            "--precision=mixed_float16."
        ) from None
    except LOST_WORKER as error:
        if workers.is_alone:
            raise
        raise UserError(
            f"Another worker has stopped ({first_line(error)}). Start them all again. {RESUME}"
        ) from None
