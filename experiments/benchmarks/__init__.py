"""Benchmarks of this package and of what users would run instead.

`python -m experiments.benchmarks --help` lists the tables. Each table runs its *workloads* in
processes of their own. A workload is a function that is named on the command line, takes strings,
and returns its figures. Its name is part of the names of the stored results.
"""
