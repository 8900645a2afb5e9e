"""Matrix products in their plainest form, with their scales inside the weights."""
