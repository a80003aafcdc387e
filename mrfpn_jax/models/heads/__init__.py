"""Heads: a pyramid to predictions at every cell."""
