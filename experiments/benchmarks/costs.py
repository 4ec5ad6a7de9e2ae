"""One `train` job, watched: what its passes cost, and how long it said that it would take."""

import collections
import time
from typing import Any
from unittest import mock

import bcn_keras
from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import serve

with loading_tensorflow():
    from bcn_keras.features import store
    from bcn_keras.features.cache import BackboneSignature
    from bcn_keras.models.backbones import members
    from bcn_keras.training import messages


def train(data: str, workdir: str, recipe: str) -> dict[str, float]:
    """Seconds of processor time, but for those `announced` after the race, and then `taken`."""
    spent, forecasts = collections.defaultdict[object, float](float), []
    fill, reckon = store._CachedBackbone.fill, messages._seconds_to_solve

    def timed_fill(entry: Any, *arguments: Any) -> None:
        began = time.process_time()
        fill(entry, *arguments)
        spent[repr(entry.shelf.maker.identity), entry.store.pictures] += time.process_time() - began

    def noted(*arguments: Any) -> float:
        forecasts.append((reckon(*arguments), time.perf_counter()))
        return forecasts[-1][0]

    with (
        mock.patch.object(store._CachedBackbone, "fill", timed_fill),
        mock.patch.object(messages, "_seconds_to_solve", noted),
    ):
        run = bcn_keras.fit(data, workdir, recipe=recipe, progress=False)
    assert run
    [(announced, said_at)] = forecasts
    figures = {"job": time.process_time(), "announced": announced}
    figures |= {"taken": time.perf_counter() - said_at, "passes": sum(spent.values())}
    winners = (
        BackboneSignature.of(each).identity for each, _ in members(run.model.get_layer("backbone"))
    )
    return figures | {"winning_passes": sum(spent[repr(x), run.pictures] for x in winners)}


if __name__ == "__main__":
    serve(train)
