"""One optimization from start to end: the order of the stages, and the proof of the result."""
