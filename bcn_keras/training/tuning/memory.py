"""Taking a batch in more passes, where the device's memory does not hold it."""

import dataclasses
import math

import keras
import psutil

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.runtime import has_gpu
from bcn_keras.training.recipe.objective import PairConfusion
from bcn_keras.training.recipe.stages import BackboneStage
from bcn_keras.training.tuning.step import Stage

USABLE = 0.75  # Of a machine's memory.


def within_main_memory(stage: Stage) -> Stage:
    """A GPU says when it is full. On a CPU the system would kill the job, so this looks ahead."""
    if has_gpu() or not (isinstance(stage.spec, BackboneStage) and stage.stream.workers.is_alone):
        return stage
    need = 4 * _activations(stage.model) * stage.spec.batch_size
    fewest = math.ceil(need / (USABLE * psutil.virtual_memory().total))
    if fewest <= stage.spec.accumulation_steps or not (counts := _pass_counts(stage)):
        return stage
    return _in_passes(stage, next((x for x in counts if x >= fewest), counts[-1]))


def in_more_passes(stage: Stage) -> Stage:
    """Twice as many, or the nearest to that which divides the batch."""
    if not (counts := _pass_counts(stage)):
        raise UserError(
            "The device's memory is too small for the fewest pictures that a pass can take. Close "
            "other programs that use it. Or, in a new --workdir, lower --image_size, or give a "
            "smaller --backbone or --precision=mixed_float16."
        ) from None
    wanted = 2 * stage.spec.accumulation_steps
    return _in_passes(stage, min(counts, key=lambda count: abs(count - wanted)))


def _pass_counts(stage: Stage) -> list[int]:
    """Those above the present one that share a replica's pictures evenly."""
    spec = stage.spec
    pictures = spec.batch_size // stage.stream.workers.strategy.num_replicas_in_sync
    most = pictures // 2 if isinstance(spec.objective.regularizer, PairConfusion) else pictures
    return [x for x in range(spec.accumulation_steps + 1, most + 1) if pictures % x == 0]


def _in_passes(stage: Stage, passes: int) -> Stage:
    log.warning(
        "The device's memory is too small, so the %s stage goes on with --accumulation_steps=%d. "
        "The batch is still %d pictures.",
        *(stage.spec.NAME, passes, stage.spec.batch_size),
    )
    spec = dataclasses.replace(stage.spec, accumulation_steps=passes)
    return dataclasses.replace(stage, spec=spec)


def _activations(operation: keras.Operation) -> int:
    """The numbers that its layers give for one picture, which a gradient needs to keep."""
    if isinstance(operation, keras.Function):
        return sum(map(_activations, operation.operations))
    return sum(math.prod(x.shape[1:]) for x in keras.tree.flatten(operation.output))
