"""Question answering with a search tool."""

from stepcredit.envs.search.env import Search

__all__ = ["Search"]
