"""The rules that turn a model's outputs into answers: calibration, thresholds and novelty."""
