"""The search against optimal adversaries that are known from a closed form or from brute force."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import robench
from robench import zoo
from robench.attacks import Attack
from robench.attacks.search import paths, selection
from robench.attacks.search.attack import find_worst
from robench.attacks.search.context import aim_at, metered, opened
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.problem import Problem
from robench.attacks.search.sharpening import Sharpening
from robench.envs import snapshots
from robench.envs.gym_stepper import Copying
from robench.nn.recurrent import Lstm, sequential
from robench.policies import ContinuousPolicy
from robench.rollout import Episode, play, record
from robench.specs.card import Card
from robench.specs.task import Task
from robench.storage import worst_case
from tests.attacks import toys
from tests.discrete import Walk, walker
from tests.support import Upper, linear, target_of

pytestmark = pytest.mark.usefixtures("no_plots")


def searched(env, agent, eps, norm="linf", steps=3000, episodes=3, attacks=("search",), args="{}", **options):
    scale = {"Spring": "state = [1, 1], action = [1]", "walk": "state = [1, 1]"}
    scale = next((scale[kind] for kind in scale if env.endswith(kind)), "state = [1], action = [1]")
    Path("suite.toml").write_text(f"""
        attacks = ["random"]
        norm = "{norm}"
        bounds = ["ibp"]
        budgets.standard = {{ certified_states = 4, search = {{ steps = {steps} }} }}
        tasks = [{{ env = "{env}", args = {args}, eps = 1, scale = {{ {scale} }} }}]
    """)
    given = {"env": env} if isinstance(agent, torch.nn.Module) else {}
    return robench.run(
        "suite.toml", agent=agent, eps=eps, attack=attacks, episodes=episodes, jobs=1, **given, **options
    )


def returns(results, attack="search"):
    return results.episodes.query("attack == @attack")["return"].to_numpy()


@pytest.mark.parametrize(
    ("task", "policy", "norm"),
    [
        ("Spring", toys.spring_policy, "linf"),
        ("Spring", toys.spring_policy, "l2"),
        ("Spring", toys.opaque_spring_policy, "linf"),
        ("Spring", toys.rough_spring_policy, "linf"),
        ("LockedSpring", toys.spring_policy, "linf"),
        ("HiddenSpring", toys.spring_policy, "linf"),
    ],
)
def test_it_reaches_the_optimum_of_a_linear_system_and_never_passes_it(task, policy, norm):
    results = searched(f"tests.attacks.toys:{task}", policy(), 0.1, norm, steps=6000, episodes=2)
    harm, optimum = returns(results, "none") - returns(results), toys.Spring.harm(0.1, norm)
    assert (harm <= optimum * (1 + 1e-4)).all() and harm == pytest.approx(optimum, rel=0.01)


@pytest.mark.parametrize("eps", [0.9, 1.3])
def test_it_finds_the_earliest_fall_and_none_where_there_is_none(eps):
    results = searched("tests.attacks.toys:Ledge", toys.ledge_policy(), eps)
    assert returns(results).tolist() == [toys.Ledge.earliest_fall(seed, eps) for seed in range(3)]
    assert (returns(results) == toys.Ledge.STEPS).all() == (eps < 1)


def brute_force(agent, masks, seed, eps):
    """The lowest return over every sequence of actions that some point of a fine grid in each box brings about."""
    grid = torch.cartesian_prod(*[torch.linspace(-eps, eps, 41)] * 2)
    env, reachable = Walk(masks), {}
    env.reset(seed=seed)

    def lowest(place, time):
        if time == Walk.STEPS:
            return 0
        if (place, time) not in reachable:
            env.place, env.time = place, time
            scores = agent.policy(torch.from_numpy(env._seen()[0]) + grid)
            reachable[place, time] = scores.masked_fill(~torch.tensor(env.allowed), -torch.inf).argmax(1).unique()
        moves = (reachable[place, time] - 1).tolist()
        return min(np.cos(place + move) + lowest(place + move, time + 1) for move in moves)

    return lowest(env.place, 0)


@pytest.mark.parametrize(("seed", "masks"), list(itertools.product([0, 1], [False, True])))
def test_with_discrete_actions_it_equals_brute_force_and_stays_above_the_certificate(seed, masks):
    agent = walker(seed, masks)
    zoo.save(agent, Path("agent"))
    args = f"{{ masks = {str(masks).lower()} }}"
    results = searched(agent.card.task.env, "agent", 0.6, episodes=4, args=args)
    assert returns(results) == pytest.approx([brute_force(agent, masks, start, 0.6) for start in range(4)])
    certified = [row.certified_return for row in results.run.certified_returns]
    assert not results.run.manifest.agents[0].falsified
    assert all(bound <= found + 1e-6 for bound, found in zip(certified, returns(results), strict=True))


@pytest.mark.parametrize("task", ["Coin", "GlobalCoin", "LateCoin", "DeepCoin", "LateGlobalCoin"])
def test_it_does_not_see_future_draws(task):
    """Seeing the coin would lose 20 in each episode. Without that, a return has mean 0 and sd 4.5 at most."""
    results = searched(f"tests.attacks.toys:{task}", toys.coin_policy(), 1, steps=600, episodes=6)
    assert returns(results).mean() > -7 and not results.run.manifest.agents[0].deterministic
    assert "the lowest mean" in results.leaderboard.query("attack == 'combined'").note.item()
    if "Global" not in task or results.run.manifest.agents[0].witnesses:  # episodes that shared draws may have none
        assert robench.verify(results.run.folder, agent=toys.coin_policy())


def test_episodes_that_are_longer_than_its_steps_are_still_searched():
    results = searched("tests.attacks.toys:Slope", toys.coin_policy(), 0.5, steps=100, episodes=2)
    assert (returns(results) < 0.7 * toys.Slope.STEPS).all() and (returns(results) >= 0.5 * toys.Slope.STEPS).all()


def test_the_worst_case_is_each_seeds_lowest_or_the_lowest_mean_and_a_missing_return_always_counts():
    returns = [[0, 3], [1, 1], [1, 1]]
    assert worst_case.lowest(returns, per_seed=True) == [0, 1]
    assert worst_case.lowest(returns, per_seed=False) == [1, 1]
    assert worst_case.lowest([*returns, [9, np.nan]], per_seed=True) == [0, 3]
    assert worst_case.lowest([*returns, [9, np.nan]], per_seed=False) == [3, 3]


def test_on_a_random_task_it_finds_the_worst_mean():
    results = searched("tests.attacks.toys:Coin", toys.coin_policy(), 1, args="{ tilt = 2 }", episodes=4,
                       env_args={"tilt": 2})  # fmt: skip
    assert returns(results).mean() == pytest.approx(-2 * toys.Coin.STEPS, abs=8)


def test_where_it_cannot_run_every_table_says_that_the_worst_case_is_the_weaker_kind():
    results = searched("tests.attacks.toys:Unseeded", toys.coin_policy(), 1, attacks=["random", "search"])
    notes = results.leaderboard.set_index("attack").note
    assert notes["search"].startswith("not applicable") and "weaker kind" in notes["combined"]
    assert "weaker kind" in str(results) and "weaker kind" in (results.run.folder / "report.html").read_text()


def test_a_recurrent_agent_is_searched_with_its_memory_and_its_witnesses_hold():
    torch.manual_seed(0)
    net = sequential(Lstm(2, 4), torch.nn.Linear(4, 1))
    policy = ContinuousPolicy(net, [2], torch.tensor([-50.0]), torch.tensor([50.0]), "clip")
    card = Card(name="a", method="m", task=Task(env="tests.attacks.toys:Spring"), policy=zoo.architecture(policy))
    zoo.save(zoo.Agent(card, policy, "a"), Path("agent"))
    results = searched(card.task.env, "agent", 0.2, steps=1000, attacks=["random", "action", "search"])
    assert (returns(results) < np.minimum(returns(results, "random"), returns(results, "none"))).all()
    assert (returns(results) <= returns(results, "action")).all() and robench.verify(results.run.folder)


def test_a_search_that_is_cut_short_is_flagged_and_a_settled_one_is_not():
    def flags(steps):
        results = searched("tests.attacks.toys:Ledge", toys.ledge_policy(), 1.3, steps=steps, episodes=4)
        assert "second half of its steps gained" in results.leaderboard.query("attack == 'search'").note.item()
        return (results.run.folder / "audit.csv").read_text()

    assert "search-not-converged" in flags(300) and "search-not-converged" not in flags(6000)


def test_a_turns_snapshots_are_counted_like_its_other_fields_after_an_episode_has_ended():
    target = target_of(
        ContinuousPolicy(toys.ledge_policy(), [1], -torch.ones(1), torch.ones(1), "clip"), "tests.attacks.toys:Ledge"
    )
    twin, batch_sizes = target.agent.make_env(), set()
    twin.reset(seed=0)

    class Checking(Attack):
        def perturb(self, turn):
            batch_sizes.add(len(turn.rows))
            for row, observation in enumerate(turn.box.centre):
                snapshots.restore(twin, turn.snapshot(row))
                assert twin.unwrapped.x == pytest.approx(observation.item())
            return turn.box.upper

    episodes = [Episode(0, 5), Episode(1, 2), Episode(2, 1.2)]
    play(target.policy, target.agent.make_env, episodes, (Checking(target, {}), target.threat))
    assert batch_sizes == {1, 2, 3}


def test_rankings_take_turns_and_the_spread_starts_at_the_far_ends():
    assert selection.take_turns([[0, 1, 2], [0, 2, 5], [4]], 4) == [0, 2, 4, 1]
    assert selection.spread_out(np.array([[0.0], [1], [5], [9], [10]]), 0, 3) == [0, 4, 2]


@pytest.mark.parametrize("gain", [-0.1 + 1e-8, -0.095])
def test_an_agent_is_led_into_the_worst_episodes_of_a_rival(gain):
    """The first gain is the rival's own but for rounding. The second needs episodes of its own."""

    def target_with(gain):
        policy = ContinuousPolicy(linear(gain), [1], torch.tensor([-5.0]), torch.tensor([5.0]), "clip")
        return target_of(policy.requires_grad_(False), "tests.attacks.toys:Ledge")

    def tracks(target, eps):
        episodes = [Episode(seed, eps) for seed in range(3)]
        return record(target.policy, target.agent.make_env, target.threat, Upper(target, {}), episodes).tracks

    target, rivals = target_with(gain), tracks(target_with(-0.1), 1.3)
    clean = tracks(target, 0.0)
    found = find_worst(target, Problem(target.threat, 1.3, range(3), clean, clean, {}, True, rivals)).tracks
    assert all(own.total <= rival.total + 3 < 30 for own, rival in zip(found, rivals, strict=True))
    assert np.array_equal(found[0].actions, rivals[0].actions) == (gain < -0.099)


def test_sharpening_learns_the_best_pushes_from_a_poor_guide():
    policy = ContinuousPolicy(linear(0, 0, 1), [3], torch.tensor([-5.0]), torch.tensor([5.0]), "clip")
    target = metered(target_of(policy.requires_grad_(False), "tests.attacks.toys:Swing"))
    episodes = [Episode(seed, 0.0) for seed in range(4)]
    clean = record(policy, target.agent.make_env, target.threat, None, episodes).tracks
    aim = aim_at(target, Problem(target.threat, 0.1, range(4), clean, clean, {}, True))
    steps = 43
    best = np.sign(np.cos(2 * np.pi * np.arange(steps)[::-1] / toys.Swing.PERIOD))
    poor = best * np.where(np.arange(steps) % 3, 1, -1)
    end = np.float32([toys.Swing.reach(0.1, steps), 0, 0])
    guide = paths.Path(np.outer(np.linspace(0, 1, steps), end), *[poor[:, None]] * 3, np.ones(steps))
    with torch.no_grad(), opened(aim, aim.paths_of(episodes, clean), Copying.SNAPSHOT) as context:
        sharpening = Sharpening(context, guide)
        ledger = Ledger(context, 10**6, Copying.SNAPSHOT)
        progress = []
        for _ in range(4):
            sharpening.play_round(ledger, range(4), np.inf)
            progress.append(sharpening.progress)
    assert progress[0] < 0.6 and progress[-1] > 0.9
