"""Learn a task with IMPALA on top of a frozen, pre-trained explorer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from tire_torchrl.recipe_api import (
    ActorCritic,
    EnvSuite,
    InputError,
    Run,
    SavedAgent,
    StepCount,
    parse_config,
    run_as_command,
)
from tire_torchrl.recipes.impala import ImpalaConfig, run_training_loop


@dataclass(frozen=True)
class TransferConfig(ImpalaConfig):
    """Learn a task by softmax(task logits + frozen exploration logits). The defaults shown are MiniGrid's."""

    recipe = "transfer"

    explorer: str = ""
    """The directory of a pre-training run, or `none` to train from scratch, as a baseline."""
    task: str = "MiniGrid-Unlock-v0"
    """Any Gymnasium id with the explorer's observations, or A,B,C for several."""
    reward: str = "none"
    """An exploration bonus on top; see `tire list rewards`."""
    steps: StepCount = 4_000_000
    """The budget in agent steps, summed over envs, rounded up to a multiple of the batch size."""

    @classmethod
    def get_defaults(cls, suite: EnvSuite, preset: str) -> dict[str, Any]:
        return {**super().get_defaults(suite, preset), "reward": cls.reward}

    def check(self) -> None:
        super().check()
        if not self.explorer:
            raise InputError(
                "--explorer is missing; give the directory of a `tire pretrain` run, or `none` for a baseline"
            )


def make_agent(run: Run, config: TransferConfig) -> ActorCritic:
    if config.explorer == "none":
        return ActorCritic(run.env, config.network)
    if run.directory.list_checkpoints():  # They contain the explorer, whose directory may have changed.
        return cast(ActorCritic, SavedAgent(run.directory.path).build(run.env))
    return SavedAgent(Path(config.explorer)).make_transfer_policy(run.env, config.network)


def train(config: TransferConfig) -> Run:
    """Start or resume training, and return the finished run."""
    with Run(config) as run:
        run_training_loop(run, make_agent(run, config), config)
    return run


def configure(argv: Sequence[str] | None = None) -> TransferConfig:
    return parse_config(TransferConfig, argv)


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_command():
        train(configure(argv))


if __name__ == "__main__":
    main()
