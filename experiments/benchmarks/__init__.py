"""This package beside what users would run instead. `python -m experiments.benchmarks --help`."""
