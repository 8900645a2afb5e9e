"""Functions, branches, loops, sequences and optionals."""
