"""ALFWorld's text games (arXiv 2010.03768), played by the `alfworld` package."""

import hashlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepcredit.envs.protocol import Outcome, Task, Turn

WIN_REWARD = 10.0

# Each split is the first of these folders that exists.
_SPLITS = {
    "train": ("train", "valid_train"),
    "test": ("valid_seen",),
    "valid_train": ("valid_train",),
    "valid_seen": ("valid_seen",),
    "valid_unseen": ("valid_unseen",),
}
_INSTRUCTION = re.compile(r'Your task is to: ([^"]*)"')


def _find_games(data_dir: str | os.PathLike[str] | None) -> Path:
    folder = Path(data_dir or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser()
    for root in (folder / "json_2.1.1", folder):
        if any((root / name).is_dir() for names in _SPLITS.values() for name in names):
            return root.resolve()
    raise ValueError(
        f"no ALFWorld games in {folder}: set env.data_dir to the folder that holds json_2.1.1\n"
        "To get them, run `pip install alfworld==0.4.2` and then `alfworld-download`."
    )


class ALFWorld:
    """The `alfworld` environment. Upstream is not thread-safe: use processes.

    Args:
        data_dir: The folder that holds `json_2.1.1`. It defaults to where `alfworld-download`
            puts it: `$ALFWORLD_DATA`, or `~/.cache/alfworld`.
    """

    def __init__(self, data_dir: str | os.PathLike[str] | None = None) -> None:
        self._root = _find_games(data_dir)
        if importlib.util.find_spec("alfworld") is None:
            raise ValueError("ALFWorld needs the alfworld extra: run `pip install alfworld==0.4.2`")
        self._game: Any = None

    def tasks(self, split: str) -> Sequence[Task]:
        if split not in _SPLITS:
            raise ValueError(f"ALFWorld has no split {split!r}; choose from {', '.join(_SPLITS)}")
        for name in _SPLITS[split]:
            # Like upstream, leave out the games that slice or carry receptacles.
            paths = sorted((self._root / name).glob("*/*/game.tw-pddl"))
            paths = [path for path in paths if not re.search("movable|Sliced", path.parts[-3])]
            if tasks := [task for path in paths if (task := self._read(path))]:
                return tasks
        raise ValueError(f"no solvable ALFWorld games in {self._root / _SPLITS[split][0]}")

    def reset(self, task: Task) -> Turn:
        return self._turn(self._load(task, plan=False))

    def step(self, action: str) -> Turn:
        state, _, _ = self._game.step(action)
        return self._turn(state)

    def solve(self, task: Task) -> Sequence[str]:
        """Asks upstream's planner for winning actions. It ends the episode under way."""
        return tuple(self._load(task, plan=True)["policy_commands"])

    def _read(self, path: Path) -> Task | None:
        content = path.read_bytes()
        try:
            game = json.loads(content)
            if not game.get("solvable"):
                return None
            instruction = _INSTRUCTION.findall(game["grammar"])[0]
        except (ValueError, LookupError, AttributeError) as error:
            raise ValueError(f"{path} is not an ALFWorld game; download it again") from error
        return Task(
            id=path.parent.relative_to(self._root).as_posix(),
            instruction=instruction,
            type=path.parts[-3].partition("-")[0],
            data=hashlib.sha256(content).hexdigest(),  # So that the data's hash covers the game.
        )

    def _load(self, task: Task, *, plan: bool) -> Any:
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        path = str(self._root / task.id / "game.tw-pddl")
        argv = sys.argv  # The planner's translator overwrites it.
        try:
            if self._game is None:
                self._infos = textworld.EnvInfos(won=True, admissible_commands=True)
                self._game = textworld.start(path, self._infos, [AlfredDemangler(shuffle=False)])
            else:
                self._game.load(path)  # Each new game object would leak a 34 MB library.
            self._infos.policy_commands = plan
            return self._game.reset()
        finally:
            sys.argv = argv

    @staticmethod
    def _turn(state: Any) -> Turn:
        actions = [action for action in state["admissible_commands"] if action != "help"]
        if state["won"]:
            return Turn(state.feedback, actions, WIN_REWARD, Outcome.SUCCESS)
        return Turn(state.feedback, actions)
