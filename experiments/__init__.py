"""The trainer and the command line: the only layer that imports the other three."""
