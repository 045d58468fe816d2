"""Inverse and forward dynamics models in feature space."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tire_torchrl.errors import InputError
from tire_torchrl.models.networks import MLP, EnsembleMLP
from tire_torchrl.static_shapes import call_on_host
from tire_torchrl.transforms.rollout import Rollout

DEFAULT_MAX_ACTION_COUNT = 32
"""The one-hot size of a discrete action. A batch has no action spec, and all integration points must use one size."""

ActionCounts = int | Sequence[int]
"""The maximum number of discrete actions, or the number of categories of each component of a multi-discrete action."""


def encode_actions(rollout: Rollout, max_action_count: ActionCounts) -> tuple[Tensor, list[int]]:
    """The actions as `[env, time, size]` floats, and the sizes of the one-hot codes in them.

    A single integer is one-hot encoded, as is each component if `max_action_count` is a sequence. Any other action,
    including a one-hot one, is treated as a vector, and has no codes.
    """
    if rollout.action is None:
        raise InputError("this bonus needs the action, but the data has no tensor under 'action'; add it")
    action = rollout.action.reshape(*rollout.start.shape, -1)
    if isinstance(max_action_count, Sequence):
        code_sizes = list(max_action_count)
    elif action.is_floating_point() or action.shape[-1] > 1:
        return action.float(), []
    else:
        code_sizes = [max_action_count]
    if action.is_floating_point() or action.shape[-1] != len(code_sizes):
        raise InputError(
            f"choices={max_action_count} describes {len(code_sizes)} integers, but an action has {action.shape[-1]} "
            f"of {action.dtype}; give one count per component of a multi-discrete action"
        )
    codes = []
    for component, code_size in zip(action.long().unbind(-1), code_sizes, strict=True):
        call_on_host(partial(_check_max_action, code_size, max_action_count), component.max())
        codes.append(component[..., None] == torch.arange(code_size, device=component.device))
    return torch.cat(codes, -1).float(), code_sizes


def _check_max_action(code_size: int, max_action_count: ActionCounts, max_action: Tensor) -> None:
    if max_action >= code_size:
        raise InputError(
            f"action {int(max_action)} is out of range for choices={max_action_count}; "
            "set choices to the number of actions"
        )


class InverseModel(nn.Module):
    """Predicts the action from the features before and after it."""

    def __init__(self, hidden_size: int, seed: int, max_action_count: ActionCounts) -> None:
        super().__init__()
        self.max_action_count = max_action_count
        self.network = MLP(hidden_size, seed)

    def forward(self, features: Tensor, next_features: Tensor, rollout: Rollout) -> Tensor:
        """The mean loss: the cross-entropy of each discrete component, and half the squared error for vectors."""
        action, code_sizes = encode_actions(rollout, self.max_action_count)
        prediction = self.network(torch.cat([features, next_features], -1), action.shape[-1])
        if not code_sizes:
            return (0.5 * (prediction - action).square()).sum(-1).mean()
        log_probabilities = torch.cat([logits.log_softmax(-1) for logits in prediction.split(code_sizes, -1)], -1)
        return -(log_probabilities * action).sum(-1).mean()


class ForwardModel(nn.Module):
    """Predicts the next features `[env, time, size]`. With `member_count`, they are `[member, env, time, size]`."""

    def __init__(
        self, hidden_size: int, seed: int, max_action_count: ActionCounts, member_count: int | None = None
    ) -> None:
        super().__init__()
        self.max_action_count = max_action_count
        self.member_count = member_count
        self.network = (MLP if member_count is None else EnsembleMLP)(hidden_size, seed)

    def forward(self, features: Tensor, rollout: Rollout) -> Tensor:
        inputs = self._append_actions(features, rollout)
        if self.member_count is None:
            return self.network(inputs, features.shape[-1])
        member_inputs = inputs.flatten(0, 1).expand(self.member_count, -1, -1)
        return self.network(member_inputs, features.shape[-1]).unflatten(1, inputs.shape[:2])

    def predict_steps(self, step_indices: Tensor, features: Tensor, rollout: Rollout) -> Tensor:
        """Each member's predictions for its row of `step_indices` `[member, n]`, which index the flattened rollout."""
        return self.network(self._append_actions(features, rollout).flatten(0, 1)[step_indices], features.shape[-1])

    def _append_actions(self, features: Tensor, rollout: Rollout) -> Tensor:
        return torch.cat([features, encode_actions(rollout, self.max_action_count)[0]], -1)
