"""The parts of `experiments.compare`, which trains variants over seeds and reports on them."""
