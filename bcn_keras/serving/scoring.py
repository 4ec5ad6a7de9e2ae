"""A run's model with its calibration and its test of novelty, as every export holds it."""

import keras
from keras import ops

from bcn_keras.metrics.novelty import contrast
from bcn_keras.ops import Tensor
from bcn_keras.runs.answering import with_vector
from bcn_keras.runs.judge import Judge
from bcn_keras.runs.run import Run


def scoring(run: Run, dtype: str) -> keras.Model:
    """From framed `pixels` to all `scores`, `unsure` and, where the run can tell, `novel`."""
    pixels = keras.Input(run.model.input.shape[1:], dtype=dtype, name="pixels")
    floats = ops.cast(pixels, "float32")
    knows_novel = run.record.knows_novel
    outputs = with_vector(run.model)(floats) if knows_novel else {"logits": run.model(floats)}
    return keras.Model(pixels, _Verdicts(run.judge)(outputs | {"pixels": floats}))


class _Verdicts(keras.Layer):
    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self.judge = judge
        self.built = True

    def call(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        record, novelty = self.judge.record, self.judge.trust.novelty
        scores = ops.softmax(outputs["logits"] / record.temperature)
        is_low = ops.max(scores, axis=1) < record.unsure_below
        if not novelty:
            return {"scores": scores, "unsure": is_low}
        novel, _ = novelty.flags(
            outputs["vector"], outputs["logits"], contrast(outputs["pixels"], ops), ops
        )
        return {"scores": scores, "unsure": ops.logical_or(is_low, novel), "novel": novel}
