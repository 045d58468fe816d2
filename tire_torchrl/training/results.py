"""A run's logged metrics, milestones and stopping criterion."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.envs.atari.scores import FRAMES_PER_STEP
from tire_torchrl.envs.tasks import Task
from tire_torchrl.rewards.composed import Composed
from tire_torchrl.training.reward_pipeline import RewardPipeline
from tire_torchrl.training.run_state import Progress
from tire_torchrl.transforms.episode_statistics import EpisodeStats

DEFAULT_SOLVED_SUCCESS_RATE = 0.95
LOSS_NAMES = {
    "loss_objective": "loss/policy",
    "loss_actor": "loss/policy",
    "loss": "loss/td",
    "loss_qvalue": "loss/td",
    "loss_distillation": "loss/distillation",
    "loss_critic": "loss/value",
    "entropy": "policy/entropy",
    "alpha": "policy/alpha",
    "kl_approx": "policy/kl",
    "clip_fraction": "policy/clip_fraction",
}


@dataclass
class RunResults:
    """Derives the episode metrics and milestones of a run from `stats` and `progress`."""

    config: RunConfig
    task: Task
    stats: EpisodeStats
    progress: Progress

    @property
    def has_success_rate(self) -> bool:
        return isinstance(self.stats.success, str)

    @property
    def target_score(self) -> float:
        """The frozen policy's success rate, or without one its mean return, at which the task is solved."""
        if isinstance(self.stats.success, int | float):
            return self.stats.success
        return self.config.stop_at_success or DEFAULT_SOLVED_SUCCESS_RATE

    def get_frozen_score(self) -> float | None:
        """Return the value to compare with `target_score`, or None if the current policy has not been evaluated."""
        return self._get_frozen_metrics()["success_rate" if self.has_success_rate else "frozen/return"]

    def _get_frozen_metrics(self) -> dict[str, float | None]:
        metrics: dict[str, float | None] = dict.fromkeys(("success_rate", "frozen/return", "frozen/episodes"))
        if self.progress.frozen_step == self.progress.step:
            metrics |= self.progress.frozen_metrics
        return metrics if self.has_success_rate else metrics | {"success_rate": None}

    def get_current_metrics(self) -> dict[str, Any]:
        step, seconds, episodes = self.progress.step, self.progress.seconds, self.stats.summary()
        results = {"seconds": seconds, "steps_per_second": step / seconds if seconds else 0.0, **episodes}
        results |= {"training/success_rate": episodes["success_rate"], **self._get_frozen_metrics()}
        if self.task.game:
            score = self.task.compute_human_normalized_score(episodes["return"])
            results |= {"frames": FRAMES_PER_STEP * step, "human_normalized_score": score}
        confirmed = {f"confirmed/{name}": value for name, value in self._compute_confirmed_metrics().items()}
        return results | {"max_episodes": self.stats.window} | confirmed

    def _compute_confirmed_metrics(self) -> dict[str, float | None]:
        metrics = {"return": self.stats.compute_confirmed_metrics()["return"]}
        if self.task.game:
            metrics["human_normalized_score"] = self.task.compute_human_normalized_score(metrics["return"])
        return metrics

    def summary(self) -> dict[str, Any]:
        summary = {
            "steps": self.progress.step,
            **self.get_current_metrics(),
            **self.progress.evaluation,
            "solved_at_step": self.progress.solved_at_step,
            "is_solved": self._is_solved(),
        }
        if self.task.game:
            step = self.progress.half_human_at_step
            summary["frames_to_half_human"] = step and FRAMES_PER_STEP * step
        return summary

    def record_milestones(self) -> None:
        progress = self.progress
        if progress.solved_at_step is None and self._is_solved():
            progress.solved_at_step = progress.step
        if self.task.game and progress.half_human_at_step is None:
            is_reached = (self._compute_confirmed_metrics()["human_normalized_score"] or 0) >= 0.5
            progress.half_human_at_step = progress.step if is_reached else None

    def recompute_solved_step(self, rows: Sequence[dict[str, Any]]) -> None:
        """Set `solved_at_step` from the logged `rows`, after `stop_at_success` has changed."""
        if self.config.stop_at_success is None or not self.has_success_rate:
            return
        # In a format-1 row, `success_rate` is the mean of `episodes` training episodes.
        rows = [row for row in rows if row.get("frozen/episodes") or row["episodes"] == self.stats.window]
        steps = (row["step"] for row in rows if (row["success_rate"] or 0) >= self.target_score)
        self.progress.solved_at_step = next((step for step in steps if step <= self.progress.step), None)

    def is_finished(self) -> bool:
        has_target = self.config.stop_at_success is not None
        return self.progress.step >= self.config.steps or (has_target and self._is_solved())

    def _is_solved(self) -> bool:
        score = self.get_frozen_score()
        return score is not None and score >= self.target_score


def compute_loss_means(history: Sequence[TensorDictBase]) -> dict[str, Tensor]:
    """Average the outputs of a TorchRL loss, under the metric names that all recipes use."""
    names = {key: name for key, name in LOSS_NAMES.items() if key in history[0]}
    values = torch.stack([terms.get(key).detach() for terms in history for key in names]).view(-1, len(names))
    return dict(zip(names.values(), values.mean(0).unbind(), strict=True))


def compute_bonus_metrics(pipeline: RewardPipeline, batch: TensorDictBase) -> dict[str, Any]:
    """The `bonus/*` metrics of `batch`."""
    if (reward := pipeline.bonus) is None or pipeline.mixer is None:
        return {}
    bonus = batch["next", "intrinsic_reward"]
    values = {"mean": bonus.mean().item(), "paid_share": bonus.ne(0).float().mean().item()}
    values["weight"] = pipeline.mixer.current_weight
    values |= {name: value.item() if torch.is_tensor(value) else value for name, value in reward.diagnostics().items()}
    if isinstance(reward, Composed):
        values |= {name: batch["next", f"intrinsic_reward_{name}"].mean().item() for name in reward.leaves}
    return {f"bonus/{name}": value for name, value in values.items()}
