"""The audit: it repairs what has one right answer, and leaves findings for all that it sees."""
