"""Sources of examples. Each reads its data as a list of `Part`s."""
