"""IMPALA with an exploration bonus: one V-trace update from each group of rollouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tire_torchrl.recipe_api import (
    ActorCritic,
    EnvSuite,
    InputError,
    Run,
    RunConfig,
    StepCount,
    VTraceLoss,
    check_positive,
    check_range,
    parse_config,
    run_as_command,
)


@dataclass(frozen=True)
class ImpalaConfig(RunConfig):
    """Train IMPALA with an exploration bonus. The defaults shown are MiniGrid's."""

    recipe = "impala"

    steps: StepCount = 3_000_000
    """The budget in agent steps, summed over envs, rounded up to a multiple of the batch size."""
    num_envs: int = 256
    rollouts_per_update: int = 64
    """Rollouts in each gradient step. All but the first step on a batch are off-policy."""
    rmsprop_alpha: float = 0.99
    rmsprop_eps: float = 1e-5
    entropy: float = 0.01
    """The entropy bonus's coefficient."""
    value: float = 1.0
    """The coefficient of half the squared value error."""
    max_grad_norm: float = 40.0
    """For a loss that is summed over time and averaged over envs."""

    @classmethod
    def get_defaults(cls, suite: EnvSuite, preset: str) -> dict[str, Any]:
        if preset != "paper":
            return SUITE_DEFAULTS[suite]
        return {**SUITE_DEFAULTS[suite], **PAPER, **({} if suite == "gymnasium" else {"network": PAPER_NETWORK})}

    def get_derived_defaults(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The paper preset anneals the learning rate over 1e8 steps, or over the run if that is longer."""
        steps = overrides.get("steps", self.steps)
        if self.final_learning_rate is None or overrides.keys() & {"final_learning_rate", "final_weight"}:
            return {}
        return {"anneal_steps": max(steps, PAPER_ANNEAL_STEPS) if isinstance(steps, int | float) else None}

    def check(self) -> None:
        super().check()
        check_positive(rollouts_per_update=self.rollouts_per_update, rmsprop_eps=self.rmsprop_eps)
        check_positive(value=self.value, max_grad_norm=self.max_grad_norm)
        check_range(0, entropy=self.entropy)
        check_range(0, 0.999999, rmsprop_alpha=self.rmsprop_alpha)

    def check_flags(self, changed: set[str]) -> None:
        super().check_flags(changed)
        if "rollouts_per_update" in changed and self.rollouts_per_update > self.num_envs:
            raise InputError(f"--rollouts-per-update {self.rollouts_per_update} is above --num-envs {self.num_envs}")


# The time-variant C-BET thesis, which runs the code of Parisi et al. (2021). Each of its 40 actors has count tables.
PAPER: dict[str, Any] = {"num_envs": 40, "rollouts_per_update": 40, "rollout": 100}
PAPER |= {"learning_rate": 1e-4, "entropy": 5e-4}
PAPER |= {"value": 0.5, "weight": 1.0, "standardize": False, "clip_reward": True, "reward_scale": 1.0}
PAPER |= {"reward": "tire", "normalize_task_reward": False, "final_learning_rate": 0.0}
PAPER_ANNEAL_STEPS = 100_000_000
PAPER_NETWORK = {"encoder": "strided", "widths": [1024, 1024], "recurrent": True, "recurrent_layers": 2}

SMALL_BATCH = {"num_envs": 32, "rollouts_per_update": 16, "rollout": 20}
SUITE_DEFAULTS: dict[str, dict[str, Any]] = {
    "minigrid": {"reward": "episodic-rarity"},
    "atari": {
        **SMALL_BATCH,
        "steps": 10_000_000,
        "learning_rate": 3e-4,
        "clip_reward": True,
        "reward_scale": 1.0,
        "network": {"widths": [512]},
    },
    "gymnasium": {
        **SMALL_BATCH,
        "steps": 1_000_000,
        "learning_rate": 1e-3,
        "entropy": 0.001,
        "normalize_task_reward": True,
        "reward_scale": 0.1,
        "weight": 0.01,
        "network": {"widths": [64, 64]},
    },
}


def run_training_loop(run: Run, agent: ActorCritic, config: ImpalaConfig) -> None:
    """Train with IMPALA until `run` is finished. `tire pretrain` and `tire transfer` use this loop too.

    Args:
        run: An open `Run`.
        agent: The policy. Its parameters with `requires_grad` are trained.
        config: The settings of `run`.
    """
    collector = run.make_collector(agent, asynchronous=True)
    loss = run.compile_loss(VTraceLoss(agent, config.gamma, entropy_coeff=config.entropy, critic_coeff=config.value))
    parameters = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    optimizer = torch.optim.RMSprop(
        parameters, config.learning_rate, config.rmsprop_alpha, config.rmsprop_eps, foreach=True
    )

    for batch in run.iterate_batches(collector, agent, optimizer):
        run.update_learning_rate(optimizer)
        run.update_reward_model(batch)
        history = []
        for group in batch.split(config.rollouts_per_update):
            terms = loss(group)
            optimizer.zero_grad()
            (config.rollout * (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"])).backward()
            torch.nn.utils.clip_grad_norm_(parameters, config.max_grad_norm, foreach=True)
            optimizer.step()
            history.append(terms)
        agent.update_observation_statistics(batch)
        run.log_losses(history)


def train(config: ImpalaConfig) -> Run:
    """Start or resume training, and return the finished run."""
    with Run(config) as run:
        run_training_loop(run, ActorCritic(run.env, config.network), config)
    return run


def configure(argv: Sequence[str] | None = None) -> ImpalaConfig:
    return parse_config(ImpalaConfig, argv)


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_command():
        train(configure(argv))


if __name__ == "__main__":
    main()
