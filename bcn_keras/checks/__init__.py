"""The `check_data` command: finds what is wrong with a set of labelled pictures."""
