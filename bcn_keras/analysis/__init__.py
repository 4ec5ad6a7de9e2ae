"""How good a model is: metrics, calibration, saliency and the report."""
