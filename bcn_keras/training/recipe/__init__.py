"""Works out how to train, from the user's flags and the facts of the data and the machine."""
