"""The table of a job's pictures, its splits, and a reader for each layout that gives one."""
