"""Soft actor-critic (Haarnoja et al., 2018) with an exploration bonus, on any task with bounded continuous actions."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrl.objectives import SoftUpdate

from tire_torchrl.recipe_api import (
    EnvSuite,
    ReplayConfig,
    Run,
    RunConfig,
    SACAgent,
    SharedEncoderSACLoss,
    StepCount,
    TransitionReplay,
    check_positive,
    check_range,
    parse_config,
    run_as_command,
)


@dataclass(frozen=True)
class SACConfig(RunConfig):
    """Train SAC with an exploration bonus."""

    recipe = "sac"

    task: str = "MountainCarContinuous-v0"
    """Any Gymnasium id with a bounded Box action space, or A,B,C for several."""
    minibatch: int = 256
    steps_per_update: int = 24
    """Agent steps for each gradient step."""
    learning_starts: StepCount = 1000
    tau: float = 0.1
    """The fraction by which the target critics move to the critics after each gradient step."""
    alpha: float = 0.01
    """The initial entropy coefficient."""
    target_entropy: float = -1.0
    """The entropy per action dimension, with actions scaled to [-1, 1], for which the coefficient is tuned."""
    replay: ReplayConfig = dataclasses.field(default_factory=ReplayConfig)

    @classmethod
    def get_defaults(cls, suite: EnvSuite, preset: str) -> dict[str, Any]:
        return DEFAULTS | (PAPER_SAC if preset == "paper" else {})

    def check(self) -> None:
        super().check()
        self.replay.check()
        check_positive(minibatch=self.minibatch, steps_per_update=self.steps_per_update, alpha=self.alpha, tau=self.tau)
        check_range(0, 0.5, tau=self.tau)
        check_range(0, learning_starts=self.learning_starts)
        check_range(-100, math.log(2), target_entropy=self.target_entropy)  # log(2) is a uniform distribution's

    def check_flags(self, changed: set[str]) -> None:
        super().check_flags(changed)
        self.replay.check_flags(changed)


DEFAULTS: dict[str, Any] = {
    "reward": "episodic-rarity",
    "steps": 300_000,
    "num_envs": 16,
    "learning_rate": 3e-3,
    "normalize_task_reward": True,
    "reward_scale": 1.0,
    "weight": 0.01,
    "replay": {"size": 300_000, "n_step": 4},
    "network": {"widths": [128, 128]},
}
# Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications", table 1.
PAPER_SAC: dict[str, Any] = {"learning_rate": 3e-4, "minibatch": 256, "steps_per_update": 1, "tau": 0.005, "alpha": 1.0}
PAPER_SAC |= {"num_envs": 1, "gamma": 0.99, "reward_scale": 1.0, "normalize_task_reward": False}
PAPER_SAC |= {"replay": {"size": 1_000_000, "n_step": 1}, "network": {"widths": [256, 256]}}
PAPER_SAC |= {"reward": "tire", "weight": 0.5, "standardize": False}  # the bonus of the other recipes' preset


def train(config: SACConfig) -> Run:
    """Start or resume training, and return the finished run."""
    with Run(config) as run:
        agent = SACAgent(run.env, config.network)
        collector = run.make_collector(agent, asynchronous=True)
        reward_keys = run.reward_pipeline.component_keys
        replay = TransitionReplay(config.replay, config, run.env, run.directory, reward_keys, config.minibatch)
        loss = SharedEncoderSACLoss(agent, config.alpha, config.target_entropy)
        loss.make_value_estimator(gamma=config.gamma)
        compute_loss = run.compile_loss(loss)
        target = SoftUpdate(loss, tau=config.tau)
        optimizer = torch.optim.Adam(loss.parameters(), config.learning_rate, fused=True)
        interval = config.steps_per_update

        for batch in run.iterate_batches(collector, agent, optimizer, replay=replay, loss=loss):
            run.update_learning_rate(optimizer)
            run.update_reward_model(batch)
            replay.extend(batch)
            agent.update_observation_statistics(batch)
            end_step = run.step + batch.numel()
            history = []
            for _ in range(max(run.step, config.learning_starts) // interval, end_step // interval):
                sample = run.reward_pipeline.recompute_reward(replay.sample())
                terms = compute_loss(sample)
                optimizer.zero_grad()
                (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
                optimizer.step()
                target.step()
                if config.replay.prioritized:
                    replay.update_priorities(sample, sample["td_error"])
                history.append(terms)
            run.log_losses(history)
    return run


def configure(argv: Sequence[str] | None = None) -> SACConfig:
    return parse_config(SACConfig, argv)


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_command():
        train(configure(argv))


if __name__ == "__main__":
    main()
