"""Takes a started classifier through its gradient stages, and corrects it for the long tail."""

import numpy as np

from bcn_keras.ops.class_weights import log_prior
from bcn_keras.training.fitted import Fitted
from bcn_keras.training.recipe.stages import TauNorm
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.fine_tuning import run_stages


def tune_and_correct(fitted: Fitted, checkpointer: Checkpointer) -> Fitted:
    """Runs the recipe's gradient stages, if it has any, and applies its corrections."""
    if not fitted.recipe.ends_with_probe:
        store = run_stages(
            fitted.recipe,
            fitted.classifier,
            fitted.store,
            fitted.dataset,
            checkpointer,
            fitted.pseudo_labels,
        )
        fitted = fitted._replace(store=store, folds=None)  # The folds tested another model.
    correct_for_long_tail(fitted)
    return fitted


def correct_for_long_tail(fitted: Fitted) -> None:
    """Sets the classifier's scale and shift for each class: τ-normalisation and the prior."""
    classifier, recipe = fitted.classifier, fitted.recipe
    affine = classifier.scorer.get_layer("affine")
    if isinstance(recipe.rebalance, TauNorm):
        norms = classifier.class_norms()
        # Relative to the mean norm, which keeps the logits at the size that they had.
        affine.scale.assign((norms.mean() / np.maximum(norms, 1e-12)) ** recipe.rebalance.norm_tau)
        for weight in classifier.scorer.weights:
            if weight.name == "bias":
                weight.assign(np.zeros(weight.shape))
    affine.shift.assign(-recipe.prior_correction * log_prior(fitted.dataset.counts()))
