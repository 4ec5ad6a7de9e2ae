"""The JSON that TF Serving's REST API gives, for the signatures that the SavedModel has."""

from collections.abc import Sequence
from typing import Any

from bcn_keras.common.files import printable
from bcn_keras.inference.decision import Prediction
from bcn_keras.server.questions import INPUTS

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


def metadata(name: str, top_k: int, flags: Sequence[str]) -> dict[str, Any]:
    def tensor(name: str, dtype: str, shape: list[int]) -> dict[str, Any]:
        dimensions = [{"size": str(size), "name": ""} for size in shape]
        described = {"dim": dimensions, "unknown_rank": False}
        return {name: {"dtype": dtype, "tensor_shape": described, "name": f"{name}:0"}}

    outputs: dict[str, Any] = {}
    for output, dtype in RANKED_OUTPUTS.items():
        outputs |= tensor(output, dtype, [-1, top_k])
    for output in flags:
        outputs |= tensor(output, "DT_STRING" if output == "note" else "DT_BOOL", [-1])
    rest = {"outputs": outputs, "method_name": "tensorflow/serving/predict"}
    signatures = {key: {"inputs": tensor(*each), **rest} for key, each in INPUTS.items()}
    return {
        "model_spec": {"name": name, "signature_name": "", "version": VERSION},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def flag_outputs(knows_novel: bool) -> tuple[str, ...]:
    """Those with one value for each picture."""
    return ("unsure", "valid", *["novel"] * knows_novel, "note")


def reply(
    answers: Sequence[Prediction], in_rows: bool, top_k: int, flags: Sequence[str]
) -> dict[str, Any]:
    rows = [row(answer, top_k, flags) for answer in answers]
    if in_rows:
        return {"predictions": rows}
    return {"outputs": {key: [x[key] for x in rows] for key in (*RANKED_OUTPUTS, *flags)}}


def row(answer: Prediction, top_k: int, flags: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {
        "unsure": answer.unsure,
        "valid": answer.error is None,
        "novel": bool(answer.novel),
        "note": answer.note or answer.error or "",
    }
    return {
        "labels": list(map(printable, answer.labels or [""] * top_k)),
        "scores": answer.scores or [0.0] * top_k,
        **{name: values[name] for name in flags},
    }
