"""The JSON that TF Serving's REST API gives, for the signatures that the SavedModel has."""

from collections.abc import Iterable, Sequence
from typing import Any

from bcn_keras.common.files import printable
from bcn_keras.inference.decision import Prediction
from bcn_keras.server.questions import INPUTS, TensorDescription

VERSION = "1"
STATUS = {
    "model_version_status": [
        {
            "version": VERSION,
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
    ]
}
RANKED_OUTPUTS = {"labels": "DT_STRING", "scores": "DT_FLOAT"}


def metadata(name: str, top_k: int, scalar_outputs: Sequence[str]) -> dict[str, Any]:
    """Returns the reply to a metadata request, which describes each signature's tensors."""
    outputs = [
        TensorDescription(output, dtype, [-1, top_k]) for output, dtype in RANKED_OUTPUTS.items()
    ]
    for output in scalar_outputs:
        dtype = "DT_STRING" if output == "note" else "DT_BOOL"
        outputs.append(TensorDescription(output, dtype, [-1]))
    signatures = {
        signature: {
            "inputs": _tensor_infos([signature_input]),
            "outputs": _tensor_infos(outputs),
            "method_name": "tensorflow/serving/predict",
        }
        for signature, signature_input in INPUTS.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": VERSION},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _tensor_infos(tensors: Iterable[TensorDescription]) -> dict[str, Any]:
    """Returns the JSON of TensorFlow's `TensorInfo` for each tensor, by its name."""
    infos = {}
    for name, dtype, shape in tensors:
        dimensions = [{"size": str(size), "name": ""} for size in shape]
        tensor_shape = {"dim": dimensions, "unknown_rank": False}
        infos[name] = {"dtype": dtype, "tensor_shape": tensor_shape, "name": f"{name}:0"}
    return infos


def scalar_output_names(knows_novel: bool) -> tuple[str, ...]:
    """Returns the names of the outputs that have one value for each picture."""
    if knows_novel:
        return ("unsure", "valid", "novel", "note")
    return ("unsure", "valid", "note")


def predict_reply(
    answers: Sequence[Prediction], in_rows: bool, top_k: int, scalar_outputs: Sequence[str]
) -> dict[str, Any]:
    """Returns the reply to a predict request, in the row format or the columnar one."""
    rows = [prediction_row(answer, top_k, scalar_outputs) for answer in answers]
    if in_rows:
        return {"predictions": rows}
    names = [*RANKED_OUTPUTS, *scalar_outputs]
    return {"outputs": {name: [row[name] for row in rows] for name in names}}


def prediction_row(answer: Prediction, top_k: int, scalar_outputs: Sequence[str]) -> dict[str, Any]:
    """Returns one picture's outputs. An unreadable one gets empty labels and scores of zero."""
    scalars: dict[str, Any] = {
        "unsure": answer.unsure,
        "valid": answer.error is None,
        "novel": bool(answer.novel),
        "note": answer.note or answer.error or "",
    }
    labels = answer.labels or [""] * top_k
    return {
        "labels": [printable(label) for label in labels],
        "scores": answer.scores or [0.0] * top_k,
        **{name: scalars[name] for name in scalar_outputs},
    }
