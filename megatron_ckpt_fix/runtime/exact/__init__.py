"""Helpers of the `exact` tier: one small module for each family of fixes."""
