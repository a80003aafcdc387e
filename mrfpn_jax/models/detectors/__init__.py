"""Detectors: a backbone, a neck and a head, with their loss and decoding."""
