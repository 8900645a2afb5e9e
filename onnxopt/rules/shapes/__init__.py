"""The arithmetic with which exporters compute shapes at run time."""
