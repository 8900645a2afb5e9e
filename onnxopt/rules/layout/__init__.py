"""Transposes, cancelled by running whole clusters of ops in the layout that their neighbours have."""
