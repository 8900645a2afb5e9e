"""Work whose result is thrown away by a Gather or a Slice is not done."""
