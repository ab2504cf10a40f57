"""Compares two merged records, on rank 0: the saved one, and the resumed job's."""
