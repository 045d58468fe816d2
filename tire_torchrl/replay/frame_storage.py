"""A replay storage that stores each frame once, and assembles frame stacks and n-step returns at sampling time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Storage

from tire_torchrl.agents.policy_encoders import select_input
from tire_torchrl.compat import make_unchecked_tensordict
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.replay.observation_layout import ObservationLayout
from tire_torchrl.transforms.rollout import count_episode_steps

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]
Rows = dict[str, Tensor]
"""Consecutive steps, `[time, env, ...]`, and under "start_frames" the first frame of each episode that they start."""


def allocate_in_memory(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


@dataclass
class SparseRingBuffer:
    """A growing ring buffer of the entries that only some steps have."""

    counter: str
    """The name of the column with the number of entries before each step."""
    ring: Tensor
    compute_mask: Callable[[Tensor], Tensor]
    """Maps the "age" column to a mask of the steps that have an entry."""
    count: int = 0

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.ring[indices % len(self.ring)]

    def append(self, oldest: int, first: int, entries: Tensor) -> None:
        """Write entries starting at index `first`, and retain those from index `oldest`."""
        self.count = first + len(entries)
        if self.count - oldest > len(self.ring):
            retained = torch.arange(oldest, first)
            grown = self.ring.new_zeros(math.ceil(1.25 * (self.count - oldest)), *self.ring.shape[1:])
            self.ring = grown.index_copy_(0, retained % len(grown), self[retained])
        self.ring[torch.arange(first, self.count) % len(self.ring)] = entries


class FrameStorage(Storage):
    """The newest steps of a batch of envs, in host memory, with the frames in the tensor from `allocate`.

    Extend its buffer with consecutive `[env, time]` batches, passed through `to_time_major`. Samples have the
    observation, `action` and `steps_to_next_obs`, and under "next" the observation, flags and `rewards`.

    Args:
        env: Of an Atari frame stack, only the newest frame is stored. Other observations are stored once each.
        size: Capacity in steps, rounded up to a multiple of the env count.
        rewards: Keys under "next" to store separately. A sample has the discounted n-step sum of each.
        n_step: Horizon of a sample. It is truncated at the episode's end and at the newest step.
        gamma: The discount within those steps.
        allocate: Returns the uninitialized tensor for the frames.
        history: Additional steps to retain before the oldest that can be sampled.
    """

    def __init__(
        self,
        env: BatchedEnv,
        size: int,
        rewards: Sequence[str] = ("reward",),
        n_step: int = 1,
        gamma: float = 0.99,
        allocate: Allocator = allocate_in_memory,
        history: int = 0,
    ) -> None:
        (self.env_count,) = env.batch_size
        self.input_keys = env.policy_keys
        self.length = math.ceil(size / self.env_count)
        super().__init__(self.length * self.env_count)
        self.layout = ObservationLayout(env.policy_input_spec)
        self.stack_size = env.task.descriptor.frame_stack_size
        frame_shape = (self.layout.size // self.stack_size,)
        self.rewards = list(rewards)
        self.n_step = n_step
        self.gamma = gamma
        self.row_count = self.length + self.stack_size + history  # The oldest step's stack needs earlier frames.
        shape = (self.row_count, self.env_count)
        action_spec = env.action_spec_unbatched
        self.columns = {
            "frame": allocate((*shape, *frame_shape), self.layout.dtype),  # newest frame of the next observation
            "action": torch.empty(*shape, *action_spec.shape, dtype=action_spec.dtype),
            "rewards": torch.empty(*shape, len(rewards)),
            "flags": torch.empty(*shape, 2, dtype=torch.bool),  # done, terminated
            "age": torch.empty(shape, dtype=torch.int32),  # 1 on an episode's first step
            "episodes": torch.empty(shape, dtype=torch.int64),  # number of episodes started before this step
        }
        starts = SparseRingBuffer(
            "episodes", torch.zeros(self.env_count, *frame_shape, dtype=self.layout.dtype), lambda age: age == 1
        )
        self.sparse = {"start_frames": starts}
        self._empty()

    def _empty(self) -> None:
        self.time = self.first = 0
        self.age = torch.zeros(self.env_count, dtype=torch.int32)

    @property
    def nbytes(self) -> int:
        """The size at capacity, excluding the start frames."""
        return sum(column.nbytes for column in self.columns.values())

    @property
    def oldest(self) -> int:
        """The time of the oldest stored row."""
        return max(self.first, self.time - self.row_count)

    def __len__(self) -> int:
        return min(self.time, self.length) * self.env_count

    def contains(self, item: Any) -> Any:
        return (item >= 0) & (item < len(self))

    def end_episodes(self) -> None:
        """Treat every env's next step as the first of an episode."""
        self.age = torch.zeros_like(self.age)

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        rows = {name: entry.cpu() for name, entry in self._extract_rows(data.view(-1, self.env_count)).items()}
        done = rows["flags"][..., 0]
        start = torch.cat([self.age[None] == 0, done[:-1]])
        rows["age"] = age = count_episode_steps(start.T, self.age).T.int().contiguous()
        self.age = age[-1] * ~done[-1]
        for name, sparse in self.sparse.items():
            mask = sparse.compute_mask(age)
            rows[sparse.counter] = sparse.count + mask.flatten().cumsum(0).view_as(age) - mask.long()
            rows[name] = rows[name][mask]
        self.append(rows)

    def _extract_rows(self, data: TensorDictBase) -> Rows:
        """Return the values to store of `[time, env]` steps. The sparse entries are not yet masked."""
        next_data = data.get("next")
        stack_shape = (*data.shape, self.stack_size, -1)
        return {
            "frame": self.layout.pack(select_input(next_data, self.input_keys)).reshape(stack_shape)[:, :, -1],
            "action": data.get("action"),
            "rewards": torch.cat([next_data.get(key) for key in self.rewards], -1),
            "flags": torch.cat([next_data.get("done"), next_data.get("terminated")], -1),
            "start_frames": self.layout.pack(select_input(data, self.input_keys)).reshape(stack_shape)[:, :, -1],
        }

    def append(self, rows: Rows) -> None:
        """Write the steps that follow the newest."""
        index = torch.arange(self.time, self.time + len(rows["age"])) % self.row_count
        for name, column in self.columns.items():
            column[index] = rows[name]
        self.time += len(index)
        for name, sparse in self.sparse.items():
            oldest = self.columns[sparse.counter][self.oldest % self.row_count, 0]
            sparse.append(int(oldest), int(rows[sparse.counter][0, 0]), rows[name])

    def read(self, first: int, last: int) -> Rows:
        """The rows from time `first` up to `last`, as `append` takes them."""
        rows = {name: column[torch.arange(first, last) % self.row_count] for name, column in self.columns.items()}
        for name, sparse in self.sparse.items():
            rows[name] = sparse[rows[sparse.counter][sparse.compute_mask(rows["age"])]]
        return rows

    def _locate(self, index: Any) -> tuple[Tensor, Tensor]:
        """The time and the env of the steps at these indices."""
        index = torch.as_tensor(index).view(-1)
        return self.time - 1 - (self.time - 1 - index // self.env_count) % self.length, index % self.env_count

    def get(self, index: Any) -> TensorDictBase:
        time, env = self._locate(index)
        times = time[:, None] + torch.arange(self.n_step)
        slots = self._get_slots(times, env[:, None])
        age = self._gather("age", slots)
        is_in_horizon = ((times < self.time) & (age == age[:, :1] + torch.arange(self.n_step))).cumprod(1)
        steps = is_in_horizon.sum(1)
        discounts = is_in_horizon * self.gamma ** torch.arange(self.n_step)
        rewards = torch.where(
            is_in_horizon[..., None] > 0, self._gather("rewards", slots) * discounts[..., None], 0
        ).sum(1)
        done, terminated = self._gather("flags", self._get_slots(time + steps - 1, env)).split(1, -1)
        next_entries = self._to_entries(self._get_stacks(time + steps - 1, env, age[:, 0] + steps - 1)) | {"done": done}
        next_entries |= {"terminated": terminated, **dict(zip(self.rewards, rewards.split(1, -1), strict=True))}
        entries = {
            **self._to_entries(self._get_stacks(time - 1, env, age[:, 0] - 1)),
            "action": self._gather("action", slots[:, 0]),
        }
        entries |= {"steps_to_next_obs": steps[:, None], "next": make_unchecked_tensordict(next_entries, time.shape)}
        return make_unchecked_tensordict(entries, time.shape)

    def _get_stacks(self, time: Tensor, env: Tensor, age: Tensor) -> Any:
        """Return the next observations at `time`, `age` steps into their episodes. Earlier frames are zero."""
        frame_lag = torch.arange(self.stack_size - 1, -1, -1)
        frames = self._gather("frame", self._get_slots(time[:, None] - frame_lag, env[:, None]))
        needs_padding = (age < self.stack_size).nonzero().view(-1)
        if len(needs_padding):
            episode = self._gather("episodes", self._get_slots(time + 1 - age, env)[needs_padding])
            frames[(frame_lag > age[:, None]).nonzero(as_tuple=True)] = 0
            frames[needs_padding, self.stack_size - 1 - age[needs_padding]] = self.sparse["start_frames"][episode]
        return self.layout.unpack(frames.flatten(1))

    def _to_entries(self, inputs: Any) -> dict[str, Any]:
        """Invert `select_input`."""
        return {self.input_keys[0]: inputs} if len(self.input_keys) == 1 else dict(inputs.items())

    def _get_slots(self, time: Tensor, env: Tensor) -> Tensor:
        return time % self.row_count * self.env_count + env

    def _gather(self, name: str, slots: Tensor) -> Tensor:
        return self.columns[name].flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)

    def state_dict(self) -> dict[str, Any]:
        """Excludes the rows, which are too large to copy at each checkpoint. Save those from `read`."""
        return {"age": self.age.clone()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.age = state_dict["age"]


def to_time_major(batch: TensorDictBase, *keys: str) -> TensorDictBase:
    """Select the entries that a storage needs from an `[env, time]` batch, and flatten them in slot order."""
    return batch.select(*keys, "action", "next").transpose(0, 1).reshape(-1)
