"""Ignore the channels of a binary grid whose objects move without any action, such as MinAtar's ball."""

import torch
from torch import Tensor

from tire_torchrl.models.observation_format import ObservationFormat
from tire_torchrl.novelty.novel_fraction import MAX_NOVEL_FRACTION, MIN_NOVEL_FRACTION, compute_novel_fraction
from tire_torchrl.transforms.state import Stateful


class ChannelMask(Stateful):
    """Sets the ignored channels of grids `[..., *shape]` to 0. It is the identity until `fit` ignores one."""

    is_kept: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("is_kept", torch.zeros(0, dtype=torch.bool))  # broadcasts to a grid

    def forward(self, grids: Tensor) -> Tensor:
        return grids * self.is_kept if self.is_kept.numel() else grids

    def fit(
        self, format_: ObservationFormat, random_grids: Tensor, episode_ids: Tensor, noop_grids: Tensor, is_idle: Tensor
    ) -> None:
        """Ignore the channels that change most often at idle steps, until at most `MAX_NOVEL_FRACTION` are new.

        Args:
            format_: The format of the grids, which has a `channel_axis`.
            random_grids: The next observations of a random rollout, `[env, time, *shape]`.
            episode_ids: The episode id of each of its steps, `[env, time]`.
            noop_grids: The next observations of a rollout with long runs of no-ops.
            is_idle: `[env, time]`, the steps of `noop_grids` that are neither a reset nor affected by an action.
        """
        assert format_.channel_axis is not None
        is_changed = (noop_grids[:, 1:] != noop_grids[:, :-1])[is_idle[:, 1:]]
        change_counts = is_changed.movedim(format_.channel_axis, 0).flatten(2).any(2).sum(1)
        is_kept = torch.ones_like(change_counts, dtype=torch.bool).view(-1, *[1] * (-1 - format_.channel_axis))
        fraction = compute_novel_fraction(random_grids, episode_ids)
        first_step_fraction = len(episode_ids.unique()) / episode_ids.numel()  # the result for a constant grid
        for channel in change_counts.argsort(descending=True, stable=True):
            if fraction <= MAX_NOVEL_FRACTION or not change_counts[channel]:
                return
            is_kept = is_kept.index_fill(0, channel, False)
            fraction = compute_novel_fraction(random_grids * is_kept, episode_ids)
            if fraction - first_step_fraction < MIN_NOVEL_FRACTION:
                return  # This is the agent's own channel, and the zero action is not a no-op.
            self.is_kept = is_kept


def is_binary_grid(format_: ObservationFormat, observations: Tensor) -> bool:
    """Whether `observations` are grids with channels, whose values are all 0 or 1."""
    has_channels = format_.is_grid and format_.channel_axis is not None
    return has_channels and bool(((observations == 0) | (observations == 1)).all())
