"""Configs: their defaults, loading, checking, and the values that follow from the data."""
