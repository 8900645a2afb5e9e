"""Zeros in a pruned model, which pay only where whole channels can be cut."""
