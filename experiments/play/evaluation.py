"""Success on a fixed list of tasks, with its interval."""

import math
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from stepcredit import envs
from stepcredit.experiments.play.collect import Arena, summarise
from stepcredit.experiments.play.episodes import Episode, sound
from stepcredit.experiments.play.tasks import data_hash, seed_of
from stepcredit.models import Decoder

_Z = 1.959964  # 95%


def wilson_interval(wins: int, n: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which stays honest at 0 wins and at small n."""
    centre = (wins + _Z**2 / 2) / (n + _Z**2)
    spread = wins * (n - wins) / n if n else 0.0
    half = _Z * math.sqrt(spread + _Z**2 / 4) / (n + _Z**2)
    return centre - half if wins else 0.0, centre + half if wins < n else 1.0


def evaluate(
    arena: Arena, model: Decoder, tasks: Sequence[envs.Task], config: ConfigDict
) -> tuple[list[Episode], dict[str, Any]]:
    """Plays each task once from its beginning.

    Episodes that end in an error are not counted. Long ones are likelier to, so leaving them out
    could flatter the policy: the interval covers their having all been lost, or all won.
    """
    fresh = [[Episode(task, seed_of(config.seed, "eval", task.id))] for task in tasks]
    horizon = config.eval.horizon or config.env.horizon
    played = arena.play_groups(model, fresh, horizon=horizon, temperature=config.eval.temperature)
    episodes = [episode for (episode,) in played]
    arena.check_errors(episodes)

    counted = sound(episodes)
    won, unknown = sum(episode.won for episode in counted), len(episodes) - len(counted)
    low, _ = wilson_interval(won, len(episodes))
    _, high = wilson_interval(won + unknown, len(episodes))
    metrics: dict[str, Any] = {
        **summarise(episodes, "eval"),
        "eval/success_low": low,
        "eval/success_high": high,
        "eval/n": len(counted),
        "eval/split": config.eval.split,
        "eval/temperature": config.eval.temperature,
        "eval/data_hash": data_hash(tasks),
    }
    for name in sorted({episode.task.type for episode in counted} - {""}):
        wins = [episode.won for episode in counted if episode.task.type == name]
        metrics[f"eval/success_by_type/{name}"] = sum(wins) / len(wins)
    return episodes, metrics
