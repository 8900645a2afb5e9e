"""Comparing a model with the original."""
