"""A one-byte code for each possible cell content, and MiniGrid's rules as lookup tables over those codes.

Level workers import this module, so only the functions that build tensors load torch.
"""

from functools import cache
from typing import TYPE_CHECKING

from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_NAMES, OBJECT_TO_IDX
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, Wall, WorldObj

if TYPE_CHECKING:
    from torch import Tensor

Cell = tuple[WorldObj | None, bool]
"""An object, and whether picking it up or opening it solves the task."""

VIEW_SIZE = 7
EMPTY = 1  # code 0 is a cell that is not visible
OPAQUE = 128  # the top bit of a code is set if the cell occludes the view


def _get_signature(obj: WorldObj | None, is_target: bool) -> tuple:
    return () if obj is None else (obj.encode(), _get_signature(obj.contains, False), is_target)


def _enumerate_cells() -> dict[int, Cell]:
    cells: list[Cell] = [(None, False), (Lava(), False)]
    for color in COLOR_NAMES:
        cells += [(cls(color), False) for cls in (Wall, Floor, Goal)]
        cells += [(Box(color, Key(key_color)), False) for key_color in COLOR_NAMES]
        doors = [Door(color), Door(color, is_open=True), Door(color, is_locked=True)]
        cells += [(obj, target) for obj in (Key(color), Ball(color), Box(color), *doors) for target in (False, True)]
    transparent = [cell for cell in cells if cell[0] is None or cell[0].see_behind()]
    return dict(enumerate(transparent, EMPTY)) | dict(
        enumerate((cell for cell in cells if cell not in transparent), OPAQUE)
    )


CELLS = _enumerate_cells()
_CODES = {_get_signature(*cell): code for code, cell in CELLS.items()}


def encode_cell(obj: WorldObj | None, is_target: bool = False) -> int:
    """Return the code of one of Farama's objects."""
    return _CODES[_get_signature(obj, is_target)]


WALL = encode_cell(Wall())
GOAL = encode_cell(Goal())
OBSTACLE = encode_cell(Ball())


@cache
def build_observation_table() -> "Tensor":
    """Return `[code, 3]`: the type, color and state that the agent observes."""
    import torch

    table = torch.zeros(256, 3, dtype=torch.uint8)
    for code, (obj, _) in CELLS.items():
        table[code] = torch.tensor((OBJECT_TO_IDX["empty"], 0, 0) if obj is None else obj.encode())
    return table


@cache
def build_transition_table() -> "Tensor":
    """Return `[action, front, carried, 6]`: next front, next carried, moves, right turns, terminated and success."""
    import torch

    table = torch.zeros(len(Actions), 256, 256, 6, dtype=torch.uint8).numpy()
    front, carried, moves, turns, terminated, success = table.transpose(3, 0, 1, 2)
    front[:] = torch.arange(256)[:, None].numpy()
    carried[:] = range(256)
    turns[Actions.left] = 3
    turns[Actions.right] = 1
    moves[Actions.forward, EMPTY] = 1
    for code, (obj, is_target) in CELLS.items():
        if obj is None:
            continue
        moves[Actions.forward, code] = obj.can_overlap()
        success[Actions.forward, code] = isinstance(obj, Goal)
        terminated[Actions.forward, code] = isinstance(obj, Lava)
        if obj.can_pickup():
            table[Actions.pickup, code, EMPTY, :2] = EMPTY, code  # swaps the front and carried cells
            table[Actions.drop, EMPTY, code, :2] = code, EMPTY
            success[Actions.pickup, code, EMPTY] = is_target
        if isinstance(obj, Box):
            front[Actions.toggle, code] = encode_cell(obj.contains)
        if isinstance(obj, Door):
            required = encode_cell(Key(obj.color)) if obj.is_locked else slice(None)
            front[Actions.toggle, code, required] = encode_cell(Door(obj.color, is_open=not obj.is_open), is_target)
            success[Actions.toggle, code, required] = is_target and not obj.is_open
    terminated |= success
    return torch.from_numpy(table)
