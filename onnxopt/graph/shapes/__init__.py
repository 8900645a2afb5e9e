"""Types, dims and the contents of shape tensors, as far as they can be proven."""
