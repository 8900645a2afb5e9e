"""Deciding, by measuring the whole model, into what parts to split its input."""
