"""What a run's logs mean, and the advice that follows from them."""
