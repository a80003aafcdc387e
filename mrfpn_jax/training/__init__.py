"""One trainer for every detector."""
