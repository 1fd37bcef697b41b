import importlib.util
import json
import sys

import pytest

from stepcredit import envs


@pytest.fixture(scope="module")
def env(data_dir):
    pytest.importorskip("alfworld", reason="needs the alfworld extra")
    return envs.make("alfworld", data_dir=data_dir / "alfworld/mini")


def test_splits(env):
    train, test, unseen = (env.tasks(split) for split in ("train", "test", "valid_unseen"))
    assert len({task.id for task in (*train, *test, *unseen)}) == 18
    assert len({task.type for task in test}) == 6
    assert test == env.tasks("valid_seen")
    assert test[0].instruction == "look at alarmclock under the desklamp."


def test_recorded_episodes_replay_exactly(env, data_dir):
    recorded = json.loads((data_dir / "alfworld/reference_planner_episodes.json").read_text())
    argv = list(sys.argv)
    for task in env.tasks("test")[:2]:
        episode = recorded[f"json_2.1.1/{task}"]
        turn = env.reset(task)
        assert turn.observation == episode["reset"]
        assert "help" not in turn.actions
        assert env.step("dance").observation == "Nothing happens."
        for step in episode["steps"]:
            assert (turn.reward, turn.outcome) == (0, None)
            turn = env.step(step["action"])
            assert turn.observation == step["observation"]
        assert (turn.reward, turn.outcome) == (10, "success")
    assert sys.argv == argv


def test_the_planner_gives_a_head_start(env, data_dir):
    with envs.Pool("alfworld", {"data_dir": data_dir / "alfworld/mini"}) as pool:
        start = pool.reset({0: env.tasks("train")[1]}, steps_left=1)[0]
        assert len(start.replayed) == 3
        assert pool.step({0: "move alarmclock 3 to desk 1"})[0].outcome == "success"


def test_missing_data_names_the_fix(tmp_path):
    with pytest.raises(ValueError, match=r"env\.data_dir.*\n.*alfworld-download"):
        envs.make("alfworld", data_dir=tmp_path)


def test_a_missing_extra_names_the_fix(tmp_path, monkeypatch):
    (tmp_path / "train").mkdir()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="pip install alfworld"):
        envs.make("alfworld", data_dir=tmp_path)


def test_a_damaged_game_is_named(tmp_path, monkeypatch):
    game = tmp_path / "train/pick-Apple/trial/game.tw-pddl"
    game.parent.mkdir(parents=True)
    game.write_text('{"solvable": tr')
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    with pytest.raises(ValueError, match=r"trial/game\.tw-pddl is not an ALFWorld game"):
        envs.make("alfworld", data_dir=tmp_path).tasks("train")
