"""Necks: a pyramid to a pyramid."""
