"""Cases small enough to work on paper."""

import functools

import chex
import jax.numpy as jnp
import numpy as np
import pytest

from stepcredit import credit
from tests.credit.batches import episode

close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-5)

# From state a, two episodes go left, and win in two steps and in one. Two go right, and lose.
# With gamma = 0.5 the returns at a are 4, 8, 0, 0, and at b they are 8, 0.
FORK = [
    *episode(0, "ab", [0, 8], action="lx", response_tokens=[2, 4], info_gain=[1.0, None]),
    *episode(1, "a", [8], action="l", response_tokens=[8]),
    *episode(2, "ab", [0, 0], action="ry", info_gain=[-1.0, None], value=[1.0, 2.0]),
    *episode(3, "a", [0], action="r"),
]
WON = np.array([1, 1, 1, -1, -1, -1])  # The episode term is 4·WON, or √(5/6)·WON over steps.
MEAN = {"normalize": "mean", "gamma": 0.5}


class SetsTest(chex.TestCase):
    X = np.array([1.0, 2.0, 6.0, 5.0, 7.0, 7.0], np.float32)
    WITHIN = np.array([0, 0, 0, 3, 4, 4])

    @chex.all_variants(with_pmap=False)
    def test_statistics(self):
        close(self.variant(credit.set_sum)(self.X, self.WITHIN), [9, 9, 9, 5, 14, 14])
        close(self.variant(credit.set_size)(self.WITHIN), [3, 3, 3, 1, 2, 2])
        close(self.variant(credit.set_max)(self.X, self.WITHIN), [6, 6, 6, 5, 7, 7])
        close(self.variant(credit.set_mean)(self.X, self.WITHIN), [3, 3, 3, 5, 7, 7])
        close(self.variant(credit.set_variance)(self.X, self.WITHIN), [14 / 3] * 3 + [0] * 3)

    @chex.variants(with_jit=True, without_jit=True)
    def test_relative(self):
        relative = self.variant(credit.relative)
        close(relative(self.X, self.WITHIN), np.array([-2, -1, 3, 0, 0, 0]) / 7**0.5)
        # Only 1 and 2 are samples of the first set, and 6 is measured against them.
        close(relative(self.X, self.WITHIN, self.X < 3), np.array([-1, 1, 9, 0, 0, 0]) / 2**0.5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_subdivide_names_sets_by_their_first_steps(self):
        by = jnp.array([-7, 2**31 - 1, -7, -7, 0, 0])
        assert self.variant(credit.subdivide)(self.WITHIN, by).tolist() == [0, 1, 0, 3, 4, 4]

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_penalty_touches_its_own_step_only(self):
        steps = episode(0, "abc", [1, 0, 8], valid=[True, False, True]) + episode(1, "a", [5])
        rollouts = credit.Rollouts.from_steps(steps)
        returns = self.variant(credit.discounted_returns)(rollouts, 0.5, 0.1)
        close(rollouts.in_input_order(returns), [3, 3.9, 8, 5])


class EstimatorsTest(chex.TestCase):
    def run_on_fork(self, estimator, **options):
        rollouts = credit.Rollouts.from_steps(FORK, estimator.needs())
        result = self.variant(functools.partial(estimator, **options))(rollouts)
        return rollouts.in_input_order(result.advantage), rollouts.in_input_order(result.clip_scale)

    @chex.variants(with_jit=True, without_jit=True)
    def test_gigpo(self):
        close(self.run_on_fork(credit.gigpo, **MEAN)[0], 4 * WON + [1, 4, 5, -3, -4, -3])

    @chex.variants(with_jit=True, without_jit=True)
    def test_bipace(self):
        # At a, left averages 6 and right 0, against 3 for the state.
        close(self.run_on_fork(credit.bipace, **MEAN)[0], 4 * WON + [3, 4, 3, -3, -4, -3])

    @chex.variants(with_jit=True, without_jit=True)
    def test_adastep(self):
        # At a, the variance is 11, and 2 remains within actions. No action repeats at b.
        w = 9 / 11
        advantage, _ = self.run_on_fork(credit.adastep, repeats="any", fallback=0.25, **MEAN)
        close(advantage, 4 * WON + [w, 1, 5 * w, -3 * w, -1, -3 * w])

    @chex.variants(with_jit=True, without_jit=True)
    def test_gated_bepo(self):
        # V(b) = 4 and V(a) = (2 + 8 + 2 + 0) / 4 = 3, so δ = -1, 4, 5, -1, -4, -3, and F adds a
        # quarter of the next δ. Only a has four visits and three successors.
        gate = {"min_visits": 4, "min_successors": 3, "eta_min": 0.25, "step_weight": 1.0}
        advantage, _ = self.run_on_fork(credit.gated_bepo, lam=0.5, **gate, **MEAN)
        close(advantage, [1 + 0, 4, 1 + 5, -1 - 2, -4, -1 - 3])

    @chex.variants(with_jit=True, without_jit=True)
    def test_planpo(self):
        # P/T is 4, 8, 0, 0. Among the successful steps, P/L is 4, 2, 1.
        step = np.array([5 / 3, -1 / 3, -4 / 3, 0, 0, 0])
        advantage, _ = self.run_on_fork(credit.planpo, normalize="mean")
        close(advantage, [1, 1, 5, -3, -3, -3] + 0.1 * step)

    @chex.variants(with_jit=True, without_jit=True)
    def test_a2tgpo(self):
        gain = np.array([1, 0, 0, -1, 0, 0])
        advantage, clip_scale = self.run_on_fork(credit.a2tgpo)
        close(advantage, WON + 0.3 * gain)
        close(clip_scale, 1 + 0.3 * (2 / (1 + np.exp(-gain)) - 1))

    @chex.variants(with_jit=True, without_jit=True)
    def test_ppo(self):
        # δ = 0, 8, 8, 0, -2, 0, and GAE adds a quarter of the next δ.
        gae = np.array([2, 8, 8, -0.5, -2, 0])
        advantage, clip_scale = self.run_on_fork(credit.ppo, gamma=0.5, lam=0.5)
        close(advantage, (gae - gae.mean()) / gae.std(ddof=1))
        close(clip_scale, 1)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("grpo", {}, 0.75**0.5 * WON),
        ("rloo", {}, 16 / 3 * WON),
        ("igpo", {"gamma": 0.5}, [1.5, 1, 1, -1.5, -1, -1]),
        ("gagpo", {"gamma": 0.5, "lam": 0.5}, np.array([0, 4, 5, -2, -4, -3]) / (70 / 6) ** 0.5),
        # The steps lead to distances 1, 0, 0, 1, 2, 2: a dead end is one further than a and b.
        ("graphgpo", MEAN, 4 * WON + [-0.625, 3.75, 4.375, -0.625, -3.75, -3.125]),
        ("ppo", {"gamma": 0.5, "lam": 0.5, "whiten": False}, [2, 8, 8, -0.5, -2, 0]),
        ("planpo", {"normalize": "mean", "alpha": 0}, [1, 1, 5, -3, -3, -3]),
        (
            "planpo",
            {"normalize": "mean", "alpha": 3, "episode_weight": 0},
            [5, -1, -4, 0, 0, 0],
        ),
        (
            "planpo",
            {"normalize": "mean", "alpha": 6, "episode_weight": 0, "successes_only": False},
            [17, 5, -1, -7, -7, -7],
        ),
    ],
)
def test_on_the_fork(name, options, expected):
    close(credit.advantages(name, FORK, **options), expected)


def test_ppo_gives_the_critic_its_target_without_the_penalty():
    steps = [step | {"valid": row != 1} for row, step in enumerate(FORK)]
    result = credit.estimate("ppo", steps, gamma=0.5, lam=0.5, whiten=False, invalid_penalty=1)
    close(result.parts["return"], [2, 8, 8, 0.5, 0, 0])
    close(result.advantage, [2, 7, 8, -0.5, -2, 0])


def test_planpo_penalises_an_episode_by_its_share_of_invalid_steps():
    steps = episode(0, "ab", [0, 8], valid=[False, True]) + episode(1, "ab", [0, 8])
    advantage = credit.advantages("planpo", steps, normalize="mean", invalid_penalty=0.4)
    close(advantage, [-0.1, -0.1, 0.1, 0.1])


def test_hgpo_weighs_longer_histories_more():
    # At c, the returns are 6, 0, 0. The two episodes that came through a form level 2.
    steps = episode(0, "ac", [0, 6]) + episode(1, "ac", [0, 0]) + episode(2, "bc", [0, 0])
    result = credit.estimate("hgpo", steps, normalize="mean", history=4, gamma=1)
    close(result.advantage[1::2], [(2 * 4 + 3 * 3) / 5, (2 * -2 + 3 * -3) / 5, -2])
    close(result.parts["levels"], [1, 2, 1, 2, 0, 1])


def test_adastep_falls_back_on_the_mean_of_sets_not_of_steps():
    # The action explains nothing in this group's one set of six steps.
    other = [episode(i, "a", [i % 3], action="lr"[i // 3], group="u")[0] for i in range(6)]
    result = credit.estimate("adastep", FORK + other, fallback="mean", gamma=0.5)
    close(result.parts["weight"], np.array([9, 4.5, 9, 9, 4.5, 9] + [0] * 6) / 11)
    assert result.diagnostics["estimated_sets"] == 2
    close(credit.estimate("adastep", FORK[:3], fallback="mean").parts["weight"], 1)


def test_gated_bepo_ablations():
    # At a, two of four steps lead to b, one to success and one to failure.
    result = credit.estimate("gated_bepo", FORK, gate="continuous", backup="max", gamma=0.5)
    rho = np.array([5 / 8, 1 / 2, 5 / 8, 5 / 8, 1 / 2, 5 / 8])
    close(result.parts["gate"], rho)
    close(result.parts["value"], 8)
    close(result.advantage, (1 - rho / 2) * (5 / 6) ** 0.5 * WON + 1.5 * rho * result.parts["step"])


def test_softmax_backup():
    rollouts = credit.Rollouts.from_steps(FORK, ["observation"])
    values, _ = credit.solve_values(
        rollouts, rollouts.state, 0.5, backup="softmax", temperature=4.0
    )
    b = 4 * np.log(np.mean(np.exp(np.array([8, 0]) / 4)))
    a = 4 * np.log(np.mean(np.exp(np.array([b / 2, 8, b / 2, 0]) / 4)))
    close(values[:2], [a, b])


def test_a2tgpo_counts_gains_not_steps():
    steps = episode(0, "abc", [0] * 3, info_gain=[None, 3.0, 4.0])
    steps += episode(1, "abc", [0] * 3, info_gain=[1.0, 0.0, None])
    root = 2**0.5
    close(credit.advantages("a2tgpo", steps, alpha=1), [root, root, 1, -root, -1, 0])
    # Pooled, the gains have mean 2 and variance 2.5.
    ablated = credit.estimate("a2tgpo", steps, alpha=1, pool="group", rescale=False, beta=0)
    close(ablated.advantage, np.array([3, 3, 2, -3, -2, 0]) / 2.5**0.5)
    close(ablated.clip_scale, 1)


def test_graphgpo_follows_a_cut_off_episode_to_where_it_stood():
    steps = episode(0, "abc", [0, 0, 1]) + episode(1, "a", [0]) + episode(2, "a", [0])
    steps += episode(0, "z", [0], group="u")
    steps[3]["next_observation"], steps[4]["next_observation"] = "c", "z"
    close(credit.estimate("graphgpo", steps).parts["distance"], [2, 1, 0, 1, 3, 1])
