"""Norms that do less work, because the layers round them take a part of it."""
