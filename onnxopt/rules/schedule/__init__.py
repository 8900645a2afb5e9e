"""Running a model on one part of its input after another, so that its activations stay in the cache."""
