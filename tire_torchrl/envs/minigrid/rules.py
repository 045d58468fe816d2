"""The rules of tasks whose outcome the transition table cannot express: it depends on the level or on other cells.

A rule runs on every step of its tasks, so it has static shapes and reads no tensor on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrid import envs
from minigrid.core.actions import Actions
from minigrid.core.world_object import Ball, Box, Door, Key
from minigrid.envs.babyai import goto
from minigrid.envs.babyai.core import verifier
from minigrid.minigrid_env import MiniGridEnv

from tire_torchrl.envs.minigrid.cells import EMPTY, encode_cell

if TYPE_CHECKING:  # Level workers import this module, and must not load torch.
    from torch import Tensor

FlatIndexFunction = Callable[[int, int], int]
Outcome = tuple["Tensor", "Tensor"]
"""Terminated and success, as booleans `[env]`."""

OBJECT_CLASSES = {"key": Key, "ball": Ball, "box": Box}
OPEN_RED_DOOR = encode_cell(Door("red", is_open=True))
OPEN_BLUE_DOOR = encode_cell(Door("blue", is_open=True))


class StepState(NamedTuple):
    """The state after an action. Tensors are `[env]` unless stated, and a position is an index in one env's grid."""

    grids: Tensor
    """`[env, cell]`."""
    fields: Tensor
    """`[env, field_count]`, from `Rule.encode_fields`."""
    action: Tensor
    position: Tensor
    direction: Tensor
    previous_carried: Tensor
    carried: Tensor
    forward_offsets: Tensor
    """`[4]`: the change of position for each direction."""
    neighbor_offsets: Tensor
    """`[9]`: the offsets of a 3 x 3 square."""

    def get_front_position(self) -> Tensor:
        return self.position + self.forward_offsets.index_select(0, self.direction)

    def get_adjacent_positions(self) -> Tensor:
        return self.position[:, None] + self.forward_offsets


class Rule:
    """Replaces the transition table's termination and success, which are always false on the rule's tasks."""

    field_count: int
    requires_terminals = False
    """Whether the engine is exact only if episodes end at their terminal step."""

    def encode_fields(self, env: Any, to_flat_index: FlatIndexFunction) -> list[int]:
        """Return the `field_count` constants of the current level of Farama's `env`."""
        raise NotImplementedError

    def convert_action(self, action: Tensor) -> Tensor:
        return action

    def compute_outcome(self, state: StepState) -> Outcome:
        raise NotImplementedError


class FetchRule(Rule):
    """Picking up any object terminates. It is a success if the object has the target's type and color."""

    field_count = 1

    def encode_fields(self, env: Any, to_flat_index: FlatIndexFunction) -> list[int]:
        return [_encode_object(env.targetType, env.targetColor)]

    def compute_outcome(self, state: StepState) -> Outcome:
        return state.carried != EMPTY, state.carried == state.fields[:, 0]


class GoToDoorRule(Rule):
    """`toggle` and `done` terminate. `done` is a success in a cell adjacent to the target door."""

    field_count = 1
    requires_terminals = True  # the doors are in the outer wall, so an agent that has opened one can leave the grid

    def encode_fields(self, env: Any, to_flat_index: FlatIndexFunction) -> list[int]:
        return [to_flat_index(*env.target_pos)]

    def compute_outcome(self, state: StepState) -> Outcome:
        return _compute_done_outcome(state, state.get_adjacent_positions())


class GoToObjectRule(Rule):
    """As `GoToDoorRule`, but the target may have been moved, so cells are compared instead of positions."""

    field_count = 1

    def encode_fields(self, env: Any, to_flat_index: FlatIndexFunction) -> list[int]:
        return [_encode_object(env.targetType, env.target_color)]

    def compute_outcome(self, state: StepState) -> Outcome:
        return _compute_done_outcome(state, state.grids.gather(1, state.get_adjacent_positions()))


class PutNearRule(Rule):
    """Picking up another object terminates, and so does `drop`. A drop in the target's 3 x 3 square is a success."""

    field_count = 3

    def encode_fields(self, env: Any, to_flat_index: FlatIndexFunction) -> list[int]:
        moved_code = _encode_object(env.move_type, env.moveColor)
        return [moved_code, _encode_object(env.target_type, env.target_color), to_flat_index(*env.target_pos)]

    def compute_outcome(self, state: StepState) -> Outcome:
        moved_code, target_code, target_position = state.fields.unbind(1)
        is_carrying = state.carried != EMPTY
        is_drop_attempt = (state.action == Actions.drop) & (state.previous_carried != EMPTY)
        has_target = state.grids.gather(1, target_position[:, None])[:, 0] == target_code
        is_near = ((state.get_front_position() - target_position)[:, None] == state.neighbor_offsets).any(1)
        terminated = is_drop_attempt | (is_carrying & (state.carried != moved_code))
        return terminated, is_drop_attempt & ~is_carrying & has_target & is_near


class RedBlueDoorsRule(Rule):
    """Opening the blue door terminates. It is a success if the red door is open."""

    field_count = 2

    def encode_fields(self, env: Any, to_flat_index: FlatIndexFunction) -> list[int]:
        indices = [env.grid.grid.index(door) for door in (env.red_door, env.blue_door)]
        return [to_flat_index(index % env.width, index // env.width) for index in indices]

    def compute_outcome(self, state: StepState) -> Outcome:
        red_door, blue_door = state.grids.gather(1, state.fields).unbind(1)
        terminated = blue_door == OPEN_BLUE_DOOR
        return terminated, terminated & (red_door == OPEN_RED_DOOR)


class MemoryRule(Rule):
    """The cell before either object terminates, and the matching one is a success. `pickup` acts as `toggle`."""

    field_count = 2

    def encode_fields(self, env: Any, to_flat_index: FlatIndexFunction) -> list[int]:
        return [to_flat_index(*env.success_pos), to_flat_index(*env.failure_pos)]

    def convert_action(self, action: Tensor) -> Tensor:
        return action.masked_fill(action == Actions.pickup, Actions.toggle)

    def compute_outcome(self, state: StepState) -> Outcome:
        is_reached = state.position[:, None] == state.fields
        return is_reached.any(1), is_reached[:, 0]


class BabyAIGoToRule(Rule):
    """Facing any object of the target's type and color is a success. The fields are its codes in a door's 3 states.

    BabyAI compares positions. That is equivalent, since no level starts with a movable object in front of the agent.
    """

    field_count = 3

    def encode_fields(self, env: Any, to_flat_index: FlatIndexFunction) -> list[int]:
        target = env.instrs.desc
        if target.type != "door":
            return [_encode_object(target.type, target.color)] * self.field_count
        doors = Door(target.color), Door(target.color, is_open=True), Door(target.color, is_locked=True)
        return [encode_cell(door) for door in doors]

    def compute_outcome(self, state: StepState) -> Outcome:
        success = (state.grids.gather(1, state.get_front_position()[:, None]) == state.fields).any(1)
        return success, success


def _encode_object(object_type: str, color: str) -> int:
    return encode_cell(OBJECT_CLASSES[object_type](color))


def _compute_done_outcome(state: StepState, adjacent_values: Tensor) -> Outcome:
    is_done = state.action == Actions.done
    return is_done | (state.action == Actions.toggle), is_done & (adjacent_values == state.fields).any(1)


BABYAI_GO_TO_CLASSES = (
    goto.GoTo,
    goto.GoToDoor,
    goto.GoToImpUnlock,
    goto.GoToLocal,
    goto.GoToObj,
    goto.GoToObjDoor,
    goto.GoToRedBall,
    goto.GoToRedBallGrey,
    goto.GoToRedBallNoDists,
    goto.GoToRedBlueBall,
)
RULES: dict[type, Rule] = {
    envs.FetchEnv: FetchRule(),
    envs.GoToDoorEnv: GoToDoorRule(),
    envs.GoToObjectEnv: GoToObjectRule(),
    envs.PutNearEnv: PutNearRule(),
    envs.RedBlueDoorEnv: RedBlueDoorsRule(),
    envs.MemoryEnv: MemoryRule(),
    **dict.fromkeys(BABYAI_GO_TO_CLASSES, BabyAIGoToRule()),
}


def find_rule(env: MiniGridEnv) -> Rule | None:
    """Return the rule of the exact class of `env`. `BABYAI_DONE_ACTIONS` selects a verifier that has no rule."""
    return None if verifier.use_done_actions and type(env) in BABYAI_GO_TO_CLASSES else RULES.get(type(env))
