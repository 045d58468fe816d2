"""Pre-train an explorer on a bonus alone, with IMPALA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tire_torchrl.recipe_api import ActorCritic, EnvSuite, InputError, Run, StepCount, parse_config, run_as_command
from tire_torchrl.recipes.impala import ImpalaConfig, run_training_loop

MULTI_ENV = "MiniGrid-KeyCorridorS3R3-v0,MiniGrid-BlockedUnlockPickup-v0,MiniGrid-MultiRoom-N4-S5-v1"


@dataclass(frozen=True)
class PretrainConfig(ImpalaConfig):
    """Pre-train an explorer on a bonus alone. The defaults shown are MiniGrid's."""

    recipe = "pretrain"

    task: str = MULTI_ENV
    """Any Gymnasium id, or A,B,C for several. Default: the thesis's MultiEnv."""
    reward: str = "cbet"
    """The exploration bonus; see `tire list rewards`."""
    steps: StepCount = 25_000_000
    """The budget in agent steps, summed over envs, rounded up to a multiple of the batch size."""

    @classmethod
    def get_defaults(cls, suite: EnvSuite, preset: str) -> dict[str, Any]:
        """IMPALA's, with the count resets that C-BET has in pre-training."""
        return {**super().get_defaults(suite, preset), "reward": cls.reward, "cbet": {"reset_probability": 0.001}}

    def check(self) -> None:
        super().check()
        if self.step_aside:
            raise InputError("--step-aside would leave pre-training nothing to learn from; leave it out")
        if self.reward == "none" or self.weight == 0:
            raise InputError("with no bonus, pre-training has nothing to learn from; choose a --reward and a --weight")

    def check_flags(self, changed: set[str]) -> None:
        super().check_flags(changed)
        if "clip_reward" in changed:
            raise InputError("--clip-reward has no effect, since pre-training ignores the task's reward; leave it out")


def train(config: PretrainConfig) -> Run:
    """Start or resume training, and return the finished run."""
    with Run(config, task_agnostic=True) as run:
        run_training_loop(run, ActorCritic(run.env, config.network), config)
    return run


def configure(argv: Sequence[str] | None = None) -> PretrainConfig:
    return parse_config(PretrainConfig, argv)


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_command():
        train(configure(argv))


if __name__ == "__main__":
    main()
