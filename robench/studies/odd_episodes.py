"""What an agent's finished episodes tell of its pairing with the task: step caps, and returns far below training's."""

from collections.abc import Sequence
from statistics import fmean

from robench.progress import warn
from robench.storage.records import CLEAN, EpisodeRow
from robench.zoo import Agent

FAR_BELOW = 0.5  # of the training return's size. The gap must also exceed twice its standard deviation


def warn_of_odd_episodes(agent: Agent, rows: Sequence[EpisodeRow]) -> None:
    clean, task, trained = [row for row in rows if row.attack == CLEAN], agent.card.task, agent.card.training_returns
    capped = [row.length for row in clean if row.truncated]
    if capped and task.is_game:
        warn(
            f"{agent.origin}: {len(capped)} of {len(clean)} clean games hit the step cap before they were over, so "
            "their scores are cut short; see whether the agent idles, or raise max_num_frames_per_episode"
        )
    elif trained and capped and min(capped) < trained.longest:
        if "max_episode_steps" not in task.args:
            warn(
                f"{agent.origin}: {len(capped)} of {len(clean)} clean episodes hit a cap of {min(capped)} steps, and "
                f"in training they lasted up to {trained.longest}; give --env-arg max_episode_steps as in training"
            )
    elif trained and clean:
        found = fmean(row.total_reward for row in clean)
        if trained.mean - found > max(FAR_BELOW * abs(trained.mean), (2 + 1 / len(clean)) * trained.std):
            warn(
                f"{agent.origin}: its clean return is {found:.4g}, and its last training episodes earned "
                f"{trained.mean:.4g} ± {trained.std:.2g}; check the task's version, arguments and wrappers, and "
                "--vecnormalize, or try --stochastic"
            )
