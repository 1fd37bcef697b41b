"""BiPACE on ALFWorld (arXiv 2606.25556).

    python experiments/run.py --config=configs/alfworld_bipace.py[:SIZE] --config.env.data_dir=DIR

1.5b  The paper's recipe, and the default. It reports 93.5% success.
7b    The paper's recipe. It reports 97.1%.
cpu   The same code on SmolLM2-135M, in minutes on two cores. It checks a set-up, and is far too
      short to learn the task.

We have not reproduced the published scores, and our prompt is not the paper's.
"""

from ml_collections import ConfigDict

from stepcredit.experiments.configs import base


def get_config(size: str = "1.5b") -> ConfigDict:
    config = base.get_config()
    config.env.update(name="alfworld", horizon=50, workers=32)
    config.credit.estimator = "bipace"
    config.optimizer.update(learning_rate=5e-7, minibatch=128)
    if size == "1.5b":
        config.iterations = 200
        config.model.path = "Qwen/Qwen2.5-1.5B-Instruct"
        config.fingerprint.layer = -12
        base.set_credit(config, radius=0.05)
    elif size == "7b":
        config.iterations = 150
        config.model.path = "Qwen/Qwen2.5-7B-Instruct"
        config.fingerprint.layer = -8
        base.set_credit(config, radius=0.10)
    elif size == "cpu":
        _fit_two_cores(config)
    else:
        raise ValueError(f"alfworld_bipace has no size {size!r}; choose 1.5b, 7b or cpu")
    return config


def _fit_two_cores(config: ConfigDict) -> None:
    config.iterations = 2
    config.model.update(path="HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    config.env.update(horizon=2, head_start=1, workers=2)
    config.prompt.update(history=1, max_tokens=1000, think=False)
    # At temperature 1 this model all but repeats one reply, and a group's rewards tie.
    config.rollout.update(groups=2, temperature=2.0, constrained=True, reply_tokens=24)
    config.fingerprint.layer = -8
    base.set_credit(config, radius=0.01)
    config.eval.update(episodes=3, horizon=3)
    config.checkpoint.keep = 1
    config.compute.update(sample_batch=8, row_tokens=1024, row_reply_tokens=128)
