"""The inputs that a model is checked and timed on: the user's samples, and generated ones."""
