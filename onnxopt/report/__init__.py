"""One report object, and the views of it."""
