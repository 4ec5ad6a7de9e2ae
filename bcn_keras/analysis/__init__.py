"""How good a model is: metrics, calibration, and the files that report them."""
