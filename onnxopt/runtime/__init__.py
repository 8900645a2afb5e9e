"""Everything that runs a model: inputs, comparison, timing."""
