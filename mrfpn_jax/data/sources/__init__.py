"""One reader for each format. Nothing outside this package knows a format."""
