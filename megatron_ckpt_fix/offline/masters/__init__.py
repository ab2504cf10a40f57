"""Finds the weight that each master weight belongs to."""
