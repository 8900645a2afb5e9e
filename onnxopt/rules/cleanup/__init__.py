"""Work that has no effect, is done twice, or can be done ahead of time."""
