"""The processes (ranks) of one job.

``job`` joins and leaves it, ``world`` has its collectives, and ``connections`` waits for them and
names the cause when one fails.
"""

from halfstep.runtime.distributed.connections import timeout
from halfstep.runtime.distributed.job import current, join, leave
from halfstep.runtime.distributed.world import MAX_BUCKETS_IN_FLIGHT, World

__all__ = ["MAX_BUCKETS_IN_FLIGHT", "World", "current", "join", "leave", "timeout"]
