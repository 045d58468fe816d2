"""The base class of every bonus."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Self

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.envs import Compose, EnvBase, Transform

from tire_torchrl.compat import is_torchrl_worker
from tire_torchrl.errors import InputError, check_positive
from tire_torchrl.models.observation_format import ObservationKind
from tire_torchrl.novelty.calibration import calibrate_transform
from tire_torchrl.novelty.online_calibration import OnlineCalibration
from tire_torchrl.rewards.loss import BonusLoss
from tire_torchrl.rewards.training_monitor import OPT_IN_HINT, TrainingMonitor
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.transforms.batch_layout import get_sibling_key
from tire_torchrl.transforms.rollout import Rollout, split_at_episode_starts
from tire_torchrl.transforms.rollout_transform import RolloutTransform
from tire_torchrl.transforms.state import frozen


class IntrinsicReward(RolloutTransform):
    """Writes a bonus to `("next", "intrinsic_reward")`. A subclass implements `bonus`.

    The values are the same on an env, as a collector's `postproc`, on a stored rollout, and in `on_insert`.

    Args:
        in_keys: TensorDict keys of the observations that form the state. A tuple is one nested key.
        observation_kind: "symbols", "one-hot", "vector", "image" or "frame-stack", for all of `in_keys` or as a list.
            "auto" infers it from the dtype, the shape and the values of the first steps.
        reward_key: Key of the task reward. The bonus has its shape, and is written to the same group.
        extra_keys: Keys of further entries to append to the rollout's observations.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> class Change(IntrinsicReward):
        ...     def bonus(self, rollout):
        ...         return (rollout.next_observation != rollout.observation).flatten(2).any(-1)
        >>> batch = Change(["observation"])(make_env("MiniGrid-Empty-8x8-v0", 2).rollout(5))
        >>> batch["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    recomputable = False
    """Whether the bonus depends on a single transition only, as `on_insert(recompute=True)` requires."""
    loss_requires_sequences = False
    """Whether `loss` needs consecutive steps. If so, the loss module rejects shuffled steps."""

    def __init__(
        self,
        in_keys: Sequence[NestedKey] | NestedKey,
        *,
        observation_kind: ObservationKind | Sequence[ObservationKind] = "auto",
        reward_key: NestedKey = "reward",
        extra_keys: Sequence[NestedKey] = (),
    ) -> None:
        if not in_keys:
            raise InputError(f"in_keys is {in_keys!r}; name at least one observation, such as ['observation']")
        keys = [in_keys, *extra_keys] if isinstance(in_keys, str | tuple) else [*in_keys, *extra_keys]
        for key in keys:
            if not isinstance(key, str | tuple):
                raise InputError(f"{key!r} is not a key; pass a string, or a tuple of strings for a nested entry")
        super().__init__(keys, [get_sibling_key(reward_key, "intrinsic_reward")], reward_key)
        key_count = len(keys) - len(extra_keys)
        kinds = [observation_kind] * key_count if isinstance(observation_kind, str) else list(observation_kind)
        if len(kinds) != key_count:
            raise InputError(f"observation_kind is {observation_kind!r}; pass one kind, or one for each of in_keys")
        self.calibration = OnlineCalibration([*kinds, *["auto"] * len(extra_keys)])
        self._episode_state_names: list[str] = []
        self._training_monitor = TrainingMonitor()
        self._allows_discontinuity = False

    def bonus(self, rollout: Rollout) -> Tensor:
        """Return the bonus for each step's action, with shape `[env, time]`."""
        raise NotImplementedError(f"{type(self).__name__} must implement bonus(rollout)")

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        """Return the weighted scalar terms that train the bonus's networks, by name. By default there are none."""
        return {}

    def diagnostics(self) -> dict[str, float]:
        """Return metrics of the latest rollout, by name. Recipes log them as `bonus/<name>`."""
        return {}

    def add_episode_state(self, name: str, *shape: int, dtype: torch.dtype = torch.int64) -> None:
        """Declare the attribute `name` as state of shape `[env, *shape]` that is zeroed where an episode starts.

        Rollouts are then split, so that in each call of `bonus`, episodes start at the first step only.
        """
        self.add_env_state(name, *shape, dtype=dtype)
        self._episode_state_names.append(name)

    def make_loss(self, *, allow_shuffled: bool = False) -> BonusLoss:
        """Return a TorchRL loss module. Its parameters may be passed to an optimizer before the first batch.

        Args:
            allow_shuffled: Accept shuffled steps even if `loss_requires_sequences` is true.
        """
        rewards = self._list_rewards()
        monitors = [reward._training_monitor for reward in rewards]
        for monitor in monitors:
            monitor.has_loss = True
        requires_sequences = any(reward.loss_requires_sequences for reward in rewards)
        return BonusLoss(self, monitors, requires_sequences and not allow_shuffled)

    def allow_untrained(self) -> Self:
        """Permit networks that are never trained, such as pretrained ones or those in a worker's env. Return `self`."""
        for reward in self._list_rewards():
            reward._training_monitor.is_active = False
        return self

    def allow_discontinuous_batches(self) -> Self:
        """Restart the episodes that a batch does not continue, instead of raising an error. Return `self`."""
        self._allows_discontinuity = True
        return self

    def _requires_continuity(self) -> bool:
        return not (self.recomputable or self._allows_discontinuity)

    def _list_rewards(self) -> list["IntrinsicReward"]:
        return [module for module in self.modules() if isinstance(module, IntrinsicReward)]

    def _must_be_trained(self) -> bool:
        has_loss = type(self).loss is not IntrinsicReward.loss
        return has_loss and self.update_state and self._training_monitor.is_active

    def compute(self, rollout: Rollout) -> Sequence[Tensor]:
        call_on_host(partial(self._check_training, rollout.start.shape))
        return [self.calibration(self, self._compute_segments, rollout)]

    def _check_training(self, shape: torch.Size) -> None:
        if self._must_be_trained():
            self._training_monitor.check_rollout(type(self).__name__, shape, self.trainable_weights)

    def compute_loss(self, rollout: Rollout) -> dict[str, Tensor]:
        self.calibration.assign_formats(self, rollout)  # The bonus may have run only in a clone, or not at all.
        return self.loss(rollout)

    def _compute_segments(self, rollout: Rollout) -> Tensor:
        if not self._episode_state_names:
            return self._compute_bonus(rollout)
        return torch.cat([self._compute_bonus(segment) for segment in split_at_episode_starts(rollout)], 1)

    def _compute_bonus(self, rollout: Rollout) -> Tensor:
        for name in self._episode_state_names:
            state = getattr(self, name)
            setattr(self, name, state.masked_fill(expand_as_right(rollout.start[:, 0], state), 0))
        bonus = self.bonus(rollout)
        if bonus.shape != rollout.start.shape:
            raise InputError(
                f"{type(self).__name__}.bonus returned shape {list(bonus.shape)}; "
                f"return [env, time], here {list(rollout.start.shape)}"
            )
        return bonus

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if not self.episodes.env_count and is_torchrl_worker():  # Only at the first reset.
            for reward in self._list_rewards():
                if reward._must_be_trained() and reward.trainable_weights():
                    raise InputError(
                        f"{type(reward).__name__} is in a worker's env, where your loss cannot train its networks; "
                        f"put it outside the ParallelEnv, or in the collector's postproc; {OPT_IN_HINT}"
                    )
        return super()._reset(tensordict, tensordict_reset)

    def clone(self) -> Self:
        clone = super().clone()
        for reward, cloned_reward in zip(self._list_rewards(), clone._list_rewards(), strict=True):
            cloned_reward._training_monitor = reward._training_monitor  # They share their parameters.
        return clone

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the loss trains, by name."""
        fixed_modules = [module for module in self.modules() if not getattr(module, "trainable", True)]
        fixed_ids = {id(parameter) for module in fixed_modules for parameter in module.parameters()}
        return {
            name: parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and id(parameter) not in fixed_ids
        }

    def _write(self, next_tensordict: TensorDictBase, results: list[Tensor]) -> None:
        stale_key = get_sibling_key(self.reward_key, "normalized_intrinsic_reward")
        if stale_key in next_tensordict:  # `pop` is slow for a missing key.
            del next_tensordict[stale_key]
        super()._write(next_tensordict, results)

    def frozen(self) -> AbstractContextManager[None]:
        """Return `frozen(self)`, a context for evaluation that restores the bonus's state on exit."""
        return frozen(self)

    def on_insert(self, *then: Transform, recompute: bool = False) -> Transform:
        """Return a replay buffer transform that applies the bonus once, when data is written.

        Args:
            *then: Transforms to apply after the bonus, in order.
            recompute: Also recompute the bonus of each sample with the current networks. This changes neither the
                state nor the stored data.
        """
        if recompute and not self.recomputable:
            raise InputError(
                f"{type(self).__name__} depends on earlier steps, so it cannot be recomputed for a sample; "
                "omit recompute, or use RND, ICM or Disagreement"
            )
        return OnInsert(self, *then, recompute=recompute)

    def calibrate(self, env: EnvBase, steps: int = 1000, seed: int = 0) -> None:
        """Fit state keys and input statistics to a random policy, instead of to the bonus's first 256 steps.

        Args:
            env: The env to roll out. It is reseeded and reset.
            steps: Number of steps. For images, a second rollout of this length mostly takes the zero action, such as
                Atari's no-op.
            seed: Seed of the env and the actions.
        """
        check_positive(steps=steps)
        calibrate_transform(self, env, steps, seed)


class OnInsert(Transform):
    """Applies `transforms` when a replay buffer is written and, with `recompute`, frozen, to each sample."""

    def __init__(self, *transforms: Transform, recompute: bool) -> None:
        super().__init__()
        self.transforms = Compose(*transforms)
        self.recompute = recompute

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.transforms(tensordict)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.recompute:
            return tensordict
        steps = tensordict.exclude("collector").reshape(-1, 1).refine_names(None, "time")
        with frozen(self):
            return tensordict.set("next", self.transforms(steps).get("next").reshape(tensordict.shape))
