"""The training step: its loss and its update, the same under every strategy.

A step takes its batch in one or more passes, whose gradients add up. Each pass is divided among the
replicas.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pool import PseudoLabels
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.images.framing import PictureSpec
from bcn_keras.ops import Tensor
from bcn_keras.ops.class_weights import effective_number_weights
from bcn_keras.ops.classification import as_targets, smoothed
from bcn_keras.ops.confusion import pairwise_confusion
from bcn_keras.training.recipe.objective import Objective, PairConfusion
from bcn_keras.training.recipe.stages import BackboneStage, StageSpec
from bcn_keras.training.tuning.mixed_precision import LossScale, keeping_finite
from bcn_keras.training.tuning.mixing import Mixer
from bcn_keras.training.tuning.sampling import Sampler

# The inputs and the targets of a pass, with a part on each replica's device.
Pass = tuple[Any, Any]


class BatchLoss(keras.Layer):
    """The mean loss of one replica's pictures under an `Objective`.

    It is a layer so that it can own BCN's Â.

    Args:
        objective: The loss and its regulariser.
        counts: The training pictures of each class.
    """

    def __init__(self, objective: Objective, counts: np.ndarray) -> None:
        super().__init__(dtype="float32")
        self.objective = objective
        self.per_picture = objective.loss.per_picture(counts)
        self.class_weights = effective_number_weights(counts, objective.cb_beta)
        self.bcn = objective.bcn.layer(counts, objective.scale) if objective.bcn else None
        if self.bcn:
            self.bcn.build((None, len(counts)))
        self.built = True

    def call(self, labels: Tensor, logits: Tensor, reweight: Tensor) -> Tensor:
        """Returns the loss without BCN's term, which it adds to `self.losses`.

        Args:
            labels: Class numbers, (M,), or probabilities, (M, C).
            logits: The model's outputs, (M, C).
            reweight: A boolean that says whether the pictures are weighted by their classes.
        """
        objective = self.objective
        targets = as_targets(labels, logits)
        weights = ops.sum(targets * self.class_weights.astype("float32"), axis=-1)
        weights = ops.where(reweight, weights / ops.mean(weights), 1.0)
        picture_losses = self.per_picture(smoothed(targets, objective.label_smoothing), logits)
        loss = ops.mean(weights * picture_losses)
        regularizer = objective.regularizer
        if isinstance(regularizer, PairConfusion):
            loss += regularizer.strength * pairwise_confusion(targets, ops.softmax(logits))
        if self.bcn:
            self.bcn(logits, training=True)
        return objective.scale * loss


@dataclasses.dataclass(frozen=True)
class Stage:
    """A gradient stage as it runs, with all that its steps need.

    Attributes:
        pipeline: The pictures or the cached features, and any frozen models before `model`.
        framing: How the pictures are framed.
        sampler: Draws the pipeline's rows for each step, and holds their labels.
        may_reweight: Whether deferred re-weighting applies. Of the main stages, only the last one
            re-weights the classes.
        loss_scale: The factor on the loss, under float16.
        temporary_variables: The model's variables that no stored model has, such as adapters.
        pseudo_labels: The targets of the pipeline's last rows, if those are unlabelled pictures.
    """

    spec: StageSpec
    pipeline: InputPipeline
    framing: PictureSpec
    sampler: Sampler
    model: keras.Model
    loss: BatchLoss
    optimizer: keras.optimizers.Optimizer
    may_reweight: bool = True
    loss_scale: LossScale | None = None
    temporary_variables: tuple[keras.Variable, ...] = ()
    pseudo_labels: PseudoLabels | None = None

    @property
    def workers(self) -> Workers:
        """The workers that run the stage."""
        return self.pipeline.workers

    @property
    def num_replicas(self) -> int:
        """The number of replicas on all the workers together."""
        return self.workers.strategy.num_replicas_in_sync

    @property
    def steps(self) -> int:
        """The number of steps in the whole stage."""
        return self.spec.num_epochs * self.sampler.steps_per_epoch

    @property
    def trained(self) -> list[keras.Variable]:
        """The variables that the optimiser updates: the model's, and then the loss's."""
        return self.model.trainable_weights + self.loss.trainable_weights

    @property
    def state(self) -> list[keras.Variable]:
        """The variables that a checkpoint needs beside the weights, in their stored order."""
        scale_variables = self.loss_scale.variables if self.loss_scale else []
        return [*self.optimizer.variables, *scale_variables, *self.temporary_variables]

    @property
    def uses_xla(self) -> bool:
        """True if XLA compiles the step, which it can only in a stage that trains the backbone.

        By default it does so on GPUs. It slows a step on a CPU.
        """
        if not isinstance(self.spec, BackboneStage):
            return False
        return has_gpu() if self.spec.xla is None else self.spec.xla

    def targets(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns each row's label, or its probabilities in a stage that has pseudo-labels."""
        labels = tf.gather(self.sampler.labels, rows)
        if not self.pseudo_labels:
            return labels
        probabilities = self.pseudo_labels.probabilities.astype(np.float32)
        pool_rows = rows - (len(self.sampler.labels) - len(probabilities))
        soft = tf.gather(probabilities, tf.maximum(pool_rows, 0))
        return tf.where(pool_rows[:, None] >= 0, soft, tf.one_hot(labels, probabilities.shape[1]))


class PassResult(NamedTuple):
    """A replica's share of the whole batch's result, from one pass or from the sum of several.

    Attributes:
        gradients: One for each of the stage's `trained` variables, times any loss scale.
        figures: The loss and the accuracy.
    """

    gradients: list[tf.Tensor]
    figures: tf.Tensor


def make_step(stage: Stage) -> Callable[[list[Pass], tf.Tensor], tf.Tensor]:
    """Returns a function that trains on a batch. On a GPU it returns before the device is done.

    The function takes the batch's passes, and this worker's vote to stop, 0 or 1. It returns the
    loss, the accuracy and the sum of all the replicas' votes.
    """
    strategy = stage.workers.strategy
    num_passes = stage.spec.accumulation_steps
    replica_pass = functools.partial(_compute_gradients, stage, stage.pipeline.as_model())

    def compiled_replica_pass(inputs: Any, labels: tf.Tensor) -> PassResult:
        # A function for each replica, since XLA binds it to the variables of one device.
        return tf.function(replica_pass, autograph=False, jit_compile=True)(inputs, labels)

    def run_pass(batch: Pass) -> PassResult:
        return strategy.run(compiled_replica_pass if stage.uses_xla else replica_pass, batch)

    def add_passes(first: PassResult, second: PassResult) -> PassResult:
        return strategy.run(functools.partial(tf.nest.map_structure, tf.add), (first, second))

    if num_passes == 1:

        @tf.function(autograph=False)
        def whole_step(batch: Pass, vote: tf.Tensor) -> tf.Tensor:
            return _apply_gradients(stage, run_pass(batch), vote)

        return lambda passes, vote: whole_step(passes[0], vote)

    # A call for each pass, or TensorFlow would run them side by side and save no memory.
    traced_pass = tf.function(run_pass, autograph=False)
    traced_add = tf.function(add_passes, autograph=False)
    traced_apply = tf.function(functools.partial(_apply_gradients, stage), autograph=False)

    def accumulating_step(passes: list[Pass], vote: tf.Tensor) -> tf.Tensor:
        return traced_apply(functools.reduce(traced_add, map(traced_pass, passes)), vote)

    return accumulating_step


def _compute_gradients(
    stage: Stage, frozen: keras.Model | None, inputs: Any, labels: tf.Tensor
) -> PassResult:
    """Runs one replica's part of a pass. The inputs first go through the `frozen` model, if any."""
    inputs = tf.nest.map_structure(lambda tensor: tf.cast(tensor, tf.float32), inputs)
    if frozen:
        inputs = frozen(inputs, training=False)
    if isinstance(inputs, dict):
        inputs = {name: inputs[name] for name in stage.model.input}

    step = tf.cast(stage.optimizer.iterations, tf.int32)
    first_reweighted_step = round(stage.steps * stage.loss.objective.reweight_after)
    reweight = tf.logical_and(step >= first_reweighted_step, stage.may_reweight)
    targets = labels
    if stage.spec.mixup or stage.spec.cutmix:
        mixer = Mixer.drawn(stage.spec, stage.steps, inputs.shape[1], stage.sampler.seed)
        inputs, targets = mixer.mix(step, inputs, labels, stage.model.output.shape[-1])

    # Every term is a mean over this pass, and the optimiser sums over the replicas.
    share = 1 / (stage.num_replicas * stage.spec.accumulation_steps)
    # An overflow would leave BatchNorm's averages infinite, though its step is skipped.
    guarded = stage.model.non_trainable_weights if stage.loss_scale else []
    with keeping_finite(guarded), tf.GradientTape() as tape:
        logits = stage.model(inputs, training=True)
        loss = stage.loss(targets, logits, reweight)
        loss = sum(stage.model.losses + stage.loss.losses, start=loss)
        scaled_loss = loss * share
        if stage.loss_scale:
            scaled_loss = scaled_loss * stage.loss_scale.factor
    gradients = list(map(tf.convert_to_tensor, tape.gradient(scaled_loss, stage.trained)))

    is_right = tf.argmax(logits, axis=1) == tf.argmax(as_targets(labels, logits), axis=1)
    accuracy = tf.reduce_mean(tf.cast(is_right, tf.float32))
    return PassResult(gradients, figures=share * tf.stack([loss, accuracy]))


def _apply_gradients(stage: Stage, total: PassResult, vote: tf.Tensor) -> tf.Tensor:
    """Updates the weights, unless a float16 value has overflowed on any replica.

    Returns:
        The loss, the accuracy and the votes to stop, each summed over the replicas.
    """
    strategy = stage.workers.strategy
    loss_scale = stage.loss_scale

    def apply(gradients: list[tf.Tensor]) -> None:
        if loss_scale:
            gradients = [gradient / loss_scale.factor for gradient in gradients]
        stage.optimizer.apply(gradients, stage.trained)

    def summary(result: PassResult) -> tf.Tensor:
        """Returns all that the replicas must add up, as one vector for one exchange."""
        gradient_sum = 0.0  # It is not finite if any gradient has overflowed.
        if loss_scale:
            gradient_sum = tf.add_n([tf.reduce_sum(gradient) for gradient in result.gradients])
        return tf.concat([result.figures, [vote, gradient_sum]], axis=0)

    summed = strategy.reduce("SUM", strategy.run(summary, (total,)), axis=None)
    if loss_scale:
        loss, gradient_sum = summed[0], summed[-1]
        loss_scale.update(loss, gradient_sum, lambda: strategy.run(apply, (total.gradients,)))
    else:
        strategy.run(apply, (total.gradients,))
    return summed[:-1]
