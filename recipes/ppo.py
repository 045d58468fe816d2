"""PPO with an exploration bonus, on MiniGrid, Atari or any other Gymnasium task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torchrl.objectives.value import GAE

from tire_torchrl.recipe_api import (
    ActionFloorPPOLoss,
    ActorCritic,
    EnvSuite,
    InputError,
    Run,
    RunConfig,
    SharedCritic,
    check_positive,
    check_range,
    compute_two_head_advantage,
    get_next_input,
    parse_config,
    run_as_command,
)

# The bonuses for which a search on KeyCorridorS3R3 found better settings than MiniGrid's general defaults.
MINIGRID_WEIGHTS = dict.fromkeys(["tire", "count", "re3"], 0.003)
MINIGRID_WEIGHTS |= dict.fromkeys(["episodic-rarity", "ride", "ngu", "noveld", "deir", "etd"], 0.01)


@dataclass(frozen=True)
class PPOConfig(RunConfig):
    """Train PPO with an exploration bonus. The defaults shown are MiniGrid's."""

    recipe = "ppo"

    reward: str = "episodic-rarity"
    """The exploration bonus: see `tire list rewards`. Or module:Class, or a formula such as tire+0.1*rnd."""
    epochs: int = 2
    minibatch: int = 1024
    """Steps in a minibatch; for a recurrent network, a multiple of --rollout."""
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy: float = 0.01
    """The entropy bonus's coefficient."""
    solved_entropy: float | None = None
    """Anneal --entropy linearly to this as the success rate goes from 95% to 100%, which shortens the episodes."""
    action_floor: float = 0.0
    """The coefficient of a penalty on Discrete actions that the policy has abandoned. It is scaled by 1 - success."""
    log_barrier: float = 0.0
    """The coefficient of -log(probability), averaged over Discrete actions. Annealed to 0; scaled by 1 - success."""
    value: float = 0.5
    """The value loss's coefficient."""
    max_grad_norm: float = 0.5
    """The gradient is clipped to this norm; inf for no clipping."""
    adam_epsilon: float = 1e-5
    normalize_advantage: bool = False
    """Standardize each batch's advantages. A batch with only bonuses then has the weight of one with a success."""
    bonus_gamma: float | None = None
    """Give the bonus a separate value head, with this discount."""
    bonus_episodic: bool = False
    """End that head's return with the episode. By default it continues across episodes, as in RND."""

    reward_defaults: ClassVar = {
        **{
            ("minigrid", reward): {"weight": weight, "entropy": 0.01, "gae_lambda": 0.95}
            for reward, weight in MINIGRID_WEIGHTS.items()
        },
        # The bonus is positive and has its own value head, whose horizon is shorter than the task's.
        ("atari", "episodic-rarity"): {
            "weight": 0.5,
            "standardize": False,
            "scale_by_return": True,
            "bonus_gamma": 0.99,
            "bonus_episodic": True,
            "entropy": 0.03,
        },
    }

    observation_defaults: ClassVar = {
        ("gymnasium", "discrete"): {"epochs": 4, "log_barrier": 0.03},
        ("gymnasium", "image"): {
            "steps": 1_000_000,
            "minibatch": 128,
            "epochs": 3,
            "learning_rate": 3e-4,
            "entropy": 0.005,
            "gamma": 0.97,
            "gae_lambda": 0.65,
            "normalize_advantage": False,
            "reward_scale": 5.0,
            "network": {"encoder": "layer-norm", "widths": [512]},
        },
        ("gymnasium", "goal"): {
            "steps": 3_000_000,
            "num_envs": 64,
            "rollout": 64,
            "minibatch": 512,
            "epochs": 4,
            "final_learning_rate": 1e-4,
            "entropy": 0.01,
            "gamma": 0.997,
            "gae_lambda": 0.98,
            "reward_scale": 2.0,
            "weight": 0.001,
            "network": {"encoder": "fourier", "widths": [128, 128]},
        },
    }

    @property
    def bonus_discount(self) -> float:
        return self.gamma if self.bonus_gamma is None else self.bonus_gamma

    @property
    def failure_discount(self) -> float:
        has_continuing_return = self.bonus_gamma is not None and not self.bonus_episodic
        return 0.0 if has_continuing_return else super().failure_discount

    @classmethod
    def get_defaults(cls, suite: EnvSuite, preset: str) -> dict[str, Any]:
        if preset != "paper":
            return SUITE_DEFAULTS[suite] | (HARD if preset == "hard" else {})
        return SUITE_DEFAULTS[suite] | PAPER_PPO | PAPER_BONUS | ({"network": NATURE} if suite == "atari" else {})

    def get_derived_defaults(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """On MiniGrid, an LSTM has its own defaults, except under the paper preset."""
        names = overrides.keys() & {"task", "preset", "network"}
        config = self.with_overrides({name: overrides[name] for name in names})
        is_tuned = config.network.recurrent and config.preset != "paper" and config.get_tasks()[0].suite == "minigrid"
        return MINIGRID_LSTM if is_tuned else {}

    def has_annealing(self) -> bool:
        return super().has_annealing() or self.log_barrier > 0

    def check(self) -> None:
        super().check()
        check_positive(epochs=self.epochs, clip=self.clip, value=self.value, adam_epsilon=self.adam_epsilon)
        check_positive(max_grad_norm=self.max_grad_norm, allow_infinite=True)
        check_range(0, 1, gae_lambda=self.gae_lambda, clip=self.clip)
        check_range(0, entropy=self.entropy, action_floor=self.action_floor, solved_entropy=self.solved_entropy or 0)
        check_range(0, log_barrier=self.log_barrier)
        check_range(2, minibatch=self.minibatch)
        if self.network.recurrent and self.minibatch % self.rollout:
            raise InputError(f"--minibatch {self.minibatch} must be a multiple of --rollout {self.rollout} for an LSTM")
        check_range(0, 1 if self.bonus_episodic else 0.9999, bonus_gamma=self.bonus_gamma or 0)
        if self.bonus_gamma is not None and self.reward == "none":
            raise InputError("--bonus-gamma has no effect with --reward none; leave it out")
        if self.bonus_episodic and self.bonus_gamma is None:
            raise InputError("--bonus-episodic has no effect with one value head; add --bonus-gamma 0.99")
        if self.solved_entropy is not None:
            self.get_tasks()[0].check_defines_success("--solved-entropy")

    def compute_entropy_coefficient(self, success_rate: float) -> float:
        final = self.entropy if self.solved_entropy is None else self.solved_entropy
        return self.entropy + (final - self.entropy) * max(0, success_rate - 0.95) / 0.05


# Hosu, Rebedea and Trausan-Matu, "TIRE", section 4.2; the remaining values are from the authors' code.
PAPER_PPO: dict[str, Any] = {"num_envs": 16, "rollout": 128, "minibatch": 256, "epochs": 4, "learning_rate": 2.5e-4}
PAPER_PPO |= {"entropy": 0.01, "value": 0.5, "gamma": 0.99, "gae_lambda": 0.95, "reward_scale": 1.0}
PAPER_PPO |= {"clip": 0.1, "normalize_advantage": True, "solved_entropy": None, "normalize_task_reward": False}
PAPER_PPO |= {"action_floor": 0.0}
PAPER_BONUS = {"reward": "tire", "weight": 0.5, "standardize": False, "clip_reward": False}
# At a constant learning rate, the success rate oscillates.
HARD: dict[str, Any] = {"steps": 10_000_000, "learning_rate": 2e-3, "final_learning_rate": 2e-4}
HARD |= {"solved_entropy": None, "network": {"widths": [256, 128], "history": 128}}
# Gradients stop at the start of a rollout, so it must span a cue and the reward that depends on it.
MINIGRID_LSTM = {"num_envs": 64, "rollout": 64, "network": {"forget_bias": 3.0, "presence": True}}
NATURE = {"encoder": "auto", "widths": [512]}

SUITE_DEFAULTS: dict[str, dict[str, Any]] = {
    "minigrid": {
        "entropy": 0.005,
        "solved_entropy": 0.03,
        "action_floor": 0.03,
        "gae_lambda": 0.85,
    },
    "atari": {
        "steps": 10_000_000,
        "num_envs": 32,
        "rollout": 32,
        "minibatch": 256,
        "epochs": 3,
        "learning_rate": 5e-4,
        "entropy": 0.003,
        "gamma": 0.997,
        "normalize_advantage": True,
        "clip_reward": True,
        "reward_scale": 1.0,
        "weight": 0.02,
        "network": {"encoder": "small", "widths": [256]},
    },
    "gymnasium": {
        "steps": 300_000,
        "num_envs": 16,
        "rollout": 128,
        "minibatch": 256,
        "epochs": 10,
        "learning_rate": 1e-3,
        "entropy": 0.0,
        "normalize_advantage": True,
        "normalize_task_reward": True,
        "reward_scale": 0.1,
        "weight": 0.01,
        "network": {"widths": [64, 64]},
    },
}
LOSS_TERMS = ("loss_objective", "loss_critic", "loss_entropy", "loss_action_floor", "loss_log_barrier")


def iterate_minibatches(batch: TensorDictBase, config: PPOConfig) -> Iterator[TensorDictBase]:
    """Yield each epoch's shuffled minibatches: single steps, or complete rollouts for a recurrent network."""
    rows = batch if config.network.recurrent else batch.reshape(-1)
    minibatch_count = max(1, round(batch.numel() / config.minibatch))
    for _ in range(config.epochs):
        for index in torch.randperm(len(rows), device=batch.device).tensor_split(minibatch_count):
            yield rows[index]


def train(config: PPOConfig) -> Run:
    """Start or resume training, and return the finished run."""
    with Run(config) as run:
        agent = ActorCritic(run.env, config.network, values=1 if config.bonus_gamma is None else 2)
        collector = run.make_collector(agent)
        normalize_advantage = config.normalize_advantage and config.num_envs * config.rollout > 1  # needs a std
        advantage = GAE(
            gamma=config.gamma,
            lmbda=config.gae_lambda,
            value_network=None,
            average_gae=normalize_advantage,
            vectorized=False,
        )
        loss = ActionFloorPPOLoss(
            agent,
            SharedCritic(),
            clip_epsilon=config.clip,
            entropy_coeff=config.entropy,
            critic_coeff=config.value,
            loss_critic_type="l2",
            functional=False,
            log_explained_variance=False,
        )
        loss.set_keys(sample_log_prob="action_log_prob")
        compute_loss = run.compile_loss(loss)
        optimizer = torch.optim.Adam(agent.parameters(), config.learning_rate, eps=config.adam_epsilon, fused=True)

        def update_policy(batch: TensorDictBase, next_input: TensorDictBase) -> None:
            agent.write_next_values(batch)
            if config.bonus_gamma is None:
                advantage(batch)
            else:
                next_values = None if config.bonus_episodic else agent.compute_values(next_input)
                gammas = config.gamma, config.bonus_gamma
                compute_two_head_advantage(
                    batch, batch["task_reward"], next_values, gammas, config.gae_lambda, normalize_advantage
                )
            training_data = batch.select(*agent.in_keys, "action", "action_log_prob", "advantage", "value_target")
            history = []
            for minibatch in iterate_minibatches(training_data, config):
                terms = compute_loss(minibatch)
                optimizer.zero_grad()
                torch.stack([terms[name] for name in LOSS_TERMS]).sum().backward()
                torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], config.max_grad_norm, foreach=True)
                optimizer.step()
                history.append(terms)
            agent.update_observation_statistics(batch)
            run.log_losses(history)

        # On a GPU, its Python code runs in the first batches only. Put anything that depends on the step in the loop.
        update_policy = run.capture(update_policy, agent, loss, optimizer)
        for batch in run.iterate_batches(collector, agent, optimizer):
            run.update_learning_rate(optimizer)
            run.update_reward_model(batch)
            success_rate = run.stats.success_rate()
            loss.entropy_coeff.fill_(config.compute_entropy_coefficient(success_rate))
            loss.floor_coefficient.fill_(config.action_floor * (1 - success_rate))
            loss.barrier_coefficient.fill_(config.make_schedule(config.log_barrier, 0.0)(run.step) * (1 - success_rate))
            if config.bonus_gamma is not None:
                batch["task_reward"] = run.reward_pipeline.scale_task_reward(batch["next", "extrinsic_reward"])
            update_policy(batch, get_next_input(collector).select(*agent.in_keys))
    return run


def configure(argv: Sequence[str] | None = None) -> PPOConfig:
    return parse_config(PPOConfig, argv)


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_command():
        train(configure(argv))


if __name__ == "__main__":
    main()
