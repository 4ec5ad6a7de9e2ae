"""The table of a job's pictures, with their identity and their splits."""
