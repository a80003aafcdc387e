"""Trained models, wherever they are stored, and their weights in another model."""
