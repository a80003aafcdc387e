"""Other libraries' weights, as our variable trees."""
