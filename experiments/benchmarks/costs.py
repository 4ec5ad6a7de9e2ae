"""Watches one `train` job: what its passes cost, and how long it said that it would take."""

import collections
import time
from typing import Any
from unittest import mock

import bcn_keras
from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import run_workload

with loading_tensorflow():
    from bcn_keras.features.cache import BackboneSignature
    from bcn_keras.features.store import FeatureStore
    from bcn_keras.models.backbones import member_backbones
    from bcn_keras.training import forecast


def train(data: str, workdir: str, recipe: str) -> dict[str, float]:
    """Trains a run, and returns its costs.

    Returns:
        The processor seconds of the whole `job`, of all its backbones' `passes` over the pictures,
        and of the `winning_passes`, which are those of the backbones that the run has kept. Also
        the wall-clock seconds that were `announced` after the race, and those that were `taken`.
    """
    # By the backbone's identity and the framing of the pictures.
    pass_seconds = collections.defaultdict[object, float](float)
    forecasts = []
    untimed_fill = FeatureStore._fill

    def timed_fill(store: FeatureStore, member: Any, *arguments: Any) -> None:
        began = time.process_time()
        untimed_fill(store, member, *arguments)
        identity = member.cache.signature.identity
        pass_seconds[repr(identity), store.pictures] += time.process_time() - began

    def note_forecast(_: str, seconds: float) -> None:
        forecasts.append((seconds, time.perf_counter()))

    with (
        mock.patch.object(FeatureStore, "_fill", timed_fill),
        mock.patch.object(forecast, "announce_time", note_forecast),
    ):
        run = bcn_keras.fit(data, workdir, recipe=recipe, progress=False)
    assert run
    [(announced, announced_at)] = forecasts
    figures = {
        "job": time.process_time(),
        "announced": announced,
        "taken": time.perf_counter() - announced_at,
        "passes": sum(pass_seconds.values()),
        "winning_passes": 0.0,
    }
    for backbone, _ in member_backbones(run.model.get_layer("backbone")):
        identity = BackboneSignature.of(backbone).identity
        figures["winning_passes"] += pass_seconds[repr(identity), run.pictures]
    return figures


if __name__ == "__main__":
    run_workload(train)
