"""Makes a job's `Request` from the user's flags, the machine, and any run that it goes on from."""

from pathlib import Path

from bcn_keras.common.devices import fastest_training_policy
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers
from bcn_keras.jobs.run_folder import stored_work
from bcn_keras.models.graphs import has_bfloat16
from bcn_keras.runs.migrate import CHOOSES_RESAMPLING
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.inheritance import inherited_flags
from bcn_keras.training.recipe.request import Request


def make_request(given: Flags, workers: Workers) -> Request:
    """Returns the request for the `given` flags. It lacks only the facts of the data."""
    origin = _open_origin(given, workers)
    inherited: Flags = {}
    chosen_before = set()
    if origin:
        inherited = inherited_flags(given, origin)
        chosen_before = inherited.keys() - given.keys() - {*origin.record.given}
    fixed = workers.on_chief(lambda: _flags_fixed_by_older_release(given.get("workdir")))
    chosen_before |= fixed.keys() - given.keys()
    return Request(
        fixed | inherited | given,
        chosen_before=frozenset(chosen_before),
        on_gpu=has_gpu(),
        has_bfloat16=workers.is_alone and has_bfloat16(),  # Other machines may lack it.
        fastest_policy=workers.on_chief(fastest_training_policy),
        replicas=workers.strategy.num_replicas_in_sync,
        origin=origin,
        resumed_flags=workers.on_chief(lambda: _resumed_flags(given.get("workdir"))),
    )


def _open_origin(given: Flags, workers: Workers) -> StoredRun | None:
    """Opens the run of `--add_to` or `--init_from`, and loads its model on every replica."""
    flag = "add_to" if given.get("add_to") else "init_from"
    if not given.get(flag):
        return None
    origin = StoredRun.open(given[flag], flag)
    if origin.is_archive and flag == "add_to":
        raise UserError(
            f"--add_to needs the old run's pictures, and {given[flag]} has none. --init_from "
            "starts from its weights, and keeps only the classes of --data."
        )
    if origin.record.is_adopted:
        raise UserError(
            f"--{flag}={given[flag]} holds a model that your own script has trained. Go on with it "
            "there, and adopt it again."
        )
    with workers.strategy.scope():
        origin.model  # noqa: B018  (its first use loads it)
    return origin


def _resumed_flags(workdir: str | None) -> Flags:
    """Returns what the recipe has chosen for the job that is already in the folder.

    A finished job is compared with what would be chosen now. Only its batch size and precision
    stay, since those depend on the devices.
    """
    stored = _stored_job(workdir)
    if not stored:
        return {}
    names = set(stored.request)
    if stored.finished:
        names &= {"batch_size", "precision"}
    return {name: stored.request[name] for name in names - {*stored.given}}


def _flags_fixed_by_older_release(workdir: str | None) -> Flags:
    """Returns the flags that the release which began the folder's job had no choice of."""
    stored = _stored_job(workdir)
    if stored and stored.format_version < CHOOSES_RESAMPLING:
        return {"resampling": stored.request["resampling"]}
    return {}


def _stored_job(workdir: str | None) -> RunRecord | None:
    return stored_work(Path(workdir).expanduser()) if workdir else None
