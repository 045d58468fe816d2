"""Deep Sea, the test of deep exploration of Osband et al. (2019), "Behaviour Suite for Reinforcement Learning"."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tire_torchrl.errors import check_integer

TOTAL_MOVE_COST = 0.01


class DeepSea(gymnasium.Env):
    """A one-hot grid in which each step descends a row, and moves left for free or right at a small cost.

    Only moving right at every step yields the reward of 1, so a random policy succeeds in 2 ** -size of its episodes.

    Args:
        size: The number of rows and columns, which is also the episode length.
        mapping_seed: Determines which of the two actions moves right in each cell. It is the same in every episode.
    """

    def __init__(self, size: int = 30, mapping_seed: int = 0) -> None:
        check_integer(size=size)
        self.size = size
        self.right_actions = np.random.default_rng(mapping_seed).integers(2, size=(size, size))
        self.observation_space = spaces.Box(0, 1, (size, size), np.float32)
        self.action_space = spaces.Discrete(2)
        self.row = self.column = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._make_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        moves_right = bool(action == self.right_actions[self.row, self.column])
        is_success = moves_right and self.column == self.size - 1
        reward = is_success - moves_right * TOTAL_MOVE_COST / self.size
        self.column = min(self.column + 1, self.size - 1) if moves_right else max(self.column - 1, 0)
        self.row += 1
        return self._make_observation(), reward, self.row == self.size, False, {"is_success": is_success}

    def _make_observation(self) -> np.ndarray:
        observation = np.zeros((self.size, self.size), np.float32)
        observation[self.row : self.row + 1, self.column] = 1  # It is all zeros after the last row.
        return observation
