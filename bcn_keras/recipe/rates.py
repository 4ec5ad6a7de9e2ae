"""The rates at which the heads learn, where the user gives none.

A head whose vector has length one moves its logits by little more than the rate in a step, so at a
backbone's rate it would stay at chance. It gets a stage and a rate of its own, under any recipe.
"""

from bcn_keras.recipe.choices import Choices

HEAD_EPOCHS = 5
UNIT_LENGTH_RATES = {"sgd": 3.0, "adamw": 0.1}


def with_head_rate(choices: Choices) -> Choices:
    model, schedule = choices.settings.model, choices.settings.schedule
    if "learning_rate" in choices.given:
        return choices
    if model.has_unit_length:
        choices = choices.fill(head_epochs=HEAD_EPOCHS)
        return choices.trying({"head_learning_rate": UNIT_LENGTH_RATES[schedule.optimizer]})
    if model.head == "fc" and schedule.optimizer == "adamw":  # Its wide layers blow up at more.
        return choices.trying({"head_learning_rate": 1e-4})
    return choices
