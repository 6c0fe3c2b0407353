"""Measuring, at each validation, what a pretrained recogniser has lost by fine-tuning."""
