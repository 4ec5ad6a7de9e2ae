"""The shell around every command: flags in, one plain message out when something is wrong."""
