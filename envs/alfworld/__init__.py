"""ALFWorld's text games (arXiv 2010.03768).

`env` is the environment, over one of two engines: `upstream`, or our own `native`. That one reads a
game's `rules` with `pddl` and its wording with `grammar`; both become queries over its `facts`.
`planner` finds the commands that win.
"""

from stepcredit.envs.alfworld.env import ALFWorld

__all__ = ["ALFWorld"]
