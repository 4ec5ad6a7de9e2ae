"""The run folder: its format, its checkpoints, and answering from it."""
