"""Train the networks of a learned bonus."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.errors import InputError
from tire_torchrl.rewards.base import IntrinsicReward
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.training.sequence_window import SequenceWindow

MAX_PARAMETER_NORM = 1e12


class IntrinsicRewardTrainer:
    """Takes gradient steps on random subsets of a batch's rollouts, or of the longer sequences in `window`."""

    def __init__(self, reward: IntrinsicReward, config: RunConfig) -> None:
        self.loss = reward.make_loss()
        length = max(config.rollout, config.bonus_sequence_length)
        self.window = SequenceWindow(length) if length > config.rollout else None
        self.sequence_count = max(1, round(config.bonus_minibatch / length))
        step_count = config.bonus_epochs * config.num_envs * config.rollout
        self.update_count = config.bonus_updates or math.ceil(step_count / (self.sequence_count * length))
        self.keys = [*reward.in_keys, "action", "next"]
        self.parameters = list(reward.trainable_weights().values())
        self.optimizer = torch.optim.Adam(self.parameters, config.bonus_learning_rate, fused=True)

    def update(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """Return the loss terms of the last gradient step, by metric name."""
        batch = batch.select(*self.keys)
        if self.window is not None:
            batch = self.window.extend(batch)
        for _ in range(self.update_count):
            terms = self.loss(batch[torch.randperm(len(batch), device=batch.device)[: self.sequence_count]])
            if terms.is_empty():  # a custom bonus with a fixed network
                break
            self.optimizer.zero_grad()
            torch.stack(list(terms.values())).sum().backward()
            self.optimizer.step()
        call_on_host(_check_norm, torch.nn.utils.get_total_norm([parameter.detach() for parameter in self.parameters]))
        return {name.replace("loss_", "loss/bonus_", 1): term.detach() for name, term in terms.items()}


def _check_norm(parameter_norm: Tensor) -> None:
    if not parameter_norm < MAX_PARAMETER_NORM:
        raise InputError("the bonus's networks diverged; lower --bonus-learning-rate")
