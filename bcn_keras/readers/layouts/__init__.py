"""A reader for each way in which people keep labelled pictures."""
