"""A noisy TV: observation noise that is always novel and irrelevant to the task."""

from typing import Literal

import torch
from torch import Tensor, nn

from tire_torchrl.novelty.hashing import hash_rows

NoiseMode = Literal["always", "action", "always-objects", "action-objects"]

# MiniGrid's cell encoding is (type, color, state).
FLOOR_TYPE = 3
DOOR_TYPE = 4
OBJECT_TYPES = range(2, 10)  # wall, floor, door, key, ball, box, goal and lava
COLOR_COUNT = 6
DOOR_STATE_COUNT = 3
NOISE_ACTION = 6  # MiniGrid's `done`, which most tasks ignore


class NoisyTV(nn.Module):
    """Covers the farthest row of a MiniGrid view with random tiles: floor of 6 colors, or any of 60 objects.

    The pattern changes at every step, or in an "action" mode whenever the agent takes `NOISE_ACTION`.
    """

    noise_counter: Tensor
    tiles: Tensor

    def __init__(self, mode: NoiseMode, num_envs: int, seed: int) -> None:
        super().__init__()
        self.always_changes = mode.startswith("always")
        tiles = [
            (object_type, color, state)
            for object_type in (OBJECT_TYPES if mode.endswith("objects") else [FLOOR_TYPE])
            for color in range(COLOR_COUNT)
            for state in range(DOOR_STATE_COUNT if object_type == DOOR_TYPE else 1)
        ]
        self.register_buffer("tiles", torch.tensor(tiles, dtype=torch.uint8), persistent=False)
        self.register_buffer("noise_counter", hash_rows([torch.arange(num_envs), torch.full((num_envs,), seed)]))

    def update_noise(self, action: Tensor) -> None:
        self.noise_counter = self.noise_counter + (1 if self.always_changes else action.view(-1) == NOISE_ACTION)

    def forward(self, views: Tensor) -> Tensor:
        env_count, width = views.shape[:2]
        tile_ids = self.noise_counter[:, None] * width + torch.arange(width, device=views.device)
        noisy_views = views.clone()
        noisy_views[:, :, 0] = self.tiles[hash_rows([tile_ids.view(-1)]).view(env_count, width) % len(self.tiles)]
        return noisy_views
