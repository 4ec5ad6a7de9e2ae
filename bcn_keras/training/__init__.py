"""From flags and pictures to a run: the recipe, the race, the probe, tuning and calibration."""
