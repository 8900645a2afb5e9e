"""Development tools: the corpus and the benchmark. Not part of the installed package."""
