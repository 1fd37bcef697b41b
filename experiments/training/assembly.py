"""Builds the parts of a run from a config. The quick checks come before the model is loaded."""

import dataclasses
import hashlib
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from stepcredit import envs
from stepcredit.experiments.settings import checks
from stepcredit.experiments.training import tasks
from stepcredit.experiments.training.advantages import Method
from stepcredit.experiments.training.agent import Agent
from stepcredit.experiments.training.collect import Arena
from stepcredit.experiments.training.prompts import ACTION_END, THINK_END, Prompter
from stepcredit.models import scratch, sharding, weights
from stepcredit.models.sampler import Sampler
from stepcredit.models.stopping import stop_automaton
from stepcredit.models.tokenizer import Tokenizer

_VOCABULARY_TASKS = 32


@dataclasses.dataclass(frozen=True)
class Plan:
    """A config that passed its checks, and what was found on the way."""

    config: ConfigDict
    prompter: Prompter
    mesh: Mesh
    train_tasks: Sequence[envs.Task]
    eval_split: Sequence[envs.Task]
    has_solutions: bool

    @property
    def eval_tasks(self) -> list[envs.Task]:
        return tasks.evaluation_tasks(self.eval_split, self.config.eval.episodes)


def plan(config: ConfigDict) -> Plan:
    checks.check(config)
    prompter = Prompter(**config.prompt, constrained=config.rollout.constrained)
    env = envs.make(config.env.name, **tasks.env_options(config))
    try:
        train, test = (tasks.read_split(env, s) for s in (config.env.split, config.eval.split))
    finally:
        getattr(env, "close", lambda: None)()
    solved = hasattr(env, "solve") or all(task.solution for task in train)
    return Plan(config, prompter, sharding.make_mesh(**config.mesh), train, test, solved)


def check_trainable(plan: Plan, method: Method) -> None:
    """Refuses what an evaluation would allow, but training must not."""
    config = plan.config
    if shared := {task.id for task in plan.train_tasks} & {task.id for task in plan.eval_split}:
        raise ValueError(
            f"the task {min(shared)!r} is in both env.split={config.env.split} and "
            f"eval.split={config.eval.split}; evaluate on tasks that are not trained on"
        )
    if config.env.head_start and not plan.has_solutions:
        raise ValueError(
            f"env.head_start needs known solutions, and {config.env.name} has tasks with none; "
            "give them a `solution`, or set env.head_start=None"
        )
    if method.needs("info_gain"):
        lacking = (
            "the trainer has no gold-answer probes"
            if all(task.answers for task in plan.train_tasks)
            else f"the tasks of {config.env.name} have no gold answers"
        )
        raise ValueError(
            f"{method.name} needs information gains, and {lacking}; choose another "
            "credit.estimator, or give your own gains to `stepcredit score`"
        )
    if config.rollout.group_size < 2 and not method.needs("value"):
        raise ValueError(f"{method.name} compares a task's episodes: raise rollout.group_size")


def open_pool(config: ConfigDict, log: Path | None) -> envs.Pool:
    workers = min(config.env.workers, config.rollout.groups * config.rollout.group_size)
    options = tasks.env_options(config)
    return envs.Pool(config.env.name, options, workers=workers, timeout=config.env.timeout, log=log)


def make_scratch_model(plan: Plan, pool: envs.Pool, folder: Path) -> None:
    """Writes a random model whose tokenizer knows the words of some random training episodes."""
    config = plan.config
    scratch.create(folder, _random_play(plan, pool), seed=config.seed, **config.model.scratch)


def _random_play(plan: Plan, pool: envs.Pool) -> Iterator[str]:
    rng, order = random.Random(0), tasks.TaskOrder(plan.train_tasks, seed=0)
    for task in (order[i] for i in range(_VOCABULARY_TASKS)):
        start = pool.reset({0: task})[0]
        turn = start if isinstance(start, envs.Failure) else start.turn
        for _ in range(plan.config.env.horizon):
            if isinstance(turn, envs.Failure) or turn.outcome:
                break
            yield plan.prompter.write(task, [], turn)
            yield from turn.actions or ()
            turn = pool.step({0: rng.choice(turn.actions or [""])})[0]


def make_arena(plan: Plan, pool: envs.Pool, folder: Path, layers: Sequence[int] = ()) -> Arena:
    """An agent for the checkpoint in `folder`, whose replies carry the states of `layers`."""
    config = plan.config
    arch = weights.read_architecture(folder)
    free_form = not config.rollout.constrained
    thinking = config.prompt.think and free_form
    tokenizer = Tokenizer(folder, thinking=thinking)
    if tokenizer.size > arch.vocab_size:
        raise ValueError(f"the tokenizer in {folder} has more tokens than the model has rows")
    stops = stop_automaton(
        tokenizer.pieces(),
        tokenizer.stop_ids,
        [ACTION_END] if free_form else [],
        after=THINK_END if thinking else "",
    )
    sampler = Sampler(
        mesh=plan.mesh,
        automaton=jax.device_put(stops, NamedSharding(plan.mesh, PartitionSpec())),
        max_tokens=config.rollout.reply_tokens,
        max_batch=config.compute.sample_batch,
        layers=tuple(map(arch.layer_index, layers)),
    )
    agent = Agent(plan.prompter, tokenizer, sampler, config.credit.action_key == "first_tokens")
    slots = config.rollout.groups * config.rollout.group_size
    return Arena(agent, pool, slots, config.env.max_error_share)


def model_hash(folder: Path) -> str:
    """Identifies a checkpoint by a megabyte of evenly spread samples of each of its files."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in weights.FILES for path in folder.glob(pattern)}):
        with path.open("rb") as file:
            for offset in np.linspace(0, path.stat().st_size, 256, endpoint=False, dtype=int):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
