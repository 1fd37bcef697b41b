"""GiGPO (arXiv 2505.10978) on search QA.

    python experiments/run.py --config=configs/search_gigpo.py[:SIZE]

The sizes are 4b (the default), 8b, 7b and cpu.
We have no published score for this pairing.
"""

from ml_collections import ConfigDict

from stepcredit.experiments.configs.benchmarks import search


def get_config(size: str = "4b") -> ConfigDict:
    config = search.get_config(size, searches=3)  # Four turns.
    config.credit.estimator = "gigpo"
    config.credit.gigpo.update(similarity=0.9, invalid_penalty=0.01)
    config.eval.temperature = 0.0
    if size != "cpu":
        config.rollout.update(groups=256, group_size=5)
    return config
