"""Episode metrics: the extrinsic return, success rate, length and state coverage."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase

from tire_torchrl.models.observation_format import ObservationKind, infer_spec_format
from tire_torchrl.novelty.calibration import calibrate_transform
from tire_torchrl.novelty.gates import HashGate
from tire_torchrl.novelty.online_calibration import OnlineCalibration
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.transforms.episode_window import (
    COVERAGE,
    LENGTH,
    MIN_EPISODE_COUNT,
    RETURN,
    START_ORDER,
    SUCCESS,
    prune_records,
    select_recent_window,
    select_window,
)
from tire_torchrl.transforms.rollout import Rollout, compute_episode_cumsum
from tire_torchrl.transforms.rollout_transform import RolloutTransform

COVERAGE_CALIBRATION_ENV_COUNT = 4
COVERAGE_CALIBRATION_STEPS = 250
LOWER_BOUND_Z_SCORE = 3.0


class EpisodeStats(RolloutTransform):
    """Averages over a window of recent episodes, which `select_window` samples. It must precede any reward shaping.

    Args:
        in_keys: The observations whose default state hash measures coverage.
        success: "goal" if an episode succeeds by terminating with a positive reward, or "reward" if it succeeds by a
            positive return. A number is a threshold on the mean return, which defines no success rate; nor does None.
        window: The maximum number of episodes to average.
        first_only: The window is each env's first episode, in env order.
        observation_kind: Overrides the inferred kind of the observations.
        success_key: An entry under "next" that is 1 or 0 where the env reports success, and -1 elsewhere. From the
            first report on, `success` is "info": an episode succeeds if the entry is 1 on its last step.
    """

    records: Tensor
    window_records: Tensor
    recent_records: Tensor
    running_return: Tensor
    running_coverage: Tensor
    step_count: Tensor
    is_success_reported: Tensor

    def __init__(
        self,
        in_keys: Sequence[NestedKey],
        success: str | float | None,
        window: int,
        first_only: bool = False,
        observation_kind: ObservationKind = "auto",
        success_key: NestedKey | None = None,
    ) -> None:
        super().__init__(in_keys, [])
        self.default_success = success
        self.success_key = success_key
        self.window = window
        self.first_only = first_only
        self.reward_per_step = torch.zeros(())  # the mean of the latest rollout
        self.gate = HashGate(len(self.in_keys), "fixed-cells")  # the same cells in every run
        self.calibration = OnlineCalibration([observation_kind] * len(self.in_keys))
        self.add_env_state("running_return", dtype=torch.float64)
        self.add_env_state("running_coverage")
        self.add_state("step_count", torch.tensor(0))
        self.add_state("is_success_reported", torch.tensor(False))
        self.add_state("records", torch.zeros(0, 5, dtype=torch.float64))  # finished episodes that may be selected
        self.add_state("window_records", torch.zeros(0, 5, dtype=torch.float64))
        self.add_state("recent_records", torch.zeros(0, 5, dtype=torch.float64))  # the window, reduced under drift

    @property
    def success(self) -> str | float | None:
        """The success criterion in effect."""
        return "info" if self.success_key is not None and self.is_success_reported else self.default_success

    def calibrate_coverage(self, spec: Composite, make_env: Callable[[int], EnvBase]) -> None:
        """Fit the buckets of float vectors with a fixed seed, so that all runs and evaluations of a task share them.

        Args:
            spec: The `observation_spec` of a batch of envs.
            make_env: Builds a separate env with at least the given env count. It is called only for float vectors.
        """
        inputs = zip(self.in_keys, self.calibration.kinds, strict=True)
        if any(infer_spec_format(spec[key], 1, kind).kind == "vector" for key, kind in inputs):
            with torch.random.fork_rng(), closing(make_env(COVERAGE_CALIBRATION_ENV_COUNT)) as env:
                calibrate_transform(self, env, COVERAGE_CALIBRATION_STEPS, seed=0)

    def compute(self, rollout: Rollout) -> Sequence[Tensor]:
        env_count, step_count = rollout.start.shape
        reward = rollout.scalar(self.reward_key).double()
        returns = compute_episode_cumsum(reward, rollout.start, self.running_return)
        is_first_visit = self.calibration(self, self.gate, rollout)
        novel_counts = compute_episode_cumsum(is_first_visit.long(), rollout.start, self.running_coverage)
        success = self._compute_success(rollout, reward, returns)
        start_step = self.step_count + torch.arange(1, step_count + 1, device=reward.device) - rollout.episode_step
        start_order = (start_step * env_count + torch.arange(env_count, device=reward.device)[:, None]).double()
        steps = torch.stack([start_order, returns, rollout.episode_step, success, novel_counts + 1], -1)
        call_on_host(self._record_steps, steps, rollout.done, reward.mean())
        self.running_return = returns[:, -1]
        self.running_coverage = novel_counts[:, -1]
        self.step_count = self.step_count + step_count
        return []

    def _compute_success(self, rollout: Rollout, reward: Tensor, returns: Tensor) -> Tensor:
        if self.success_key is not None:
            reported = rollout.scalar(self.success_key)
            if not self.is_success_reported and (reported >= 0).any():
                self.is_success_reported = torch.ones_like(self.is_success_reported)
                column = torch.tensor([SUCCESS])  # Earlier episodes reported no success.
                self.records = self.records.cpu().index_fill(1, column, 0)
                self.window_records = self.window_records.cpu().index_fill(1, column, 0)
            if self.is_success_reported:
                return rollout.done & (reported > 0)
        if self.default_success == "reward":
            return returns > 0
        return rollout.terminated & (reward > 0) & (self.default_success == "goal")

    def _record_steps(self, steps: Tensor, done: Tensor, mean_reward: Tensor) -> None:
        """Update the window from a record of each step, `[env, time, column]`. The records are kept on the CPU."""
        self.reward_per_step = mean_reward
        finished = steps[done].cpu()
        if self.first_only:
            records = torch.cat([self.window_records.cpu(), finished[finished[:, START_ORDER] < len(steps)]])
            self.window_records = records[records[:, START_ORDER].argsort()]
            self.recent_records = self.window_records.clone()
        else:
            self._update_window(finished, steps[:, -1][~done[:, -1]])

    def _update_window(self, finished: Tensor, running: Tensor) -> None:
        records = prune_records(_sort_newest_first(torch.cat([finished, self.records.cpu()])), self.window)
        running_records = _sort_newest_first(running)
        window_records = select_window(records, running_records, self.window)
        self.records = torch.from_numpy(records)
        self.window_records = torch.from_numpy(window_records)
        self.recent_records = torch.tensor(select_recent_window(records, running_records, window_records))

    def end_episodes(self) -> None:
        """Abandon the running episodes. Without them `records` overrepresents short episodes, so keep the window."""
        super().end_episodes()
        self.records = self.window_records.clone()

    @property
    def is_window_full(self) -> bool:
        """Whether the window has its maximum number of episodes."""
        return len(self.window_records) == self.window

    def success_rate(self) -> float:
        """How far the task is solved, from 0 to 1, for schedules and stopping criteria.

        This is the window's successes over its maximum size, so that a few early episodes have little effect. With a
        threshold on the mean return, it is 1 while the confirmed return reaches the threshold, and 0 otherwise.
        """
        if self.success is None:
            return 0.0
        if isinstance(self.success, int | float):
            confirmed_return = self.compute_confirmed_metrics()["return"]
            return float(confirmed_return is not None and confirmed_return >= self.success)
        return self.window_records[:, SUCCESS].sum().item() / self.window

    def summary(self) -> dict[str, float | None]:
        """The recent window's metrics."""
        return compute_episode_metrics(self.recent_records, self.success)

    def compute_confirmed_metrics(self) -> dict[str, float | None]:
        """The return and success rate to compare with thresholds: those of a full window, and otherwise None.

        With a threshold on the mean return, the return is at least the recent window's lower confidence bound.
        """
        metrics = compute_episode_metrics(self.window_records, self.success)
        confirmed = {name: metrics[name] if self.is_window_full else None for name in ("return", "success_rate")}
        returns = self.recent_records[:, RETURN]
        if isinstance(self.success, int | float) and len(returns) >= MIN_EPISODE_COUNT:
            bound = (returns.mean() - LOWER_BOUND_Z_SCORE * returns.std() / len(returns) ** 0.5).item()
            confirmed["return"] = bound if confirmed["return"] is None else max(bound, confirmed["return"])
        return confirmed


def _sort_newest_first(records: Tensor) -> np.ndarray:
    array = records.numpy(force=True)
    return array.take(np.argsort(-array[:, START_ORDER], kind="stable"), axis=0)  # fast on nearly sorted rows


def compute_episode_metrics(records: Tensor, success: str | float | None) -> dict[str, float | None]:
    """Average rows of `EpisodeStats.window_records`. Each metric is None if there are no rows."""
    mean = records.mean(0).tolist()
    values = {
        "return": mean[RETURN],
        "success_rate": mean[SUCCESS] if isinstance(success, str) else None,
        "episode_length": mean[LENGTH],
        "coverage": mean[COVERAGE],
        "exploration_efficiency": (mean[COVERAGE] - 1) / mean[LENGTH],
    }
    return {**{name: value if len(records) else None for name, value in values.items()}, "episodes": len(records)}
