"""The TorchRL loss that trains a bonus's networks."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Compose, Transform
from torchrl.objectives import LossModule

from tire_torchrl.errors import InputError
from tire_torchrl.models.observation_normalizer import update_normalizers
from tire_torchrl.rewards.training_monitor import TrainingMonitor
from tire_torchrl.static_shapes import call_on_host

MIN_SHUFFLE_CHECK_STEP_COUNT = 32
MAX_DISCONTINUITY_FRACTION = 0.75


class BonusLoss(LossModule):
    """Maps a batch to the bonus's terms, named `loss_*` and already weighted: minimize their sum.

    The batch may have any shape and, unless `requires_sequences`, any order. No episodic memory or count is updated.
    Consecutive transitions are detected, so each shared observation is encoded once.
    """

    def __init__(self, reward: Any, monitors: Sequence[TrainingMonitor], requires_sequences: bool) -> None:
        super().__init__()
        self.reward = reward
        self.monitors = monitors
        self.requires_sequences = requires_sequences

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        reward = self.reward
        self._check_transform_order()
        rollout = reward.to_rollout(batch.detach() if batch.requires_grad else batch)  # No gradients for the policy.
        if self.requires_sequences:
            call_on_host(self._check_sequences, rollout.start, rollout.done)
        for monitor in self.monitors:
            monitor.loss_call_count += torch.is_grad_enabled()
        reward.move_to(rollout.start.device)
        with update_normalizers(reward, reward.update_state):
            terms = reward.compute_loss(rollout)
        return TensorDict({f"loss_{name}": term for name, term in terms.items()})

    def _check_sequences(self, start: torch.Tensor, done: torch.Tensor) -> None:
        step_count = start.numel()
        discontinuity_count = int(start.sum() - done.sum())
        if step_count >= MIN_SHUFFLE_CHECK_STEP_COUNT and discontinuity_count > MAX_DISCONTINUITY_FRACTION * step_count:
            raise InputError(
                f"the loss of {type(self.reward).__name__} needs consecutive steps, but {discontinuity_count} of these "
                f"{step_count} do not follow the previous one; pass [env, time] rollouts, or use "
                "make_loss(allow_shuffled=True)"
            )

    def _check_transform_order(self) -> None:
        env = self.reward.get_attached_env()
        modules = [] if env is None else list(env.modules())
        for module in modules[modules.index(self.reward) :] if self.reward in modules else ():
            if isinstance(module, Transform) and not isinstance(module, Compose):
                for key in set(module.out_keys or ()) & set(self.reward.in_keys):
                    raise InputError(
                        f"{type(module).__name__} changes {key!r} after the bonus has read it, so the loss would train "
                        "on different inputs; put the bonus after it"
                    )
