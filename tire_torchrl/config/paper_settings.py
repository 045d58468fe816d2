"""What `--preset paper` selects for each bonus with networks. docs/paper-presets.md names the sources."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from tire_torchrl.envs.tasks import EnvSuite

Settings = dict[str, Any]


@dataclass(frozen=True)
class PaperSettings:
    """The published settings of one bonus, by where they apply."""

    bonus: Settings = field(default_factory=dict)
    """The weight, scaling and training budget, which always apply."""
    arguments: Settings = field(default_factory=dict)
    """The bonus's own section of the config."""
    suites: tuple[EnvSuite, ...] = ()
    """The env suites whose observations fit the authors' layers. Only there do they and `policy_network` apply."""
    clipping: Settings = field(default_factory=dict)
    """Applies unless the bonus is a term of an expression, since it also affects the task reward."""
    recipe: str | None = None
    """The recipe of the authors' learner. Only there, and not in an expression, do the next two apply."""
    learner: Settings = field(default_factory=dict)
    policy_network: Settings = field(default_factory=dict)

    def select(self, name: str, recipe: str, suite: EnvSuite, is_only_term: bool) -> Settings:
        """Return the settings for a run whose `--reward` contains this bonus, with `arguments` under `name`."""
        is_paper_suite = suite in self.suites
        architecture = {"architecture": "paper"} if is_paper_suite else {}
        settings = self.bonus | {name: self.arguments | architecture}
        if is_only_term:
            settings |= self.clipping
        if is_only_term and recipe == self.recipe:
            settings |= self.learner | {"network": self.policy_network if is_paper_suite else {}}
        return settings


RAW = {"standardize": False}
SCALED_BY_RETURN = {"standardize": False, "scale_by_return": True}
CLIP_TASK_REWARD = {"clip_reward": True}
CLIP_MIXED_REWARD = {"clip_reward": False, "clip_mixed_reward": True}


def _make_budget(epochs: float, minibatch: int, learning_rate: float = 1e-4) -> Settings:
    return {"bonus_epochs": epochs, "bonus_minibatch": minibatch, "bonus_learning_rate": learning_rate}


RND_PPO: Settings = {"num_envs": 128, "rollout": 128, "minibatch": 4096, "epochs": 4, "clip": 0.1}
RND_PPO |= {"learning_rate": 1e-4, "adam_epsilon": 1e-8, "max_grad_norm": math.inf, "entropy": 0.001}
RND_PPO |= {"gamma": 0.999, "bonus_gamma": 0.99, "normalize_advantage": False}
# With the bonus at weight 0.5, the advantages have the coefficients 2 and 1. The value loss is a mean over both heads.
RND_PPO |= {"reward_scale": 2.0, "value": 1.0}
RND = PaperSettings(
    bonus={"weight": 0.5} | SCALED_BY_RETURN | _make_budget(1.0, 1024),  # 4 epochs on a quarter of the steps
    arguments={"features": 512, "width": 512},
    suites=("atari",),
    clipping=CLIP_TASK_REWARD,
    recipe="ppo",
    learner=RND_PPO | {"bonus_updates": 16},  # also with fewer envs, for which the authors raise that fraction
    policy_network={"widths": [256, 448]},
)
DRND = replace(RND, bonus=RND.bonus | {"bonus_minibatch": 2048}, learner=RND_PPO | {"rollout": 256, "minibatch": 8192})
SND = replace(
    RND,
    bonus={"weight": 0.125} | RAW | _make_budget(1.0, 512),  # a scale of 0.25, at half the task's coefficient
    arguments=RND.arguments | {"max_bonus": 4.0},
    learner=RND_PPO | {"minibatch": 512, "gamma": 0.998, "max_grad_norm": 0.5},
    policy_network={"widths": [512, 512]},
)
CFN = PaperSettings(
    bonus={"weight": 0.01} | RAW | _make_budget(128.0, 512),  # an update at every fourth step
    suites=("atari",),
    clipping=CLIP_TASK_REWARD,
)
DISAGREEMENT = PaperSettings(
    bonus={"weight": 1.0} | SCALED_BY_RETURN | _make_budget(3.0, 2048),
    arguments={"features": 512, "width": 512},
    suites=("atari",),
    clipping=CLIP_TASK_REWARD,
    recipe="ppo",
    learner={"num_envs": 128, "minibatch": 2048, "epochs": 3, "learning_rate": 1e-4, "entropy": 0.001}
    | {"bonus_gamma": 0.99},  # for a return that continues across episodes
)
ICM = PaperSettings(
    bonus={"weight": 0.01} | RAW | _make_budget(1.0, 20),
    arguments={"features": 288, "width": 256},
    suites=("atari", "minigrid"),
    clipping=CLIP_MIXED_REWARD,
)
NGU = PaperSettings(bonus={"weight": 0.3, "bonus_learning_rate": 5e-4} | RAW, arguments={"features": 32})
RIDE = PaperSettings(
    bonus={"weight": 0.1} | RAW | _make_budget(1.0, 3200),
    arguments={"features": 128, "width": 256, "squared_loss": False},
    suites=("minigrid",),
    clipping=CLIP_MIXED_REWARD,
    recipe="impala",
    learner={"num_envs": 32, "rollouts_per_update": 32},  # no table outlasts an episode, so 32 envs equal 40 actors
)
NOVELD = replace(RIDE, bonus=RIDE.bonus | {"weight": 0.05}, arguments={"features": 128, "squared_loss": False})
E3B = PaperSettings(
    bonus={"weight": 1.0, "standardize": True, "center": False} | _make_budget(1.0, 640),
    arguments={"features": 1024, "width": 1024},
    suites=("atari", "minigrid", "gymnasium"),
    clipping=CLIP_MIXED_REWARD,
    recipe="impala",
    learner={"rollout": 80, "rollouts_per_update": 8, "entropy": 0.005, "final_learning_rate": None},
)
RE3 = PaperSettings(
    bonus={"weight": 0.005} | RAW,
    arguments={"k": 5, "memory": 10_000, "average_neighbors": True, "normalize_distance": True},
    suites=("minigrid",),
)
DEIR_PPO: Settings = {"rollout": 512, "minibatch": 512, "learning_rate": 3e-4, "clip": 0.2}
DEIR = PaperSettings(
    bonus={"weight": 0.01, "standardize": True, "bonus_sequence_length": 512} | _make_budget(4.0, 512, 3e-4),
    arguments={"features": 128, "width": 256},
    suites=("minigrid",),
    recipe="ppo",
    learner=DEIR_PPO,
)
ETD = replace(
    DEIR,
    bonus=DEIR.bonus | {"weight": 0.001},
    arguments={"features": 64, "width": 256},
    learner=DEIR_PPO | {"reward_scale": 10.0},
)
