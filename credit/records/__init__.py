"""The host's share of the work: checking step records and turning them into arrays."""
