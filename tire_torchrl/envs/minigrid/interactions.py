"""Count the changes to a MiniGrid grid, which the C-BET papers use to evaluate an exploration policy."""

import hashlib
from typing import Any

import gymnasium
import numpy as np
from minigrid.core.actions import Actions


class InteractionTracker(gymnasium.Wrapper):
    """Records an episode's distinct changes of the grid, each as a digest of the previous and the new grid.

    `changes` has all of them, moving obstacles included. `caused` has those where the agent changed the front cell.
    `posed_changes` has those on a pick-up, drop or toggle, each with the agent's pose, as in C-BET's code.
    `visits` `[row, column]` counts the steps that ended in each cell.
    """

    def reset(self, **kwargs: Any) -> Any:
        result = super().reset(**kwargs)
        self.changes: set[bytes] = set()
        self.caused: set[bytes] = set()
        self.posed_changes: set[tuple] = set()
        self._objects, self._encoding = self._snapshot_grid()
        self.visits = np.zeros((self.get_wrapper_attr("height"), self.get_wrapper_attr("width")), dtype=np.int64)
        return result

    def step(self, action: Any) -> Any:
        env: Any = self.unwrapped
        is_interaction = action in (Actions.pickup, Actions.drop, Actions.toggle)
        front_cell = self._encode_front_cell() if is_interaction else None
        result = super().step(action)
        self.visits[env.agent_pos[1], env.agent_pos[0]] += 1
        caused = is_interaction and front_cell != self._encode_front_cell()
        if caused or env.grid.grid != self._objects:  # comparing objects is much faster than encoding the grid
            previous_encoding = self._encoding
            self._objects, self._encoding = self._snapshot_grid()
            if self._encoding != previous_encoding:
                change = hashlib.blake2b(previous_encoding + self._encoding, digest_size=16).digest()
                self.changes.add(change)
                if is_interaction:
                    self.posed_changes.add((change, *map(int, env.agent_pos), env.agent_dir))
                if caused:
                    self.caused.add(change)
        return result

    def _snapshot_grid(self) -> tuple[list, bytes]:
        env: Any = self.unwrapped
        return list(env.grid.grid), env.grid.encode().tobytes()

    def _encode_front_cell(self) -> tuple | None:
        env: Any = self.unwrapped
        obj = env.grid.get(*env.front_pos)
        return None if obj is None else obj.encode()
