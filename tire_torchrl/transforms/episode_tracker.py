"""Track each env's episode across steps and batches."""

from collections.abc import Sequence

import torch
from tensordict.utils import expand_as_right
from torch import Tensor

from tire_torchrl.errors import InputError
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.transforms.rollout import count_episode_steps
from tire_torchrl.transforms.state import Stateful


class EpisodeTracker(Stateful):
    """Stores each env's episode step, its latest observations, and the collector's trajectory id."""

    elapsed: Tensor
    trajectory: Tensor

    def __init__(self, observation_count: int) -> None:
        super().__init__()
        self.add_env_state("elapsed")  # The latest episode step, negated if that step was done.
        self.add_env_state("trajectory")  # The trajectory id plus 1, or 0 if there is none.
        self._observation_names = [f"observation_{index}" for index in range(observation_count)]
        for name in self._observation_names:
            self.add_env_state(name)

    @property
    def env_count(self) -> int:
        return len(self.elapsed)

    @property
    def observations(self) -> list[Tensor]:
        """The latest observations `[env, ...]`. An env's root entries differ if later transforms modify them."""
        return [getattr(self, name) for name in self._observation_names]

    def end_episodes(self) -> None:
        """Treat every env's next step as the first of an episode."""
        self.elapsed = torch.zeros_like(self.elapsed)

    def begin_episodes(self, observations: Sequence[Tensor], mask: Tensor | None) -> None:
        """Start episodes where `mask` is true, or in all envs. Rows of `observations` outside `mask` may be stale."""
        if mask is None:
            self.end_episodes()
        else:
            self.elapsed = self.elapsed * ~mask
            pairs = zip(observations, self.observations, strict=True)
            observations = [torch.where(expand_as_right(mask, new), new, old) for new, old in pairs]
        self._store_observations(observations)

    def detect_implicit_resets(
        self, observations: Sequence[Tensor], is_init: Tensor | None, ids: Tensor | None, require_continuity: bool
    ) -> Tensor:
        """Find episode starts that no `done` precedes, such as the reset in every `env.rollout`.

        Args:
            observations: The batch's root observations.
            is_init: The episode starts that the batch marks, if it marks any.
            ids: The collector's trajectory ids, if the batch has them.
            require_continuity: Raise an error if `ids` or `is_init` show that steps of an episode are missing.

        Returns:
            A mask of shape `[env, time]`, or `[env, 1]` for the first step only.
        """
        has_changed = torch.zeros_like(self.elapsed, dtype=torch.bool)
        for observation, latest in zip(observations, self.observations, strict=True):
            if latest.shape == observation[:, 0].shape:
                has_changed |= (observation[:, 0] != latest).reshape(self.env_count, -1).any(1)
        if ids is None and is_init is None:  # A reset may repeat one env's last observation, but rarely all envs'.
            return (has_changed & (self.elapsed > 0)).any().expand(self.env_count, 1)
        starts = torch.zeros_like(ids, dtype=torch.bool) if is_init is None else is_init.clone()  # type: ignore[arg-type]
        # Without `is_init`, a changed observation under the same id is a reset, as with `reset_at_each_iter`.
        is_interrupted = has_changed & (is_init is not None)
        if ids is not None:
            has_same_id = ids[:, 0] + 1 == self.trajectory
            self.elapsed = torch.where(has_same_id, self.elapsed.abs(), self.elapsed)  # `set_truncated` resets no env.
            is_interrupted |= ~has_same_id & (self.trajectory > 0)
            starts[:, 1:] |= ids.diff() != 0
        is_interrupted &= (self.elapsed > 0) & ~starts[:, 0]
        if require_continuity and self.update_state:
            call_on_host(_check_continuity, is_interrupted)
        starts[:, 0] |= is_interrupted | has_changed
        return starts

    def find_env_indices(self, ids: Tensor) -> Tensor:
        """Return, for each trajectory id, the index of the env that is running it, or -1."""
        is_found, index = (ids[:, None] + 1 == self.trajectory).max(1)
        return torch.where(is_found, index, -1)

    def compute_episode_steps(self, done: Tensor, implicit_resets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return `start` and `episode_step` for the next `[env, time]` steps."""
        elapsed = self.elapsed.clamp(min=0)[:, None]
        if implicit_resets is None:  # A single step on an env, which reports its resets.
            return elapsed == 0, elapsed + 1
        start = torch.cat([elapsed == 0, done[:, :-1]], 1)
        start[:, : implicit_resets.shape[1]] |= implicit_resets
        return start, count_episode_steps(start, elapsed[:, 0])

    def advance(
        self, episode_step: Tensor, done: Tensor, next_observations: Sequence[Tensor], ids: Tensor | None
    ) -> None:
        """Store the last of these `[env, time]` steps."""
        self.elapsed = torch.where(done, -episode_step, episode_step)[:, -1]
        self._store_observations([observation[:, -1] for observation in next_observations])
        if ids is not None:
            self.trajectory = ids[:, -1] + 1

    def _store_observations(self, observations: Sequence[Tensor]) -> None:
        for name, observation in zip(self._observation_names, observations, strict=True):
            setattr(self, name, observation.detach().clone())


def _check_continuity(is_interrupted: Tensor) -> None:
    if is_interrupted.any():
        raise InputError(
            f"the batch does not continue the episode of env {int(is_interrupted.nonzero()[0])} from the previous "
            "batch; if workers take turns, put the bonus on each worker's env; after a reset, call end_episodes(); "
            "to restart such episodes anyway, call allow_discontinuous_batches()"
        )


def infer_episode_steps(
    observations: Sequence[Tensor], done: Tensor, next_observations: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return `start` and `episode_step` for steps in any order, without state.

    A step continues an episode only if its observations equal the next observations of the previous step.
    """
    start = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], 1)
    for values, next_values in zip(observations, next_observations, strict=True):
        start[:, 1:] |= (values[:, 1:] != next_values[:, :-1]).unsqueeze(-1).flatten(2).view(torch.uint8).amax(-1) > 0
    return start, count_episode_steps(start, start.new_zeros(len(start), dtype=torch.int64))
