"""Backbones: normalised images to a pyramid."""
