"""Gradient accumulation for a batch that the device's memory does not hold in one pass."""

import dataclasses
import math

import keras

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import memory_bytes
from bcn_keras.common.runtime import has_gpu
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.training.recipe.objective import PairConfusion
from bcn_keras.training.recipe.stages import BackboneStage
from bcn_keras.training.tuning.step import Stage

USABLE_MEMORY_SHARE = 0.75  # Of a machine's main memory.
BYTES_PER_ACTIVATION = 4
# How many tensors of each size a transformer's block keeps inside it, by DINOv2's measured memory.
TOKEN_COPIES = 12
HIDDEN_COPIES = 4
ATTENTION_COPIES = 1.5


def within_main_memory(stage: Stage) -> Stage:
    """Returns the stage with enough passes for its activations to fit a CPU's memory.

    A GPU says when it is full. On a CPU the system would kill the job, so this looks ahead. It does
    so only for a stage that trains the backbone, on one machine.
    """
    if has_gpu() or not isinstance(stage.spec, BackboneStage) or not stage.workers.is_alone:
        return stage
    bytes_needed = BYTES_PER_ACTIVATION * _count_activations(stage.model) * stage.spec.batch_size
    passes_needed = math.ceil(bytes_needed / (USABLE_MEMORY_SHARE * memory_bytes()))
    if passes_needed <= stage.spec.accumulation_steps:
        return stage
    pass_counts = _higher_pass_counts(stage)
    if not pass_counts:
        return stage
    enough = [count for count in pass_counts if count >= passes_needed]
    return _with_passes(stage, min(enough, default=max(pass_counts)))


def in_more_passes(stage: Stage) -> Stage:
    """Returns the stage with twice as many passes, or the nearest number that divides the batch.

    Raises:
        UserError: If a pass cannot take fewer pictures than it does.
    """
    pass_counts = _higher_pass_counts(stage)
    if not pass_counts:
        raise UserError(
            "The device's memory is too small for the fewest pictures that a pass can take. Close "
            "other programs that use it. Or, in a new --workdir, lower --image_size, or give a "
            "smaller --backbone."
        ) from None
    wanted = 2 * stage.spec.accumulation_steps
    return _with_passes(stage, min(pass_counts, key=lambda count: abs(count - wanted)))


def _higher_pass_counts(stage: Stage) -> list[int]:
    """Returns the numbers of passes above the stage's that share a replica's pictures evenly."""
    spec = stage.spec
    pictures = spec.batch_size // stage.num_replicas
    needs_pairs = isinstance(spec.objective.regularizer, PairConfusion)
    most_passes = pictures // 2 if needs_pairs else pictures
    candidates = range(spec.accumulation_steps + 1, most_passes + 1)
    return [count for count in candidates if pictures % count == 0]


def _with_passes(stage: Stage, passes: int) -> Stage:
    """Returns the stage with that many passes for each batch, and warns of the change."""
    log.warning(
        "The device's memory is too small, so the %s stage goes on with --accumulation_steps=%d. "
        "The batch is still %d pictures.",
        stage.spec.NAME,
        passes,
        stage.spec.batch_size,
    )
    spec = dataclasses.replace(stage.spec, accumulation_steps=passes)
    return dataclasses.replace(stage, spec=spec)


def _count_activations(operation: keras.Operation) -> float:
    """Counts the numbers that a model's layers give for one picture, which a gradient must keep."""
    if isinstance(operation, keras.Function):
        return sum(map(_count_activations, operation.operations))
    block = getattr(operation, "block", operation)  # Adapters and stochastic depth wrap it.
    if isinstance(block, TransformerBlock):
        _, tokens, width = operation.output.shape
        per_token = TOKEN_COPIES * width + HIDDEN_COPIES * block.expand.units
        return tokens * (per_token + ATTENTION_COPIES * block.num_heads * tokens)
    return sum(math.prod(output.shape[1:]) for output in keras.tree.flatten(operation.output))
