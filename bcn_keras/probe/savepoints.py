"""Lets a fit that takes hours go on where it was stopped."""

import dataclasses
import functools
import hashlib
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.console import log
from bcn_keras.files import atomic

SECONDS_BETWEEN = 300


@dataclasses.dataclass
class Savepoint:
    """One fit's named arrays. Without a `path` it keeps nothing."""

    path: Path | None = None
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    @classmethod
    def of(cls, folder: Path | None, *problem: np.ndarray | str) -> "Savepoint":
        """Named by all that decides the fit, so that no other fit can go on from it."""
        digest = hashlib.sha256()
        for part in problem:
            digest.update(np.asarray(part).tobytes())
        return cls(folder / f"{digest.hexdigest()[:16]}.npz" if folder else None)

    @functools.cached_property
    def found(self) -> dict[str, Any]:
        """What an earlier start of the job saved."""
        if not (self.path and self.path.exists()):
            return {}
        try:
            with self.path.open("rb") as file, np.load(file) as stored:
                state = dict(stored)
        except (zipfile.BadZipFile, ValueError, EOFError):
            log.warning("%s is damaged, so the work in it is redone.", self.path)
            return {}
        log.info("Going on with the fit that was stopped.")
        return state

    def offer(self, is_last: bool = False, **state: Any) -> None:
        """Saves the last state, and now and then one before it."""
        if self.path and (is_last or time.monotonic() - self.saved_at >= SECONDS_BETWEEN):
            with atomic(self.path, durable=True) as draft:
                np.savez(draft, **state)
            self.saved_at = time.monotonic()
