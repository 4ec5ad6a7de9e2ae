"""The jobs that write a run folder, and the ending that they share."""
