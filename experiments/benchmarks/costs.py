"""Watches one `train` job: what its passes cost, and how long it said that it would take."""

import collections
import time
from typing import Any
from unittest import mock

import bcn_keras
from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import serve

with loading_tensorflow():
    from bcn_keras.features.cache import BackboneSignature
    from bcn_keras.features.store import FeatureStore
    from bcn_keras.models.backbones import member_backbones
    from bcn_keras.training import forecast


def train(data: str, workdir: str, recipe: str) -> dict[str, float]:
    """Returns the processor seconds of a job, of all its passes and of its winning backbones'.

    It also returns the wall-clock seconds that were `announced` after the race, and then `taken`.
    """
    spent = collections.defaultdict[object, float](float)
    forecasts = []
    fill = FeatureStore._fill

    def timed_fill(store: FeatureStore, member: Any, *arguments: Any) -> None:
        began = time.process_time()
        fill(store, member, *arguments)
        spent[repr(member.cache.signature.identity), store.pictures] += time.process_time() - began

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
        "passes": sum(spent.values()),
        "winning_passes": 0.0,
    }
    for backbone, _ in member_backbones(run.model.get_layer("backbone")):
        identity = BackboneSignature.of(backbone).identity
        figures["winning_passes"] += spent[repr(identity), run.pictures]
    return figures


if __name__ == "__main__":
    serve(train)
