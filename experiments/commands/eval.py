"""Evaluates a run's last checkpoint, or a config's untrained policy. Prints one line of JSON."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from stepcredit import models
from stepcredit.experiments.settings import loading
from stepcredit.experiments.storage.checkpoints import Checkpoints
from stepcredit.experiments.storage.logs import json_line
from stepcredit.experiments.storage.workdir import Workdir
from stepcredit.experiments.training import assembly, display, evaluation
from stepcredit.models import weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--workdir", metavar="DIR", help="a run to evaluate")
    source.add_argument("--config", metavar="FILE[:SIZE]", help="a config to evaluate untrained")
    parser.epilog = "Change any key with --config.KEY=VALUE, such as --config.eval.episodes=64."


def run(args: argparse.Namespace) -> None:
    workdir = Workdir(args.workdir) if args.workdir else None
    if workdir:
        config = workdir.stored_config()
        config.mesh.update(fsdp=None, tensor=1)  # It may have trained on other devices.
    else:
        config = loading.read_config(args.config)
    loading.override(config, args.overrides)
    metrics = _evaluate(config, workdir)
    print(display.describe_evaluation(metrics), file=sys.stderr)
    sys.stdout.write(json_line(metrics).decode())


def _evaluate(config: ConfigDict, workdir: Workdir | None) -> dict[str, Any]:
    plan = assembly.plan(config)
    with contextlib.ExitStack() as stack:
        if workdir:
            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(workdir.checkpoints)))
            if not checkpoints.latest:
                raise ValueError(f"{workdir.path} has no checkpoint yet")
        pool = stack.enter_context(assembly.open_pool(config, log=None))
        if config.model.path is not None:
            folder = weights.locate(config.model.path)
        elif workdir:
            folder = workdir.initial_model
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            assembly.make_scratch_model(plan, pool, folder)

        arena, iteration = assembly.make_arena(plan, pool, folder), 0
        model = models.load(folder, mesh=plan.mesh)
        if workdir:
            workdir.check_hashes({"model files": assembly.model_hash(folder)})
            model, iteration = (
                checkpoints.restore({"weights": model})["weights"],
                checkpoints.latest,
            )
        model = model.astype(config.model.dtype)
        _, metrics = evaluation.evaluate(arena, model, plan.eval_tasks, config)
    return {"iteration": iteration, **metrics}
