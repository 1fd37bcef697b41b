"""The training loop, in `loop`, and its parts."""
