"""The agent's 7 x 7 view of a batch of grids."""

from functools import cache

import torch
from minigrid.core.constants import DIR_TO_VEC
from torch import Tensor, nn

from tire_torchrl.envs.minigrid.cells import VIEW_SIZE, build_observation_table

ALL_COLUMNS = 2**VIEW_SIZE - 1
LOW_BITS = 0x0001010101010101  # the lowest bit of seven bytes


class View(nn.Module):
    """Computes views with each column of seven cells packed in one int64, so most work is on 7 numbers, not 49.

    Args:
        stride: The distance between adjacent columns in the flat grid.
    """

    forward_offsets: Tensor
    offsets: Tensor
    columns: Tensor
    visibility_table: Tensor
    pair_observations: Tensor

    def __init__(self, stride: int) -> None:
        super().__init__()
        forward_offsets = torch.tensor([int(x) * stride + int(y) for x, y in DIR_TO_VEC])
        lateral = torch.arange(VIEW_SIZE)[:, None] - VIEW_SIZE // 2
        depth = (VIEW_SIZE - 1 - torch.arange(VIEW_SIZE + 1)).clamp(min=0)  # the eighth cell only pads the int64
        offsets = forward_offsets[:, None, None] * depth + forward_offsets.roll(-1)[:, None, None] * lateral
        code_pairs = torch.arange(2**16).to(torch.uint16).view(torch.uint8).long()
        tables = {
            "forward_offsets": forward_offsets,
            "offsets": offsets.flatten(1).int(),
            "columns": torch.arange(VIEW_SIZE),
            "visibility_table": _build_visibility_table(),
            "pair_observations": build_observation_table()[code_pairs].view(-1, 6),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def compute_visible_cells(
        self, grids: Tensor, position: Tensor, direction: Tensor, carried: Tensor, occlusion_mask: Tensor
    ) -> Tensor:
        """Return the visible codes `[env, 7, 7]` of flat `grids`. `occlusion_mask` is -1, or 0 for no occlusion."""
        env_count = position.shape[0]
        columns = self.columns
        visibility_table = self.visibility_table
        index = self.offsets.index_select(0, direction).add_(position.int().view(-1, 1))
        cells = grids.index_select(0, index.view(-1)).view(env_count, VIEW_SIZE, VIEW_SIZE + 1)
        packed = cells.view(torch.int64).view(env_count, VIEW_SIZE)
        # In `opaque` and `visible`, bit x of byte y represents cell (x, y).
        opaque = (packed >> 7).bitwise_and_(LOW_BITS).bitwise_left_shift_(columns).sum(1).bitwise_and_(occlusion_mask)
        rows = opaque.view(torch.uint8).view(env_count, -1).t().to(torch.int32, memory_format=torch.contiguous_format)
        table_indices = rows[:-1].add(rows[1:], alpha=2**VIEW_SIZE).unbind()
        row_masks = torch.full_like(rows, 1 << VIEW_SIZE // 2)  # the eighth row makes the agent's cell visible
        masks = row_masks.unbind()
        for y in reversed(range(VIEW_SIZE)):
            torch.index_select(
                visibility_table, 0, table_indices[y].add_(masks[y + 1], alpha=4**VIEW_SIZE), out=masks[y]
            )
        visible = row_masks.t().to(torch.uint8, memory_format=torch.contiguous_format).view(-1).view(torch.int64)
        packed &= (visible.view(-1, 1) >> columns).bitwise_and_(LOW_BITS).mul_(255)
        cells[:, VIEW_SIZE // 2, VIEW_SIZE - 1] = carried
        return cells[:, :, :VIEW_SIZE].contiguous()

    def decode_observations(self, cells: Tensor) -> Tensor:
        """Return observations `[env, 7, 7, 3]`. Cells are looked up in pairs, which halves the cost."""
        env_count = cells.shape[0]
        if env_count % 2:
            return self.decode_observations(torch.cat([cells, cells[:1]]))[:env_count]
        code_pairs = cells.view(-1).view(torch.uint16).int()
        return self.pair_observations.index_select(0, code_pairs).view(env_count, VIEW_SIZE, VIEW_SIZE, 3)


@cache
def _build_visibility_table() -> Tensor:
    """Return the mask of a row's visible cells, as Farama's `process_vis` computes it.

    The index is three 7-bit masks: the nearer row's visible cells, its opaque cells, and this row's opaque cells.
    """

    def dilate(mask: Tensor) -> Tensor:
        return (mask | mask << 1 | mask >> 1) & ALL_COLUMNS

    masks = torch.arange(2**VIEW_SIZE, dtype=torch.uint8)
    visible = masks[:, None]  # by the cells that are visible from the nearer row, and by this row's opaque cells
    for _ in range(VIEW_SIZE):
        visible = visible | dilate(visible & ~masks)
    return visible.int().index_select(0, dilate(masks[:, None] & ~masks).flatten().long()).flatten()
