"""Flags that no step of a job would read, so that none is ignored in silence."""

from collections.abc import Callable, Sequence

from bcn_keras.recipe.settings import TrainSettings

Condition = Callable[[TrainSettings], object]


def _tunes(s: TrainSettings) -> bool:
    return bool(s.schedule.epochs or s.schedule.adapter_rank)


def _steps(s: TrainSettings) -> bool:
    return _tunes(s) or s.trains_on_frozen


def _main_steps(s: TrainSettings) -> bool:
    return _tunes(s) or bool(s.schedule.head_epochs)


def _minimises(s: TrainSettings) -> bool:
    return _main_steps(s) or s.probe.start == "lbfgs"


def _bcn(s: TrainSettings) -> bool:
    return _minimises(s) and s.objective.regularizer == "bcn"


def _loss(name: str) -> Condition:
    return lambda s: _main_steps(s) and s.objective.loss == name


def _head(*names: str) -> Condition:
    return lambda s: s.model.head in names


STEPS = "--epochs or --head_epochs"
# Flags, what they need, and the test of that. A flag that stands twice needs both.
NEEDS: list[tuple[str, str, Condition]] = [
    ("learning_rate batch_size optimizer momentum weight_decay warmup_epochs", STEPS, _steps),
    ("reference_batch_size accumulation_steps checkpoint_minutes augmentation", STEPS, _steps),
    ("sampler reweight_after bcn_eta bcn_learnable bcn_squared_anchor", STEPS, _main_steps),
    ("label_smoothing normalize_loss", STEPS, _main_steps),
    ("frozen_fraction freeze_batch_norm", "--epochs", lambda s: s.schedule.epochs),
    ("layer_decay stochastic_depth average_decay", "--epochs", lambda s: s.schedule.epochs),
    ("mixup precision xla", "--epochs or --adapter_rank", _tunes),
    ("adapter_epochs", "--adapter_rank", lambda s: s.schedule.adapter_rank),
    ("second_share", "--second_backbone", lambda s: s.model.second_backbone),
    ("head_learning_rate", "--head_epochs", lambda s: s.trains_on_frozen),
    (
        "learning_rate",
        "--epochs",
        lambda s: _tunes(s) or s.schedule.head_learning_rate is None,
    ),
    (
        "augmentation",
        "--epochs or --cache_features=false",
        lambda s: _tunes(s) or not s.schedule.cache_features,
    ),
    ("momentum", "--optimizer=sgd", lambda s: s.schedule.optimizer == "sgd"),
    ("loss regularizer", f"--start=lbfgs, {STEPS}", _minimises),
    ("bcn_strength bcn_tau bcn_weighting bcn_norm", "--regularizer=bcn", _bcn),
    ("bcn_eta bcn_learnable bcn_squared_anchor", "--regularizer=bcn", _bcn),
    ("bcn_eta bcn_squared_anchor", "--bcn_learnable", lambda s: s.objective.bcn_learnable),
    ("bcn_tau", "--bcn_weighting=log", lambda s: s.objective.bcn_weighting == "log"),
    (
        "pc_strength",
        "--regularizer=pc",
        lambda s: _main_steps(s) and s.objective.regularizer == "pc",
    ),
    ("hinge_penalty", "--loss=hinge", _loss("hinge")),
    ("focal_gamma", "--loss=cb_focal", _loss("cb_focal")),
    ("ldam_margin", "--loss=ldam", _loss("ldam")),
    (
        "cb_beta",
        "--loss=cb_focal or --reweight_after",
        lambda s: _loss("cb_focal")(s) or s.objective.reweight_after < 1,
    ),
    (
        "l2 fit_mirrored token_share second_share names_weight feature_precision",
        "--start=ridge or lbfgs",
        lambda s: s.probe.start != "data",
    ),
    ("token_share", "--head=fused", _head("fused")),
    ("rank reduced_dim hinge_penalty", "--head=lrbp or fused", _head("lrbp", "fused")),
    (
        "unit_features",
        "--head=average, token, lrbp or fused",
        _head("average", "token", "lrbp", "fused"),
    ),
    ("map_stage", "a head that pools a map", lambda s: s.model.reads_maps),
    ("bilinear_root", "--head=bilinear", _head("bilinear")),
    ("sketch_dim", "--head=maclaurin or tensor_sketch", _head("maclaurin", "tensor_sketch")),
    ("covariance_dim", "--head=isqrt_cov", _head("isqrt_cov")),
    ("gaspp_filters", "--gaspp", lambda s: s.model.gaspp),
    (
        "rebalance_epochs",
        "--rebalance=crt or lws",
        lambda s: s.correction.rebalance in ("crt", "lws"),
    ),
    ("norm_tau", "--rebalance=tau_norm", lambda s: s.correction.rebalance == "tau_norm"),
    ("imbalance_seed", "--imbalance_ratio", lambda s: s.dataset.imbalance_ratio > 1),
]


def idle_flags(variants: Sequence[TrainSettings]) -> dict[str, str]:
    """Each flag that none of the `variants` reads, and what it would need."""
    lacks = [
        {
            flag: need
            for flags, need, is_met in reversed(NEEDS)
            if not is_met(settings)
            for flag in flags.split()
        }
        for settings in variants
    ]
    return {flag: need for flag, need in lacks[0].items() if all(flag in each for each in lacks)}
