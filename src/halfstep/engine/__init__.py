"""The training engine: ``Stepper``, and ``fit``, the training loop of every recipe.

Start reading at ``step/transaction.py``, which is one training step from top to bottom.
"""
