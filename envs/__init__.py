"""Text in, text out: the environment protocol, the benchmarks and a pool of host processes."""

from stepcredit.envs.pool import Failure, Pool, Start
from stepcredit.envs.protocol import Environment, Outcome, Task, Turn
from stepcredit.envs.table import make

__all__ = ["Environment", "Failure", "Outcome", "Pool", "Start", "Task", "Turn", "make"]
