"""Evaluate a trained policy on held-out seeds, in each task's original env."""

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv
from minigrid.core.actions import Actions
from minigrid.core.constants import OBJECT_TO_IDX
from tensordict import TensorDictBase
from torchrl.data import Categorical
from torchrl.envs import EnvBase
from tqdm import tqdm

from tire_torchrl.config.flag_types import JsonObject, Names
from tire_torchrl.envs.atari.ram import POSITION_RAM_ADDRESSES, PositionTracker
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.envs.factory import make_single_envs
from tire_torchrl.envs.minigrid.interactions import InteractionTracker
from tire_torchrl.envs.seeds import TRAINING_SEED_LIMIT
from tire_torchrl.envs.tasks import THESIS_TASKS, Task, find_tasks
from tire_torchrl.errors import check_positive
from tire_torchrl.evaluation.saved_agent import SavedAgent
from tire_torchrl.evaluation.single_episode import STEP_LIMIT, SingleEpisodeWrapper
from tire_torchrl.evaluation.trained_policy import TrainedPolicy, set_deterministic
from tire_torchrl.evaluation.video import make_render_env, record_video
from tire_torchrl.resources import check_allocations, get_memory_limits
from tire_torchrl.storage.run_directory import RunDirectory
from tire_torchrl.transforms.episode_statistics import EpisodeStats, compute_episode_metrics

# Lower bounds on what is stored until the end: an episode's record and actions, and on a grid its visits and sets.
EPISODE_BYTES = 100
GRID_EPISODE_BYTES = 700
# Metric name -> the wrapper attribute that holds a set per episode, whose size is the metric.
INTERACTION_METRICS = {"unique_interactions": "changes", "unique_agent_interactions": "caused"}
INTERACTION_METRICS |= {"unique_cbet_interactions": "posed_changes"}
POSITION_METRICS = {"rooms": "rooms", "positions": "positions"}


@dataclass(frozen=True)
class EvaluateConfig:
    """Evaluate a run's policy on unseen levels, and write the results to evaluation.json in its directory."""

    run: Path
    """The run directory."""
    task: str | None = None
    """A Gymnasium id, A,B,C for several, or `thesis` for the twelve tasks of the time-variant C-BET thesis.
    Default: `thesis` for pre-training on MiniGrid, else the run's task."""
    episodes: int | None = None
    """Episodes of each task. Default: 100 for `thesis`, 200 for other MiniGrid tasks, else 25."""
    random: bool | None = None
    """Also evaluate a random policy on the same levels. Default: for `thesis`."""
    deterministic: bool = False
    """Take greedy actions instead of sampling. Results go to evaluation-deterministic.json, which reports ignore."""
    video: bool = False
    """Also record four episodes of each task in the run's videos/ directory."""
    env_kwargs: JsonObject | None = None
    """Replaces the run's --env-kwargs."""
    wrappers: Names | None = None
    """Replaces the run's --wrappers."""

    @property
    def output_name(self) -> str:
        """The name of the results file without its suffix, and the prefix of the videos."""
        return "evaluation-deterministic" if self.deterministic else "evaluation"


def evaluate(config: EvaluateConfig) -> dict[str, dict[str, Any]]:
    """Return the results for each task, which replace that task's entry in the run's results file."""
    if config.episodes is not None:
        check_positive(episodes=config.episodes)
    directory = RunDirectory(config.run)
    saved = SavedAgent(config.run)
    trained_task = saved.config.get_tasks()[0]
    is_explorer = directory.load_header()["recipe"] == "pretrain" and _has_all_minigrid_actions(trained_task)
    uses_thesis_tasks = config.task == "thesis" or (config.task is None and is_explorer)
    task_ids = THESIS_TASKS if uses_thesis_tasks else config.task or saved.config.task
    env_kwargs = saved.config.env_kwargs if config.env_kwargs is None else config.env_kwargs
    wrappers = saved.config.wrappers if config.wrappers is None else config.wrappers
    tasks = find_tasks(task_ids, env_kwargs, wrappers, trained_task.flatten_observations, trained_task.has_mission)
    episodes = config.episodes or (100 if uses_thesis_tasks else tasks[0].descriptor.evaluation_episode_count)
    with_random = uses_thesis_tasks if config.random is None else config.random
    episode_bytes = GRID_EPISODE_BYTES if tasks[0].descriptor.is_grid_world else EPISODE_BYTES
    check_allocations({f"--episodes {episodes}": episodes * episode_bytes}, get_memory_limits())
    if config.video:  # Fail before any result is written.
        make_render_env(tasks[0]).close()
    file_name = f"{config.output_name}.json"
    results: dict[str, dict[str, Any]] = {}
    for task in tqdm(tasks, unit=" tasks", leave=False):
        results[task.label] = _evaluate_task(saved, task, episodes, with_random, config.deterministic)
        directory.write(file_name, directory.read_if_present(file_name) | results)
        if config.video:
            task_name = re.sub(r"[^\w.=-]+", "-", task.label)[:200]
            path = config.run / "videos" / f"{config.output_name}-{task_name}.gif"
            path.parent.mkdir(exist_ok=True)
            record_video(saved, path, task=task, deterministic=config.deterministic)
    return results


def compute_evaluation_metrics(saved: SavedAgent) -> dict[str, float]:
    """The `evaluation/*` metrics of a row: the scalar results of `evaluate`, averaged over the run's tasks."""
    tasks = saved.config.get_tasks()
    results = [_evaluate_task(saved, task, task.descriptor.evaluation_episode_count) for task in tasks]
    names = [name for name in results[0] if all(isinstance(result.get(name), int | float) for result in results)]
    return {f"evaluation/{name}": statistics.mean(result[name] for result in results) for name in names}


@torch.no_grad()
def _evaluate_task(
    saved: SavedAgent, task: Task, episodes: int, with_random: bool = False, deterministic: bool = False
) -> dict[str, Any]:
    make_task_env = partial(make_single_envs, task, noisy_tv=saved.config.noisy_tv)
    env = make_task_env(min(episodes, task.descriptor.evaluation_env_count))
    kind = saved.config.network.observation_kind
    stats = EpisodeStats(
        env.counted_keys,
        task.success,
        env.batch_size[0],
        first_only=True,
        observation_kind=kind,
        success_key=env.success_key,
    )
    stats.calibrate_coverage(env.observation_spec, make_task_env)
    with torch.random.fork_rng(devices=[]), set_deterministic(deterministic):
        agent = TrainedPolicy(saved, env)
        wrappers = _wrap_envs(env)
        result = _run_episodes(agent.add_env_transforms(env), agent, task, episodes, wrappers, stats)
        result["steps"] = saved.steps
        if with_random:
            result["random"] = _run_episodes(env, env.rand_action, task, episodes, wrappers, stats)
    env.close()
    return result


def _has_all_minigrid_actions(task: Task) -> bool:
    return task.descriptor.is_grid_world and task.make().action_space == gymnasium.spaces.Discrete(len(Actions))


def _wrap_envs(env: BatchedEnv) -> list[SingleEpisodeWrapper]:
    assert isinstance(env.vector, SyncVectorEnv)
    wrappers = []
    for wrapped in env.vector.envs:
        if not (wrapped.spec and wrapped.spec.max_episode_steps):
            wrapped = gymnasium.wrappers.TimeLimit(wrapped, STEP_LIMIT)
        if env.task.game in POSITION_RAM_ADDRESSES:
            wrapped = PositionTracker(wrapped, env.task.game)
        wrappers.append(
            SingleEpisodeWrapper(InteractionTracker(wrapped) if env.task.descriptor.is_grid_world else wrapped)
        )
    env.vector.envs[:] = wrappers
    return wrappers


def _run_episodes(
    env: EnvBase,
    policy: Callable[[TensorDictBase], TensorDictBase],
    task: Task,
    episodes: int,
    wrappers: list[SingleEpisodeWrapper],
    initial_stats: EpisodeStats,
) -> dict[str, Any]:
    """Episode `i` is the first of an env reset with the `i`-th unseen seed, so short episodes get no extra weight."""
    torch.default_generator.manual_seed(0)  # `torch.manual_seed` would also reseed the GPU of a run in progress
    (env_count,), spec = env.batch_size, env.action_spec_unbatched
    records, actions = [], []
    success = task.success
    attributes = INTERACTION_METRICS if task.descriptor.is_grid_world else {}
    attributes = POSITION_METRICS if task.game in POSITION_RAM_ADDRESSES else attributes
    visits, walls = [], []
    episode_sets: dict[str, list[set]] = {name: [] for name in attributes}
    for offset in range(0, episodes, env_count):
        env.set_seed(TRAINING_SEED_LIMIT + offset)
        for wrapper in wrappers:
            wrapper.idle = False
        stats = initial_stats.clone()
        data, is_running = env.reset(), torch.arange(env_count) < episodes - offset
        while not stats.is_window_full:
            step, data = env.step_and_maybe_reset(policy(data))
            stats(step.unsqueeze(1))
            actions.append(step["action"][is_running])
            is_running &= ~step["next", "done"].flatten()
        records.append(stats.window_records[: episodes - offset])
        success = stats.success if stats.is_success_reported else success
        for name, sets in episode_sets.items():
            sets += [wrapper.get_wrapper_attr(attributes[name]) for wrapper in wrappers[: episodes - offset]]
        if task.descriptor.is_grid_world:
            visits += [wrapper.get_wrapper_attr("visits") for wrapper in wrappers[: episodes - offset]]
            grids = [wrapper.get_wrapper_attr("grid") for wrapper in wrappers[: episodes - offset]]
            walls += [(grid.encode()[..., 0] == OBJECT_TO_IDX["wall"]).T for grid in grids]
    result: dict[str, Any] = compute_episode_metrics(torch.cat(records), success)
    if task.game:
        result["human_normalized_score"] = task.compute_human_normalized_score(result["return"])
    for name, sets in episode_sets.items():
        result[name], result[f"{name}_total"] = sum(map(len, sets)) / episodes, len(set().union(*sets))
    if visits:
        result["visits"] = np.sum(visits, 0).tolist()
        result["walls"] = np.mean(walls, 0).tolist()
    if type(spec) is Categorical and not spec.shape:
        all_actions = torch.cat(actions)
        result["action_distribution"] = (all_actions.bincount(minlength=spec.n).double() / len(all_actions)).tolist()
    return result
