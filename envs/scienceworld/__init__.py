"""ScienceWorld: school science experiments in a simulated house."""

from stepcredit.envs.scienceworld.env import ScienceWorld

__all__ = ["ScienceWorld"]
