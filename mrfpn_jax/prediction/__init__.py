"""Detections for pictures and video."""
