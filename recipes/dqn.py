"""Double, dueling DQN with an exploration bonus, on MiniGrid, Atari or any other task with discrete actions."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrl.objectives import DQNLoss

from tire_torchrl.recipe_api import (
    EnvSuite,
    LinearSchedule,
    QAgent,
    ReplayConfig,
    Run,
    RunConfig,
    StepCount,
    TargetUpdate,
    TransitionReplay,
    check_positive,
    check_range,
    parse_config,
    run_as_command,
)


@dataclass(frozen=True)
class DQNConfig(RunConfig):
    """Train DQN with an exploration bonus. The defaults shown are MiniGrid's."""

    recipe = "dqn"

    num_envs: int = 64
    learning_rate: float = 1e-3
    gamma: float = 0.95
    minibatch: int = 256
    steps_per_update: int = 128
    """Agent steps for each gradient step."""
    learning_starts: StepCount = 5000
    target_every: StepCount = 2048
    """Agent steps between copies to the target network, rounded to a multiple of --steps-per-update."""
    epsilon: float = 0.1
    """The final probability of a random action, which is annealed from 1."""
    epsilon_steps: StepCount = 50_000
    """Agent steps over which epsilon is annealed."""
    double: bool = True
    dueling: bool = True
    max_grad_norm: float = 10.0
    replay: ReplayConfig = dataclasses.field(default_factory=ReplayConfig)

    @classmethod
    def get_defaults(cls, suite: EnvSuite, preset: str) -> dict[str, Any]:
        if preset != "paper":
            return SUITE_DEFAULTS[suite]
        return {**SUITE_DEFAULTS[suite], **PAPER_DQN, **PAPER_BONUS, "replay": PAPER_REPLAY}

    def check(self) -> None:
        super().check()
        self.replay.check()
        check_positive(minibatch=self.minibatch, steps_per_update=self.steps_per_update)
        check_positive(epsilon_steps=self.epsilon_steps, max_grad_norm=self.max_grad_norm)
        check_positive(target_every=self.target_every)
        check_range(0, learning_starts=self.learning_starts)
        check_range(0, 1, epsilon=self.epsilon)

    def check_flags(self, changed: set[str]) -> None:
        super().check_flags(changed)
        self.replay.check_flags(changed)


# Hosu, Rebedea and Trausan-Matu, "TIRE", section 4.2; the remaining values are from the authors' code.
PAPER_DQN: dict[str, Any] = {"learning_rate": 1e-4, "minibatch": 32, "steps_per_update": 1, "target_every": 10_000}
PAPER_DQN |= {"learning_starts": 50_000, "epsilon": 0.01, "epsilon_steps": 1_000_000, "reward_scale": 1.0}
PAPER_DQN |= {"num_envs": 16, "rollout": 4, "gamma": 0.99, "normalize_task_reward": False}
PAPER_BONUS = {"reward": "tire", "weight": 0.5, "standardize": False, "clip_reward": False}
PAPER_REPLAY = {"size": 1_000_000, "n_step": 1, "mix_at_insertion": True}

SUITE_DEFAULTS: dict[str, dict[str, Any]] = {
    "minigrid": {"reward": "episodic-rarity"},
    "atari": {
        **PAPER_DQN,
        "steps": 10_000_000,
        "steps_per_update": 4,
        "clip_reward": True,
        "weight": 0.02,
        "replay": {"size": 1_000_000, "n_step": 3},
        "network": {"widths": [512]},
    },
    "gymnasium": {
        "steps": 200_000,
        "gamma": 0.99,
        "num_envs": 16,
        "steps_per_update": 32,
        "minibatch": 128,
        "target_every": 1024,
        "learning_starts": 1000,
        "epsilon": 0.01,
        "epsilon_steps": 20_000,
        "normalize_task_reward": True,
        "reward_scale": 0.1,
        "weight": 0.01,
        "network": {"widths": [64, 64]},
    },
}


def train(config: DQNConfig) -> Run:
    """Start or resume training, and return the finished run."""
    with Run(config) as run:
        agent = QAgent(run.env, config.network, config.dueling)
        collector = run.make_collector(agent, asynchronous=True)
        reward_keys = run.reward_pipeline.component_keys
        replay = TransitionReplay(config.replay, config, run.env, run.directory, reward_keys, config.minibatch)
        loss = DQNLoss(agent.network, double_dqn=config.double, action_space="categorical")
        loss.make_value_estimator(gamma=config.gamma)
        compute_loss = run.compile_loss(loss)
        interval = config.steps_per_update
        target = TargetUpdate(loss, value_network_update_interval=max(1, round(config.target_every / interval)))
        parameters = list(agent.parameters())
        optimizer = torch.optim.Adam(parameters, config.learning_rate, fused=True)
        epsilon = LinearSchedule(1.0, config.epsilon, config.epsilon_steps)
        agent.set_epsilon(epsilon(0))

        components = {"replay": replay, "target": target, "target_network": loss.target_value_network_params}
        for batch in run.iterate_batches(collector, agent, optimizer, **components):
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
                terms["loss"].backward()
                torch.nn.utils.clip_grad_norm_(parameters, config.max_grad_norm, foreach=True)
                optimizer.step()
                target.step()
                replay.update_priority(sample)
                history.append(terms)
            run.log_losses(history)
            run.log({"policy/epsilon": epsilon(run.step), "policy/value": batch["chosen_action_value"].mean()})
            agent.set_epsilon(epsilon(end_step))
    return run


def configure(argv: Sequence[str] | None = None) -> DQNConfig:
    return parse_config(DQNConfig, argv)


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_command():
        train(configure(argv))


if __name__ == "__main__":
    main()
