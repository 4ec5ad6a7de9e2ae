"""The heads that the probe tries. Nothing here overrides a flag that the user gave."""

from collections.abc import Collection

from bcn_keras.models.settings import MAPS
from bcn_keras.probe.candidates import Candidate
from bcn_keras.probe.design import Shares
from bcn_keras.recipe.choices import Choices, Flags, Situation
from bcn_keras.recipe.compatibility import probe_obstacle
from bcn_keras.recipe.settings import TrainSettings

SECOND_ORDER_HEADS: list[Flags] = [
    {"head": "fused", "map_stage": "last", "token_share": 0.85},
    {"head": "fused", "map_stage": "last", "token_share": 0.5},
    {"head": "fused", "map_stage": "earlier", "token_share": 0.5},
    {"head": "fused", "map_stage": "both", "token_share": 0.3},
    *({"head": "lrbp", "map_stage": stage} for stage in ("last", "earlier", "both")),
]
RIDGE: list[Flags] = [{"start": "ridge", "l2": l2} for l2 in (0.02, 0.1, 0.5, 2.5)]
LBFGS: list[Flags] = [{"start": "lbfgs", "l2": l2} for l2 in (0.01, 0.1)]
ADJUSTED: Flags = {"loss": "logit_adjusted", "regularizer": "none"}
BCN: list[Flags] = [
    {"loss": "cross_entropy", "regularizer": "bcn", "bcn_strength": strength}
    for strength in (1.0, 2.0)
]
SECOND_SHARES = (0.25, 0.5, 0.75)
NAMES_WEIGHTS = (0.0, 12.5, 25.0, 50.0, 100.0, 200.0, 400.0)  # SigLIP itself was trained near 100.
PRIOR_CORRECTIONS = {"balanced": (0.0, 0.25, 0.5, 1.0), "plain": (-1.0, -0.5, 0.0)}


def variants(
    choices: Choices, situation: Situation, features: Collection[str]
) -> list[TrainSettings]:
    """The job's settings under each head that needs no more than the backbone's `features`.

    Those that share a design matrix and a solver stand together.
    """
    if not choices.is_automatic or choices.settings.probe.start == "data":
        return [choices.settings]
    second_order = [
        head for head in SECOND_ORDER_HEADS if set(MAPS[head["map_stage"]].values()) <= {*features}
    ]
    heads = [{"head": "token" if "token" in features else "average"}, *second_order]
    if named := choices.given.get("head"):
        heads = [head for head in second_order if head["head"] == named] or [{"head": named}]
    if choices.settings.model.second_backbone:  # Its token joins another's, or the maps alone.
        heads = [head for head in heads if head["head"] != "lrbp"] or heads
        heads = [head | {"second_share": share} for head in heads for share in SECOND_SHARES]
    tried = dict.fromkeys(
        choices.trying(head | fit).settings
        for head in heads
        for fit in _fits(choices, situation, head)
    )
    return [each for each in tried if probe_obstacle(each, situation.counts) is None]


def corrections(choices: Choices) -> tuple[float, ...]:
    """The prior corrections to choose from. Gradient steps afterwards would outdate a choice."""
    settings = choices.settings
    is_open = choices.is_automatic and "prior_correction" not in choices.given
    if is_open and not settings.takes_gradient_steps:
        return PRIOR_CORRECTIONS[settings.goal]
    return (settings.correction.prior_correction,)


def as_candidate(settings: TrainSettings, reads_names: bool, choices: Choices) -> Candidate:
    values, probe = settings.values(), settings.probe
    names = ["head", *["token_share"] * (values["head"] == "fused")]
    names += ["second_share"] * bool(values["second_backbone"])
    names += [*["map_stage"] * (values["map_stage"] != "last"), "start"]
    if probe.start == "lbfgs":
        names += ["loss", *["regularizer", "bcn_strength"] * (values["regularizer"] == "bcn")]
    flags = {name: values[name] for name in (*names, "l2")}
    is_open = choices.is_automatic and "names_weight" not in choices.given
    weights = (NAMES_WEIGHTS if is_open else (probe.names_weight,)) if reads_names else (0.0,)
    return Candidate(flags, _shares(settings), probe.start, probe.l2, settings.objective, weights)


def _shares(settings: TrainSettings) -> Shares:
    model, probe = settings.model, settings.probe
    shares = {"vector": 1.0}
    if model.is_low_rank:
        shares = {"vector": probe.token_share} if model.head == "fused" else {}
        shares |= dict.fromkeys(model.maps, (1 - sum(shares.values())) / len(model.maps))
    if not model.second_backbone:
        return shares
    rest = {name: share * (1 - probe.second_share) for name, share in shares.items()}
    return rest | {"second_vector": probe.second_share}


def _fits(choices: Choices, situation: Situation, head: Flags) -> list[Flags]:
    given, objectives = choices.given, [ADJUSTED, *BCN]
    if choices.settings.takes_gradient_steps and not situation.format_1:
        objectives = [{}]  # The stages' objective is not the search's to change.
    elif given.keys() & {"loss", "regularizer"}:
        objectives = BCN if given.get("regularizer") == "bcn" else [ADJUSTED]
    lbfgs = [fit | objective for objective in objectives for fit in LBFGS]
    if choices.settings.probe.start == "lbfgs":
        return lbfgs
    # On second-order features L-BFGS is slow, and ridge regression is the better fit.
    is_plain = head["head"] in ("average", "token") and head.get("second_share", 0.5) == 0.5
    return RIDGE + lbfgs if is_plain and "start" not in given else RIDGE
