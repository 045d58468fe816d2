"""The `[env, time]` rollout that is the input of every bonus, and scans over its episodes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from tensordict import NestedKey
from torch import Tensor

from tire_torchrl.static_shapes import find_candidates


@dataclass(frozen=True)
class Rollout:
    """Consecutive steps of a batch of envs. The shape of every tensor begins with `[env, time]`.

    The base class builds it and passes it to `bonus` and `loss`.

    Args:
        observations: The observations before the action, one tensor for each of `in_keys`.
        next_observations: The observations after the action. On an episode's last step, its true final observations.
        action: The action, or None if the data has none.
        read: Returns any other entry under "next" by key, such as the task reward.
        done: True on an episode's last step.
        terminated: True where the task ended the episode rather than a step limit.
        start: True on an episode's first step, where `observations` hold the start state.
        episode_step: 1 on an episode's first step. It keeps counting across rollouts.

    Examples:
        >>> class EpisodeStep(IntrinsicReward):
        ...     def bonus(self, rollout: Rollout):
        ...         return rollout.episode_step
        >>> batch = EpisodeStep(["observation"])(make_env("MiniGrid-Empty-8x8-v0").rollout(3))
        >>> batch["next", "intrinsic_reward"].flatten().tolist()
        [1.0, 2.0, 3.0]
    """

    observations: tuple[Tensor, ...]
    next_observations: tuple[Tensor, ...]
    action: Tensor | None
    read: Callable[[NestedKey], Tensor]
    done: Tensor
    terminated: Tensor
    start: Tensor
    episode_step: Tensor

    @property
    def observation(self) -> Tensor:
        """The first of `observations`."""
        return self.observations[0]

    @property
    def next_observation(self) -> Tensor:
        """The first of `next_observations`."""
        return self.next_observations[0]

    def scalar(self, key: NestedKey) -> Tensor:
        """Return the entry `key` under "next", which has one value per step, with shape `[env, time]`."""
        return self.read(key).reshape(*self.start.shape, -1)[..., 0]

    def encoded(self, encode: Callable[[Sequence[Tensor]], Tensor]) -> tuple[Tensor, Tensor]:
        """Return `encode(observations)` and `encode(next_observations)`. Each shared observation is encoded once."""
        shape, step_count = self.start.shape, self.start.numel()
        is_unshared = self.start.clone()  # True where the observation is not the previous step's next observation.
        is_unshared[:, 0].fill_(True)
        index = find_candidates(is_unshared)
        pairs = zip(self.observations, self.next_observations, strict=True)
        inputs = [torch.cat([next_values.flatten(0, 1), values[index]])[None] for values, next_values in pairs]
        features = encode(inputs).squeeze(0)
        all_rows = torch.arange(-1, len(features), device=is_unshared.device)
        shared_rows = all_rows[:step_count].view(shape)
        rows = shared_rows.index_put(index, all_rows[step_count + 1 :]).where(is_unshared, shared_rows).flatten()
        return features.index_select(0, rows).unflatten(0, shape), features[:step_count].unflatten(0, shape)


def split_at_episode_starts(rollout: Rollout) -> Iterator[Rollout]:
    """Yield consecutive segments of `rollout`, in each of which episodes start at the first step only."""
    start_steps = (rollout.start[:, 1:].any(0).nonzero().flatten() + 1).tolist()
    for begin, end in pairwise([0, *start_steps, None]):
        yield select_steps(rollout, slice(begin, end))


def select_steps(rollout: Rollout, steps: slice) -> Rollout:
    """Return the time steps `steps` of every env."""
    return Rollout(
        observations=tuple(values[:, steps] for values in rollout.observations),
        next_observations=tuple(values[:, steps] for values in rollout.next_observations),
        action=None if rollout.action is None else rollout.action[:, steps],
        read=lambda key: rollout.read(key)[:, steps],
        done=rollout.done[:, steps],
        terminated=rollout.terminated[:, steps],
        start=rollout.start[:, steps],
        episode_step=rollout.episode_step[:, steps],
    )


def apply_in_chunks(function: Callable[..., Tensor], chunk_length: int, *tensors: Tensor) -> Tensor:
    """Call `function` on consecutive chunks of `[env, time, ...]` tensors, and concatenate the results over time."""
    if tensors[0].shape[1] <= chunk_length:
        return function(*tensors)
    chunks = zip(*(tensor.split(chunk_length, 1) for tensor in tensors), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks], 1)


def count_episode_steps(start: Tensor, carry: Tensor) -> Tensor:
    """Return each step's 1-based index in its episode. `carry` `[env]` is the index of the step before the rollout."""
    time = torch.arange(start.shape[1], device=start.device)
    return time + 1 - torch.where(start, time, -carry[:, None]).cummax(1).values


def gather_at_episode_start(values: Tensor, start: Tensor, carry: Tensor) -> Tensor:
    """Return, for each step, the value at its episode's first step, or `carry` `[env]` if that precedes the rollout."""
    if start.shape[1] == 1:
        return torch.where(start, values, carry[:, None])
    start_index = (start * torch.arange(1, start.shape[1] + 1, device=start.device)).cummax(1).values
    return torch.cat([carry[:, None], values], 1).gather(1, start_index)


def compute_episode_cumsum(values: Tensor, start: Tensor, carry: Tensor) -> Tensor:
    """Return, for each step, the sum over its episode so far. `carry` `[env]` is the sum before the rollout."""
    if start.shape[1] == 1:
        return values.addcmul(carry[:, None], ~start)
    total = values.cumsum(1)
    return total - gather_at_episode_start(total - values, start, -carry)
