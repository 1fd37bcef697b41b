"""Sokoban: push every box onto a target."""

from stepcredit.envs.sokoban.env import Sokoban

__all__ = ["Sokoban"]
