"""Accurate, calibrated, servable classifiers from long-tailed photos."""

from typing import TYPE_CHECKING, Any

from bcn_keras.common.errors import UserError

if TYPE_CHECKING:
    from bcn_keras.api import (
        Run,
        adopt,
        check,
        evaluate_run,
        fit,
        load_backbone,
        load_dataset,
        load_model,
        open_run,
        predict_files,
    )

__version__ = "0.4.0"
__all__ = [
    "Run",
    "UserError",
    "adopt",
    "check",
    "evaluate_run",
    "fit",
    "load_backbone",
    "load_dataset",
    "load_model",
    "open_run",
    "predict_files",
]


def __getattr__(name: str) -> Any:
    """Imports the API on first use, so that the layers need none of its libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'bcn_keras' has no attribute {name!r}")
    from bcn_keras import api

    globals().update({public: getattr(api, public) for public in __all__ if public != "UserError"})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
