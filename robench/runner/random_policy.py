"""A random policy's return, which tells whether an agent has learned anything."""

from statistics import fmean

from robench.attacks import Target
from robench.envs import random_action
from robench.rollout import HIDDEN_SEEDS, MAX_EPISODE_STEPS
from robench.runner.execution.jobs import Chain
from robench.runner.plan import Plan

MOST_EPISODES = 100  # it plays until it reaches either
MOST_STEPS = 10_000


def random_level(plan: Plan) -> Chain[float]:
    """Give its mean return: the suite's figure for the task, or else one that is measured."""
    if plan.threat.span:
        return plan.threat.span[0]
    (mean,) = yield [plan.job("a random policy", float, _mean_return, (), None)]
    return float(mean)


def _mean_return(target: Target, device: str) -> float:
    totals: list[float] = []
    steps = 0
    with target.agent.make_env() as env:
        env.action_space.seed(0)
        while len(totals) < MOST_EPISODES and steps < MOST_STEPS:
            _, info = env.reset(seed=HIDDEN_SEEDS + len(totals))
            total = 0.0
            for _ in range(MAX_EPISODE_STEPS):
                _, reward, terminated, truncated, info = env.step(random_action(env, info))
                total += float(reward)
                steps += 1
                if terminated or truncated:
                    break
            totals.append(total)
    return fmean(totals)
