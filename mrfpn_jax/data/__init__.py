"""Sources, to one record type, to augmented batches of a fixed shape."""
