"""The process that a run lives in: its hosts, signals, compiler, clock and terminal."""
