"""The run folder: its format, its checkpoints, and loading what it holds."""
