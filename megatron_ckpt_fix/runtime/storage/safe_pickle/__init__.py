"""Loads pickles without importing or calling anything that is not trusted."""
