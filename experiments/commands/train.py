"""Trains a policy. Run the same command again to resume from its last checkpoint."""

import argparse

from stepcredit.experiments.runtime import compilation, hosts, preemption
from stepcredit.experiments.settings import identity, loading
from stepcredit.experiments.storage.workdir import Workdir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:SIZE]",
        help="such as configs/quickstart.py; change any key with --config.KEY=VALUE",
    )
    parser.add_argument(
        "--workdir", metavar="DIR", help="default: under runs/, named after the config"
    )
    hosts.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = loading.read_config(args.config)
    changed = loading.override(config, args.overrides)
    workdir = Workdir(args.workdir or identity.default_workdir(args.config, changed))

    from stepcredit.experiments.training import loop  # Slow, so a mistyped key is told first.

    hosts.connect(args)
    compilation.use_persistent_cache()
    try:
        loop.train(config, workdir)
    except preemption.PreemptedError:
        raise SystemExit(preemption.EXIT_STATUS) from None
