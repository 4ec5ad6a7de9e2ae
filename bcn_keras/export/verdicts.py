"""The contents of every export: a run's model with its `Decision`, and `model.json`."""

import keras
from keras import ops

from bcn_keras.images.framing import contrast
from bcn_keras.inference.decision import Decision
from bcn_keras.ops import Tensor
from bcn_keras.runs.stored_run import StoredRun

DESCRIPTION_FILE = "model.json"


def deciding_model(run: StoredRun, dtype: str) -> keras.Model:
    """Returns a model from framed `pixels` of `dtype` to the outputs of `Decision.verdicts`."""
    pixels = keras.Input(run.model.input.shape[1:], dtype=dtype, name="pixels")
    floats = ops.cast(pixels, "float32")
    has_novelty = run.decision.novelty is not None
    outputs = run.answering_model()(floats) if has_novelty else {"logits": run.model(floats)}
    return keras.Model(pixels, _Verdicts(run.decision)(outputs | {"pixels": floats}))


def describe_export(run: StoredRun) -> dict[str, object]:
    """Returns the contents of `model.json`: all that an export's client needs to know."""
    stored = ("class_names", "temperature", "unsure_below")
    described = {name: getattr(run.record, name) for name in stored} | run.pictures.values()
    described["value_range"] = run.pictures.levels
    if run.decision.recall_limits:
        described["label_from"] = {
            limit.name: limit.threshold for limit in run.decision.recall_limits
        }
    return described


class _Verdicts(keras.Layer):
    """A layer that applies a run's `Decision` to the model's outputs and the pixels."""

    def __init__(self, decision: Decision) -> None:
        super().__init__()
        self.decision = decision
        self.built = True

    def call(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = outputs | {"contrast": contrast(outputs["pixels"], ops)}
        return self.decision.verdicts(self.decision.evidence(outputs, ops), ops)
