"""From a recogniser's output to text, and from text to error rates."""
