"""halfstep inside frameworks that keep their own loop, optimizer step and checkpoints.

``transformers`` and ``lightning`` are ready to use. Both are built on ``GuardedBackward``, which
fits any other framework.
"""

from halfstep.integrations.backward import GuardedBackward

__all__ = ["GuardedBackward"]
