"""Plain modules and losses that know nothing of training, with their fast paths beside them."""
