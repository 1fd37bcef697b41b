"""Speed and memory measurements. Run each file as a script."""
