"""Join consecutive batches into sequences that are longer than a rollout."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

MAX_ENV_COUNT = 16  # as in the code of DEIR and ETD
MAX_BYTES = 2**27  # The window is part of every checkpoint.


class SequenceWindow:
    """The latest `length` steps of the first few envs. Its shape is fixed by the first batch."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.steps: TensorDictBase | None = None

    def extend(self, batch: TensorDictBase) -> TensorDictBase:
        """Append an `[env, time]` batch with at most `length` time steps, and return the `[env, length]` window."""
        step_count = batch.shape[1]
        if self.steps is None:
            # Copies of the first batch fill the window. A loss detects the discontinuity between two of them.
            sequence_bytes = self.length * batch[0, 0].bytes(count_duplicates=True)
            env_count = max(1, min(MAX_ENV_COUNT, MAX_BYTES // sequence_bytes))
            time_indices = torch.arange(-self.length, 0, device=batch.device) % step_count
            self.steps = batch[:env_count][:, time_indices].clone()
            return self.steps
        if self.steps.device != batch.device:  # loaded from a checkpoint
            self.steps = self.steps.to(batch.device)
        return self.steps.update_(torch.cat([self.steps[:, step_count:], batch[: len(self.steps)]], 1))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": None if self.steps is None else self.steps.to_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = None if state["steps"] is None else TensorDict(state["steps"]).auto_batch_size_(2)
