"""The training loop: collect, credit, pack and update, evaluate, log, save."""

import contextlib
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from stepcredit import credit, envs
from stepcredit.experiments.storage.checkpoints import Checkpoints
from stepcredit.experiments.storage.logs import Logs
from stepcredit.experiments.storage.workdir import Workdir
from stepcredit.experiments.training import assembly
from stepcredit.experiments.training.advantages import Method
from stepcredit.experiments.training.collect import collect
from stepcredit.experiments.training.display import Display, describe_episode
from stepcredit.experiments.training.episodes import to_records
from stepcredit.experiments.training.evaluation import evaluate
from stepcredit.experiments.training.meter import Meter
from stepcredit.experiments.training.tasks import TaskOrder, data_hash
from stepcredit.experiments.training.trainer import Trainer
from stepcredit.models import weights


def train(config: ConfigDict, workdir: Workdir) -> None:
    """Trains up to `config.iterations`, from the work directory's last checkpoint if it has one."""
    method = Method.from_config(config)
    plan = assembly.plan(config)
    assembly.check_trainable(plan, method)
    with contextlib.ExitStack() as stack:
        stack.enter_context(workdir.claim(config))
        display = stack.enter_context(Display(config.iterations))
        checkpoints = Checkpoints(workdir.checkpoints, config.checkpoint.keep)
        stack.callback(checkpoints.close)
        first = checkpoints.latest + 1 if checkpoints.latest else 0
        if first > config.iterations:
            display.say(
                f"{workdir.path} has finished {checkpoints.latest} iterations. "
                "Raise --config.iterations to go on, or give another --workdir."
            )
            return
        display.say(
            f"{f'Resuming at iteration {first}' if first else 'Training'} in {workdir.path}"
        )

        pool = stack.enter_context(assembly.open_pool(config, workdir.worker_log))
        trainer = Trainer(plan, method, pool, _initial_model(plan, pool, workdir))
        if first:
            trainer.restore(checkpoints)
        logs = Logs(workdir, first, config.log.max_rollout_mb)
        stack.callback(logs.close)
        if logs.superseded:
            display.say(f"What was logged after the last checkpoint is now in {logs.superseded}")
        meter = stack.enter_context(Meter())
        order, eval_tasks = TaskOrder(plan.train_tasks, config.seed), plan.eval_tasks

        for iteration in range(first, config.iterations + 1):  # Iteration 0 only evaluates.
            last = iteration == config.iterations
            metrics = _learn(trainer, order, iteration, logs, meter, display) if iteration else {}
            if last or iteration % config.eval.every == 0:
                with meter.phase("eval"):
                    episodes, scores = evaluate(trainer.arena, trainer.actor(), eval_tasks, config)
                metrics |= scores
            metrics |= meter.read()
            # The line is written before the checkpoint, so a resumed run never misses one.
            logs.write_metrics(iteration, metrics)
            display.show(iteration, metrics)
            if iteration and (last or iteration % config.checkpoint.every == 0):
                with meter.phase("save"):
                    checkpoints.save(iteration, trainer.state())
        display.say("\n" + describe_episode(episodes[0]))


def _learn(
    trainer: Trainer, order: TaskOrder, iteration: int, logs: Logs, meter: Meter, display: Display
) -> dict[str, Any]:
    with meter.phase("collect"):
        groups, played = collect(trainer.arena, trainer.actor(), order, trainer.config, iteration)
        records, steps = to_records(groups, iteration)
    with meter.phase("annotate"):
        fingerprints = trainer.annotate(records, steps)
    with meter.phase("credit"):
        result, credited = trainer.method.assign(records, fingerprints, iteration)
    with meter.phase("update"):
        learnt = trainer.update(steps, result, iteration)
    with meter.phase("log"):
        logs.write_rollouts(iteration, records, fingerprints)

    for warning in credit.diagnose(result.diagnostics):
        display.warn(f"iteration {iteration}: {warning}")
    for record in records:
        if "error" in record:
            display.warn(f"an episode is left out as an error: {record['error']}")
    if learnt["train/skipped_updates"]:
        display.warn(f"iteration {iteration}: a gradient was not finite, so it was not applied")
    return played | credited | learnt


def _initial_model(plan: assembly.Plan, pool: envs.Pool, workdir: Workdir) -> Path:
    """The folder of the untrained policy, checked with the tasks against what the run began on."""
    if plan.config.model.path is not None:
        folder = weights.locate(plan.config.model.path)
    else:
        folder = workdir.initial_model
        if not workdir.has_results:
            assembly.make_scratch_model(plan, pool, folder)
    hashes = {
        "model files": assembly.model_hash(folder),
        "training tasks": data_hash(plan.train_tasks),
        "evaluation tasks": data_hash(plan.eval_tasks),
    }
    workdir.record(plan.config, hashes)
    return folder
