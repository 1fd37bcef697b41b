"""TextCraft: craft a Minecraft item from its recipes."""

from stepcredit.envs.textcraft.env import TextCraft

__all__ = ["TextCraft"]
