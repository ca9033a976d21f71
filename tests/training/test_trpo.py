import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch

from robench import envs, rollout
from robench.learning import advantages
from robench.learning.distributions import Categorical, Gaussian
from robench.nn.natural import Scores, TanhNetwork, conjugate_gradient
from robench.specs.trpo import Poison, Sever, TRPORecipe
from robench.training.trpo import TRPO
from robench.training.trpo import update as trpo_update
from robench.training.trpo.poison import poisoned
from robench.training.trpo.sever import outlier_scores, sever
from tests.support import TRACK, Track


def trainer(batches=0, **settings):
    recipe = TRPORecipe.model_validate({"trainer": "trpo", "env": TRACK, "batch_size": 500, "hidden": [16]} | settings)
    made = TRPO(recipe, torch.device("cpu"), None)
    for _ in range(batches):
        made.advance()
    return made


def torch_distribution(distribution, outputs):
    if isinstance(distribution, Categorical):
        return torch.distributions.Categorical(logits=outputs)
    mean, log_std = outputs.chunk(2, 1) if distribution.fixed is None else (outputs, torch.tensor(distribution.fixed))
    return torch.distributions.Independent(torch.distributions.Normal(mean, log_std.exp()), 1)


@pytest.mark.parametrize(("distribution", "free"), [(Gaussian(-0.5), 0), (Gaussian(None), 3), (Categorical(), 0)])
def test_per_sample_gradients_and_the_fisher_matrix_equal_autograds(distribution, free):
    torch.manual_seed(0)
    network, states = TanhNetwork([2, 4, 3, 3], free), torch.randn(7, 2).double()
    vector = torch.randn_like(network.fresh(torch.Generator())).double()

    def theirs(weights):
        return torch_distribution(distribution, network.forward(weights, states)[-1])

    trace, actions, direction = network.forward(vector, states), theirs(vector).sample(), torch.randn_like(vector)
    rows = torch.autograd.functional.jacobian(lambda weights: theirs(weights).log_prob(actions), vector)
    scores = Scores(network, vector, trace, distribution.score(trace[-1], actions))
    torch.testing.assert_close(torch.stack([scores.weighted(one) for one in torch.eye(7).double()]), rows)
    torch.testing.assert_close(scores.times(direction), rows @ direction)

    def kl(weights):
        return torch.distributions.kl_divergence(theirs(vector), theirs(weights)).sum()

    ours = network.pull(vector, trace, distribution.fisher(trace[-1], network.push(vector, trace, direction)))
    torch.testing.assert_close(ours, torch.autograd.functional.hessian(kl, vector) @ direction, rtol=1e-5, atol=1e-6)
    moved = network.forward(vector + direction, states)[-1]
    assert distribution.kl(trace[-1], moved).sum().item() == pytest.approx(kl(vector + direction).item(), rel=1e-5)


@pytest.mark.parametrize("start", [None, torch.ones(8).double()])
def test_conjugate_gradient_equals_a_direct_solve(start):
    torch.manual_seed(0)
    root, goal = torch.randn(8, 8).double(), torch.randn(8).double()
    matrix = root @ root.T + torch.eye(8)
    found = conjugate_gradient(matrix.mv, goal, 30, start)
    torch.testing.assert_close(found, torch.linalg.solve(matrix, goal), rtol=1e-4, atol=1e-5)


def test_gae_by_hand_with_a_time_limit_a_fall_and_a_cut_batch():
    rewards, values = np.array([1.0, 2, 3, 4, 5]), np.ones(5)
    next_values, stops = np.array([1.0, 10, 1, 0, 6]), np.array([0, 1, 0, 1, 1], bool)
    # The TD errors at gamma 0.5 are 0.5, 6 (time limit), 2.5, 3 (fall) and 7 (cut). Each passes back 0.5 × 0.5.
    assert advantages.gae(rewards, values, next_values, stops, 0.5, 0.5).tolist() == [2, 6, 3.25, 3, 7]


def test_hubers_fit_solves_its_equations_and_ignores_outliers():
    values = np.random.default_rng(0).normal(3, 2, 20_000)
    assert advantages.huber(values) == pytest.approx((3, 2), abs=0.05)
    values[:200] = -1e6
    location, scale = advantages.huber(values)
    clipped = ((values - location) / scale).clip(-1.5, 1.5)
    assert (location, scale) == pytest.approx((3, 2), abs=0.1)
    expected = scipy.stats.norm.expect(lambda x: min(x * x, 2.25))
    assert (clipped.mean(), clipped.var()) == pytest.approx((0, expected), abs=1e-3)


@pytest.mark.parametrize("settings", [{}, {"learn_std": True, "max_kl": 0.5}, {"env": "CartPole-v1", "sever": {}}])
def test_every_accepted_step_keeps_to_the_kl_limit(settings, monkeypatch):
    measured, stepped = [], trpo_update.Update.stepped

    def watched(update, defended):
        if result := stepped(update, defended):
            outputs = (update.network.forward(vector, update.batch.states)[-1] for vector in (update.vector, result[0]))
            measured.append(
                torch.distributions.kl_divergence(*(torch_distribution(update.distribution, o) for o in outputs)).mean()
            )
        return result

    monkeypatch.setattr(trpo_update.Update, "stepped", watched)
    limit = trainer(8, **settings).recipe.max_kl
    assert len(measured) >= 6 and limit / 4 < max(measured) <= limit * 1.001


class Matrix:
    def __init__(self, rows):
        self.times, self.weighted = rows.mv, rows.T.mv


def planted(rows):
    torch.manual_seed(0)
    gradients = torch.randn(2000, 10)
    targets = gradients[:, 0] + torch.randn(2000)
    gradients[rows, 0], targets[rows] = 1 + torch.rand(len(rows)), -300.0
    return gradients, targets


def test_outlier_scores_equal_those_from_an_svd():
    gradients, residuals = planted(range(20))
    centred = (residuals[:, None] * gradients) - (residuals[:, None] * gradients).mean(0)
    expected = (centred @ torch.linalg.svd(centred, full_matrices=False).Vh[0]).square()
    found = outlier_scores(Matrix(gradients), residuals, torch.ones(2000, dtype=torch.bool))
    torch.testing.assert_close(found[:20], expected[:20], rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("settings", "dropped"), [({}, 40), ({"standout": 1000}, 20), ({"standout": 1000, "neighbours": 5}, 25)]
)
def test_the_filter_drops_planted_outliers(settings, dropped):
    (gradients, targets), segments = planted(range(500, 520)), torch.arange(2000) // 100
    kept, direction = sever(Matrix(gradients), targets, segments, Sever(**settings), damping=0.01)
    assert not kept[500:520].any() and (~kept).sum() == dropped  # neighbours stop at the episode's start
    assert direction[0] == pytest.approx(1, abs=0.15)


def test_the_released_solver_equals_the_same_filter_with_dense_matrices():
    gradients, targets = (part.double() for part in planted(range(500, 520)))
    rows = torch.arange(2000)
    for _ in range(2):
        own, goals = gradients[rows], targets[rows]
        expected = torch.linalg.solve(own.T @ own + 0.1 * torch.eye(10), own.T @ goals / len(rows))
        pulls = own * (own @ expected - goals)[:, None]
        pulls -= pulls.mean(0)
        scores = (pulls @ torch.linalg.svd(pulls, full_matrices=False).Vh[0]).square()
        rows = rows[scores.argsort()[:-10]]
    settings = Sever(solver="released", rounds=2)
    kept, direction = sever(Matrix(gradients), targets, torch.zeros(2000), settings, damping=0.1)
    assert kept.nonzero().flatten().tolist() == sorted(rows.tolist())
    torch.testing.assert_close(direction, expected, rtol=1e-3, atol=1e-7)


def test_the_halving_line_search_takes_a_step_past_the_kl_limit():
    settings = {"learn_std": True, "max_kl": 0.5, "damping": 1e-3, "gamma": 0.0}
    strict, released = (trainer(1, line_search=kind, **settings).metrics()["kl"] for kind in ("kl", "halving"))
    assert strict <= 0.5 < released


def test_the_filter_that_stops_keeps_a_clean_batch_whole():
    gradients, targets = planted([])
    assert sever(Matrix(gradients), targets, torch.zeros(2000), Sever(standout=1000), 0.01).kept.all()


def test_a_trigger_leaves_clean_batches_to_plain_trpo_and_fires_on_poison():
    assert torch.equal(trainer(3, sever={"trigger": 20}).vector, trainer(3).vector)
    assert trainer(1, sever={"trigger": 20}, poison={"fraction": 0.01}).metrics()["caught"] >= 4


def test_each_kind_of_poison():
    rewards, segments = np.full(1000, 2.0), np.arange(1000) // 10

    def poison(gain=None, **settings):
        victim = SimpleNamespace(gain=gain)
        return poisoned(rewards, segments, Poison(fraction=0.1, **settings), np.random.default_rng(0), victim)

    assert poison().rewards.tolist() == [-128] * 100 + [2] * 900
    assert poison(rewards="random").rewards[:100].std() == pytest.approx(64, rel=0.2)
    scattered, episodes = (poison(place=place).rows.reshape(100, 10) for place in ("scattered", "episodes"))
    assert scattered.sum() == 100 and scattered.any(1).sum() > 50
    assert (episodes.any(1) == episodes.all(1)).all() and 40 < episodes.sum() < 200
    assert poison(lambda r: 0 if r.min() < -20 else r.min(), adaptive=True).delta == 8  # the largest that slips by


@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
def test_categorical_trpo_solves_cartpole(solver):
    settings = {"value_solver": solver, "value_steps": 25 if solver == "lbfgs" else 100, "value_lr": 0.02}
    made = trainer(20, env="CartPole-v1", batch_size=2000, envs=4, **settings)
    assert rollout.mean_return(made.policy(), partial(envs.make, made.recipe.task), range(10)) >= 475


def constant():
    env = Track()
    env.step = lambda action: (np.zeros(2, np.float32), 0.0, True, False, {})
    env.reset = lambda **_: (np.zeros(2, np.float32), {})
    return env


def test_constant_advantages_take_no_step():
    made = trainer(env="tests.training.test_trpo:constant", sever={})
    before = made.vector.clone()
    made.advance()
    assert torch.equal(made.vector, before) and made.healthy() and made.metrics()["step_taken"] == 0


def test_a_failed_huber_fit_is_reported_and_survived(monkeypatch, capsys):
    scaled, failed = advantages.standardised(np.array([1.0] * 9 + [11.0]), robust=True)
    assert failed and scaled.tolist() == [0] * 9 + [10]
    monkeypatch.setattr(advantages, "HUBER_STEPS", 0)
    made = trainer(2, scaling="huber")
    assert made.healthy() and made.metrics()["huber_failed"] == 1 and capsys.readouterr().err.count("Huber") == 1


def test_a_failed_line_search_keeps_the_weights(monkeypatch):
    monkeypatch.setattr(trpo_update, "ACCEPTED_SHARE", 1e6)
    assert torch.equal((made := trainer(1)).vector, trainer().vector) and made.metrics()["step_taken"] == 0


@pytest.mark.parametrize("key", ["poison.fraction", "sever.assumed"])
def test_a_fraction_of_a_half_is_refused(key, refused):
    assert "below 0.5" in refused("train", "Hopper-v5/trpo", "--out", "agent", "--set", f"{key}=0.5")


def test_masks_hold_and_a_restored_trainer_goes_on_to_the_same_weights():
    settings = {
        "env": "tests.discrete:Walk",
        "env_args": {"masks": True},
        "sever": {},
        "poison": {"fraction": 0.02, "place": "scattered", "adaptive": True},
    }
    whole, resumed = trainer(1, **settings), trainer(**settings)
    resumed.restore(copy.deepcopy(whole.state()))
    whole.advance(), resumed.advance()
    assert torch.equal(whole.vector, resumed.vector)
