"""What `inspect` writes: the ground truth as it was read, and a page to look at."""
