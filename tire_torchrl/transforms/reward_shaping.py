"""Transforms that normalize the intrinsic reward and mix it with the task reward."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tire_torchrl.compat import get_tensor_version
from tire_torchrl.errors import InputError, MissingKeyError, check_range
from tire_torchrl.models.running_statistics import DecayingMoments, compute_max_episode_length
from tire_torchrl.models.schedules import Schedule
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.transforms.batch_layout import get_batch_reward, get_sibling_key, get_tensor
from tire_torchrl.transforms.rollout import Rollout
from tire_torchrl.transforms.rollout_transform import RolloutTransform

# Maps the `done` tensor of each mixed batch to its version. A collector overwrites its batch in place and keeps the
# entries that its postproc added, so a changed version means that `extrinsic_reward` is stale.
_DONE_VERSIONS = WeakIdKeyDictionary()


class _TaskRewardTransform(RolloutTransform):
    """Reads the task reward, which is under `extrinsic_key` in a batch that is already mixed."""

    @cached_property
    def extrinsic_key(self) -> NestedKey:
        return get_sibling_key(self.reward_key, "extrinsic_reward")

    def _get_task_reward(self, rollout: Rollout) -> Tensor:
        try:
            return rollout.scalar(self.extrinsic_key)
        except MissingKeyError:
            return rollout.scalar(self.reward_key)

    @torch.inference_mode(False)  # Inference tensors have no version counter.
    def _drop_stale_task_reward(self, batch: TensorDictBase) -> None:
        get_batch_reward(batch, self.reward_key)
        next_tensordict = batch.get("next")
        done = next_tensordict.get("done", None)
        if done is not None:
            if done.is_inference():
                done = done.clone()
                next_tensordict.set("done", done)
            version = get_tensor_version(done)
            if _DONE_VERSIONS.get(done, version) != version:
                next_tensordict.pop(self.extrinsic_key, None)
            _DONE_VERSIONS[done] = version

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        # If a TensorDict is stepped twice, TorchRL copies the entries of its previous "next" into the new one.
        stale = tensordict.get(("next", self.extrinsic_key), None)
        if stale is not None and stale is next_tensordict.get(self.extrinsic_key, None):
            next_tensordict.pop(self.extrinsic_key)
        return super()._step(tensordict, next_tensordict)


class NormalizeReward(_TaskRewardTransform):
    """Writes `normalized_intrinsic_reward`: the bonus minus its running mean, divided by its running std.

    A positive bonus rewards the agent for not finishing the task, so the mean is subtracted. That alone would reward
    a failure, which ends the negative values of revisits. So a termination without a positive task reward also gets
    the discounted sum of the normalized values of a state that has no bonus ever again.

    Args:
        half_life: Minimum half-life of the statistics, in steps per env. It increases to the maximum episode length
            seen, because statistics that adapt within an episode would cancel a time decay.
        center: Whether to subtract the mean.
        gamma: The agent's discount factor, for that sum. With 0, terminations get no special value.
        reward_key: Key of the task reward. The bonus is read from the same group.

    Returns:
        A transform that writes `("next", "normalized_intrinsic_reward")`.

    Examples:
        >>> batch = TIRE(["observation"])(make_env("MiniGrid-Empty-8x8-v0", 2).rollout(5))
        >>> NormalizeReward()(batch)["next", "normalized_intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    max_episode_length: Tensor

    def __init__(
        self, half_life: float = 256, center: bool = True, *, gamma: float = 0.99, reward_key: NestedKey = "reward"
    ) -> None:
        super().__init__([], [get_sibling_key(reward_key, "normalized_intrinsic_reward")], reward_key)
        check_range(1, half_life=half_life)
        check_range(0, 1, gamma=gamma)
        self.half_life = half_life
        self.center = center
        self.horizon = gamma / (1 - gamma) if gamma < 1 else math.inf
        self.moments = DecayingMoments()
        self.add_state("max_episode_length", torch.tensor(0))

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        self._drop_stale_task_reward(batch)
        return super().forward(batch)

    def compute(self, rollout: Rollout) -> Sequence[Tensor]:
        bonus = _get_bonus(rollout, self.reward_key)
        max_lengths = compute_max_episode_length(rollout.episode_step, self.max_episode_length)
        self.max_episode_length = max_lengths[-1]
        half_lives = max_lengths.double().clamp(min=self.half_life)
        mean, std = self.moments(bonus, half_lives)
        scale = _compute_scale(mean, std)
        if not self.center:
            return [bonus / scale]
        # At most one std per step, or a nearly constant bonus would make the cost of a failure unbounded.
        failure_cost = (mean / scale).clamp_(0, 1) * half_lives.clamp(max=self.horizon)
        is_failure = rollout.terminated & (self._get_task_reward(rollout) <= 0)
        return [(bonus - mean) / scale - is_failure * failure_cost]


class ScaleByReturn(RolloutTransform):
    """Writes `normalized_intrinsic_reward` as the RND paper does: the bonus divided by the std of its return.

    Use it instead of `NormalizeReward`. Each env has a separate discounted return, which continues across episodes.
    The standard deviation covers all of training.

    Args:
        gamma: Discount factor of the return.
        reward_key: Key of the task reward. The bonus is read from the same group.

    Returns:
        A transform that writes `("next", "normalized_intrinsic_reward")`.

    Examples:
        >>> batch = TIRE(["observation"])(make_env("MiniGrid-Empty-8x8-v0", 2).rollout(5))
        >>> bool(ScaleByReturn()(batch)["next", "normalized_intrinsic_reward"].min() >= 0)
        True
    """

    discounted_return: Tensor

    def __init__(self, gamma: float = 0.99, *, reward_key: NestedKey = "reward") -> None:
        super().__init__([], [get_sibling_key(reward_key, "normalized_intrinsic_reward")], reward_key)
        check_range(0, 1, gamma=gamma)
        self.gamma = gamma
        self.moments = DecayingMoments()
        self.add_env_state("discounted_return", dtype=torch.float64)

    def compute(self, rollout: Rollout) -> Sequence[Tensor]:
        bonus = _get_bonus(rollout, self.reward_key)
        returns = []
        for step_bonus in bonus.unbind(1):
            self.discounted_return = step_bonus.add(self.discounted_return, alpha=self.gamma)
            returns.append(self.discounted_return)
        mean, std = self.moments(torch.stack(returns, 1), torch.full_like(bonus[0], torch.inf))
        return [bonus / _compute_scale(mean, std)]


def _get_bonus(rollout: Rollout, reward_key: NestedKey) -> Tensor:
    return _check_finite(rollout.scalar(get_sibling_key(reward_key, "intrinsic_reward")).double())


def _check_finite(bonus: Tensor) -> Tensor:
    call_on_host(_check_sum, bonus.sum())
    return bonus


def _check_sum(bonus_sum: Tensor) -> None:
    if not math.isfinite(bonus_sum.item()):
        raise InputError("intrinsic_reward is not finite (NaN or infinity); guard each division in the bonus")


def _compute_scale(mean: Tensor, std: Tensor) -> Tensor:
    """Return `std`, or `|mean|` while all values are equal and `std` is rounding error, or 1 if both are zero."""
    magnitude = mean.abs()
    scale = torch.where(std > 1e-6 * magnitude, std, magnitude)
    return scale.masked_fill_(scale.logical_not(), 1)


class MixRewards(_TaskRewardTransform):
    """Copies the task reward to `extrinsic_reward`, and sets `reward = task_weight * extrinsic + weight * bonus`.

    The bonus is `normalized_intrinsic_reward` if present, otherwise `intrinsic_reward`. On a batch that is already
    mixed, `reward` is recomputed from `extrinsic_reward`, so the bonus is never added twice.

    Args:
        weight: Coefficient of the bonus: a number, or a function of the agent steps so far, summed over envs, such as
            `LinearSchedule`.
        task_weight: Coefficient of the task reward. With 0, the agent learns from the bonus only.
        reward_key: Key of the task reward.

    Returns:
        A transform that writes `("next", "extrinsic_reward")` and overwrites `("next", "reward")`.

    Examples:
        >>> batch = TIRE(["observation"])(make_env("MiniGrid-Empty-8x8-v0", 2).rollout(5))
        >>> step = MixRewards(0.5)(batch)["next"]
        >>> step["reward"].allclose(step["extrinsic_reward"] + 0.5 * step["intrinsic_reward"])
        True
    """

    steps: Tensor

    def __init__(self, weight: float | Schedule, *, task_weight: float = 1.0, reward_key: NestedKey = "reward") -> None:
        super().__init__([], [get_sibling_key(reward_key, "extrinsic_reward"), reward_key], reward_key)
        if not callable(weight):
            check_range(0, weight=weight)
        check_range(0, task_weight=task_weight)
        self.weight = weight
        self.task_weight = task_weight
        self.add_state("steps", torch.tensor(0))

    @property
    def current_weight(self) -> float:
        """The coefficient of the bonus at the next step."""
        return self.weight(int(self.steps)) if callable(self.weight) else self.weight

    @torch.inference_mode(False)
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        self._drop_stale_task_reward(batch)
        next_tensordict = batch.get("next")
        if callable(self.weight) and next_tensordict.get(self.extrinsic_key, None) is None:
            return super().forward(batch)
        self.mix(next_tensordict, self.current_weight)  # Independent of step order, so it is valid for replay samples.
        return batch

    def _take_step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> None:
        if callable(self.weight):
            super()._take_step(tensordict, next_tensordict)
        else:
            self.mix(next_tensordict, self.weight)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return super()._inv_call(tensordict) if callable(self.weight) else tensordict

    def compute(self, rollout: Rollout) -> Sequence[Tensor]:
        assert callable(self.weight)
        env_count, step_count = rollout.start.shape
        first_step = int(self.steps)
        stride = env_count if self.update_state else 0
        weights = [self.weight(first_step + stride * step) for step in range(step_count)]
        self.steps = self.steps + stride * step_count
        return [torch.tensor(weights, dtype=torch.float64, device=self.steps.device).expand(env_count, step_count)]

    def _write(self, next_tensordict: TensorDictBase, results: list[Tensor]) -> None:
        self.mix(next_tensordict, weight=results[0])

    def mix(self, next_tensordict: TensorDictBase, weight: float | Tensor) -> None:
        """Write `extrinsic_reward` and the reward mixed with `weight` into a batch's "next" TensorDict."""
        extrinsic = next_tensordict.get(self.extrinsic_key, None)
        if extrinsic is None:
            extrinsic = get_tensor(next_tensordict, self.reward_key).clone()
        bonus = next_tensordict.get(get_sibling_key(self.reward_key, "normalized_intrinsic_reward"), None)
        if bonus is None:
            bonus = _check_finite(get_tensor(next_tensordict, get_sibling_key(self.reward_key, "intrinsic_reward")))
        task_term = extrinsic if self.task_weight == 1 else self.task_weight * extrinsic
        next_tensordict.set(self.extrinsic_key, extrinsic)
        next_tensordict.set(self.reward_key, task_term + (weight * bonus).to(bonus.dtype))
