"""What each command does, from its checked arguments to its result."""
