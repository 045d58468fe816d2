"""Measure the success rate of the current policy, frozen, on separate envs.

A training episode spans many updates, so it measures no single policy: updates move the agent out of loops in which a
frozen policy would stay, and the episodes that have ended precede the latest update.
"""

import copy
import math
import time
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tire_torchrl.agents.agent57.recurrent_q import Agent57Policy
from tire_torchrl.agents.q_network import EVALUATION_EPSILON, QAgent
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.envs.seeds import derive_frozen_evaluation_seed, isolate_global_rng
from tire_torchrl.evaluation.episode_sampler import EpisodeSampler
from tire_torchrl.evaluation.single_episode import STEP_LIMIT
from tire_torchrl.evaluation.trained_policy import set_deterministic
from tire_torchrl.training.evaluation_schedule import EvaluationSchedule
from tire_torchrl.training.results import RunResults

MIN_EPISODE_COUNT = 32
MIN_FINAL_STEP = 1000  # A shorter run only checks a setup, and an evaluation would multiply its duration.
MIN_STEP_LIMIT = 1000  # for a task without a time limit
RETURN_Z_SCORE = 3.0


class FrozenEvaluator:
    """Evaluates a copy of `agent` when the schedule is due, and stores the result in `results.progress`.

    Args:
        results: The run's results.
        agent: The policy that is being trained.
        training_env: The training env, which is not stepped.
        make_env: `make_env` with the run's task and options. It is called at the first evaluation.
    """

    def __init__(
        self, results: RunResults, agent: nn.Module, training_env: BatchedEnv, make_env: Callable[..., BatchedEnv]
    ) -> None:
        self.results = results
        self.config = results.config
        self.progress = results.progress
        self.agent = agent
        self.device = training_env.device
        self.make_env = make_env
        self.max_episode_count = results.stats.window
        # The engine's time per step hardly depends on its env count, but each single env costs time and memory.
        is_engine = training_env.exact_resume
        env_count = self.max_episode_count if is_engine else min(self.config.num_envs, MIN_EPISODE_COUNT)
        tasks = self.config.get_tasks()
        self.env_count = math.ceil(env_count / len(tasks)) * len(tasks)
        self.has_time_limit = all(task.descriptor.is_grid_world or task.spec.max_episode_steps for task in tasks)
        self._sampler: EpisodeSampler | None = None

    def evaluate_if_due(self, batch: TensorDictBase, is_last_batch: bool) -> float | None:
        """Call this after the updates on `batch`. Return the duration in seconds, or None without an evaluation."""
        results, progress = self.results, self.progress
        if not self.config.frozen_evaluation or results.stats.success is None:
            return None
        schedule = EvaluationSchedule(**progress.evaluation_schedule)
        if schedule.step == 0:
            schedule.episode_count += int(batch["next", "done"].sum())
        training_score = results.stats.summary()["success_rate" if results.has_success_rate else "return"]
        schedule.update_baseline(0.0 if results.has_success_rate else training_score)
        is_decisive = progress.solved_at_step is None or self.config.stop_at_success is not None
        distance = schedule.compute_distance(results.target_score, training_score) if is_decisive else None
        is_due = schedule.is_due(progress.step, distance)
        seconds = None
        if is_due or (is_last_batch and (schedule.step > 0 or progress.step >= MIN_FINAL_STEP)):
            start_time = time.perf_counter()
            cost = self._evaluate(is_decisive, requires_all_episodes=is_last_batch and results.has_success_rate)
            seconds = time.perf_counter() - start_time
            progress.seconds += seconds
            if is_due:  # Otherwise, extending the run would shift its schedule.
                schedule.step = progress.step
                schedule.cost = cost
                schedule.score = results.get_frozen_score()
                schedule.update_baseline(schedule.score)
        progress.evaluation_schedule = vars(schedule)
        return seconds

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.base_env.close()

    def _evaluate(self, is_decisive: bool, requires_all_episodes: bool) -> int:
        """Set the frozen metrics of `progress`, and return the number of env steps."""
        policy = copy_for_evaluation(self.agent)
        sampler = self._sampler = self._sampler or self._make_sampler()
        step = self.progress.step
        max_steps = STEP_LIMIT if self.has_time_limit else min(max(step // self.env_count, MIN_STEP_LIMIT), STEP_LIMIT)
        uses_info = self.results.stats.success == "info"
        returns = successes = torch.zeros(0, dtype=torch.float64, device=self.device)
        sampler.step_count = 0
        with isolate_global_rng(step % 2**32, self.device), set_deterministic(False), torch.inference_mode():
            while len(returns) < self.max_episode_count:
                seed = derive_frozen_evaluation_seed(self.config.seed) + len(returns)
                episodes = sampler.sample(policy, seed, max_steps, uses_info)
                if max_steps < STEP_LIMIT and not episodes.is_done.all():  # The outcome of some episodes is unknown.
                    returns = successes = returns[:0]
                    break
                returns = torch.cat([returns, episodes.returns])
                successes = torch.cat([successes, episodes.successes])
                may_end = len(returns) >= MIN_EPISODE_COUNT and not requires_all_episodes
                if may_end and not (is_decisive and self._requires_confirmation(returns, successes)):
                    break
        self.progress.frozen_step = step
        self.progress.frozen_metrics = {
            "success_rate": successes.mean().item() if len(returns) else None,
            "frozen/return": returns.mean().item() if len(returns) else None,
            "frozen/episodes": len(returns),
        }
        return sampler.step_count

    def _requires_confirmation(self, returns: Tensor, successes: Tensor) -> bool:
        """Whether the episodes so far reach the target, but possibly through sampling error."""
        target = self.results.target_score
        if self.results.has_success_rate:
            return successes.mean().item() >= target
        return 0 <= returns.mean().item() - target < RETURN_Z_SCORE * returns.std().item() / len(returns) ** 0.5

    def _make_sampler(self) -> EpisodeSampler:
        seed = derive_frozen_evaluation_seed(self.config.seed)
        with isolate_global_rng(device=self.device):
            env = self.make_env(num_envs=self.env_count, seed=seed, device=self.device, terminals=True, levels=1)
            return EpisodeSampler(env, self.agent.add_env_transforms(env))  # type: ignore[operator]


def copy_for_evaluation(agent: nn.Module) -> nn.Module:
    """Return a copy of `agent` with the exploration settings of `tire evaluate`."""
    policy = copy.deepcopy(agent).requires_grad_(False).eval()
    if isinstance(policy, QAgent):
        policy.set_epsilon(EVALUATION_EPSILON)
    if isinstance(policy, Agent57Policy):
        policy.select_best_policy()
    return policy
