"""Training configs. `base` explains every key; the others are recipes built on it."""
