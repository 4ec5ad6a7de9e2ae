"""Recipes, comparisons and benchmarks. They run from the checkout, and are not installed."""
