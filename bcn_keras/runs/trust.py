"""What a run keeps beside its model to judge that model's answers."""

import dataclasses
import zipfile
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from bcn_keras.data.twins import Twins
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import atomic
from bcn_keras.metrics.novelty import Novelty
from bcn_keras.metrics.trade_off import TradeOff
from bcn_keras.runs.record import RunRecord

NOVELTY, TRADE_OFF, TWINS = "novelty.npz", "trade_off.npz", "twins.npz"

Arrays = TypeVar("Arrays", Novelty, TradeOff, Twins)


@dataclasses.dataclass(frozen=True)
class Trust:
    """A run of format 1 has neither, and one that held no picture out has no `trade_off`."""

    novelty: Novelty | None = None
    trade_off: TradeOff | None = None

    def write(self, folder: Path) -> None:
        write_arrays(folder / NOVELTY, self.novelty)
        write_arrays(folder / TRADE_OFF, self.trade_off)

    @classmethod
    def read(cls, folder: Path, record: RunRecord) -> Self:
        return cls(
            read_arrays(folder / NOVELTY, Novelty) if record.knows_novel else None,
            read_arrays(folder / TRADE_OFF, TradeOff) if (folder / TRADE_OFF).exists() else None,
        )


def write_arrays(file: Path, arrays: Arrays | None) -> None:
    if arrays:
        with atomic(file, durable=True) as draft:
            np.savez(draft, allow_pickle=False, **arrays._asdict())


def read_arrays(file: Path, kind: type[Arrays]) -> Arrays:
    try:
        with np.load(file) as arrays:
            return kind(*(arrays[name] for name in kind._fields))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{file} cannot be loaded: {first_line(error)}. Copy the whole run folder again."
        ) from None
