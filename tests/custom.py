"""A user's own environment and estimator, named as `tests.custom:attribute`."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

from stepcredit.envs import Outcome, Task, Turn


class Moody:
    """Obeys its actions, however harmful. `win` and `lose` end the episode."""

    def __init__(self, actions=("win", "lose", "wait"), broken=(), data_dir=None):
        self.actions, self.broken = actions, broken
        self.note = Path(data_dir, "note").read_text() if data_dir else ""

    def tasks(self, split):
        return [
            Task(f"{split}-{i}", f"Say win{self.note}.", solution=("wait", "win")) for i in range(7)
        ]

    def reset(self, task):
        if task.id in self.broken:
            raise RuntimeError("no such room")
        self.count = 0
        return Turn("Début: 你好", self.actions)

    def step(self, action):
        self.count += 1
        match action:
            case "win":
                return Turn("won", reward=1, outcome=Outcome.SUCCESS)
            case "lose":
                return Turn("lost", outcome=Outcome.FAILURE)
            case "raise":
                raise RuntimeError("out of order")
            case "exit":
                sys.exit(3)
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                ctypes.PyDLL(None).sleep(600)  # In C, holding the interpreter's lock.
            case "print":
                print("chatter")
                os.write(2, b"more chatter\n")
            case "spawn":
                self.child = subprocess.Popen(["sleep", "600"])
                return Turn(str(self.child.pid))
            case "pid":
                return Turn(str(os.getpid()))
            case "nan":
                return Turn("odd", reward=float("nan"))
            case "tuple":
                return "text", 0.0, False
        return Turn(f"step {self.count}", self.actions)


class Unsolved(Moody):
    def tasks(self, split):
        return [Task(split, "Say win.")]


def centred_return(rollouts, *, gamma=0.5):
    from stepcredit import credit

    returns = credit.discounted_returns(rollouts, gamma)
    return credit.Credit(advantage=credit.relative(returns, within=rollouts.group))
