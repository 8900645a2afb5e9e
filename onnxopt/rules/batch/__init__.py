"""With `--broadcast`: work that is the same for the whole batch is done once."""
