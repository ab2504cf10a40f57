"""Records each step of a run, and compares two runs."""
