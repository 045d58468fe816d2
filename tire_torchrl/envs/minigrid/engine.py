"""The batched MiniGrid env."""

from collections.abc import Iterator

import torch
from minigrid.core.actions import Actions
from tensordict.utils import expand_as_right
from torch import Tensor
from torchrl.data import Bounded, Categorical

from tire_torchrl.compat import set_buffer
from tire_torchrl.envs.batched import MISSION_KEY, BatchedEnv, Observations
from tire_torchrl.envs.minigrid.cells import EMPTY, GOAL, OBSTACLE, build_transition_table
from tire_torchrl.envs.minigrid.levels import AGENT_FIELD_COUNT, LevelPool, Levels
from tire_torchrl.envs.minigrid.missions import MAX_MISSION_LENGTH, TOKEN_LIMIT
from tire_torchrl.envs.minigrid.rules import StepState
from tire_torchrl.envs.minigrid.view import VIEW_SIZE, View
from tire_torchrl.envs.tasks import Task
from tire_torchrl.errors import InputError, check_range
from tire_torchrl.static_shapes import call_on_host, has_static_shapes


class MiniGridEngine(BatchedEnv):
    """Steps all envs with a few table lookups. Observations, rewards and done flags equal those of Farama's env."""

    exact_resume = True

    def __init__(
        self, task: Task, pool: LevelPool, num_envs: int, seed: int, device: torch.device, terminals: bool
    ) -> None:
        level_generator = pool.level_generator
        check_range(1, 2**31 // pool.grids.shape[1], num_envs=num_envs)  # cells are indexed by 32 bits
        observations = {"observation": Bounded(0, 255, (VIEW_SIZE, VIEW_SIZE, 3), dtype=torch.uint8)}
        if level_generator.with_panorama:
            observations["panorama"] = observations["observation"].expand(4, VIEW_SIZE, VIEW_SIZE, 3)
        if level_generator.with_mission:
            observations[MISSION_KEY] = Bounded(0, TOKEN_LIMIT - 1, (MAX_MISSION_LENGTH,), dtype=torch.int32)
        actions = Categorical(int(level_generator.farama_envs[0].action_space.n))
        super().__init__(task, num_envs, device, observations, actions)
        self.pool = pool
        self.terminals = terminals
        # Such a reset samples a level for every env at every step, which is too slow if no level is reused.
        self.resets_without_host_sync = device.type != "cpu" and pool.refresh > 0
        self.view = View(level_generator.stride).to(device)
        for name, tensor in level_generator.allocate_levels(num_envs)._asdict().items():
            self.register_buffer(name, tensor.to(device))
        deltas = torch.arange(-1, 2)
        tables = {
            "transition_table": build_transition_table().flatten(0, 2),
            "origins": torch.arange(num_envs) * self.grids.shape[1],
            "panorama_directions": torch.arange(4).repeat(num_envs),
            "neighbor_offsets": (deltas[:, None] * level_generator.stride + deltas).flatten(),
        }
        for name, table in tables.items():
            self.register_buffer(name, table.to(device), persistent=False)
        self._batch_levels: Levels | None = None
        self._step_levels: Iterator[tuple[Tensor, ...]] = iter([])
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        self.pool.reseed(seed or 0)
        self._started = False

    def step_tensors(self, action: Tensor) -> tuple[Observations, Tensor, Tensor, Tensor]:
        if not self._started:
            raise InputError("the env has no episode yet; call reset() before step()")
        # Inference mode makes these small operations 10% faster. The returned tensors are created outside it.
        with torch.inference_mode():
            cells, reward, terminated, remaining_steps = self._apply_actions(action.reshape(-1).long())
        views = self.view.decode_observations(cells).view(self.views.shape)
        return self._set_views(views), reward.float(), terminated.bool(), remaining_steps <= 0

    def _apply_actions(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Update the state. Return the visible cells, and the reward, termination and remaining steps as `[env, 1]`."""
        grids = self.grids.view(-1)
        origins = self.origins
        pool = self.pool
        view = self.view
        rule = pool.level_generator.rule
        fields = self.agents[:, :AGENT_FIELD_COUNT].unbind(1)
        position, direction, carried, step_count, step_limit, occlusion_mask, has_terminated = fields
        forward_offset = view.forward_offsets.index_select(0, direction)
        front = (position + origins).add_(forward_offset)
        if pool.level_generator.has_obstacles:
            action = torch.where(action > Actions.forward, Actions.left, action)
            front_cell = grids[front]
            collided = (action == Actions.forward) & (front_cell != EMPTY) & (front_cell != GOAL)
            self._move_obstacles()
        if rule is not None:
            action = rule.convert_action(action)
        table_index = carried.add(grids.index_select(0, front), alpha=256).add_(action, alpha=256 * 256)
        try:
            outcome = self.transition_table.index_select(0, table_index)
        except IndexError:
            raise InputError(f"actions {action.unique().tolist()} are out of range; use 0 to 6") from None
        next_front, next_carried, moves, turns, terminated, success = outcome.unbind(1)
        grids.scatter_(0, front, next_front)
        position.addcmul_(forward_offset, moves)
        direction.add_(turns).bitwise_and_(3)
        if rule is not None:
            rule_fields = self.agents[:, pool.level_generator.task_columns]
            offsets = view.forward_offsets, self.neighbor_offsets
            state = StepState(self.grids, rule_fields, action, position, direction, carried, next_carried, *offsets)
            terminated, success = rule.compute_outcome(state)
        carried.copy_(next_carried)
        step_count.add_(1)
        call_on_host(self._count_steps)
        reward = torch.addcmul(success, success, step_count.double().div_(step_limit), value=-0.9)
        if pool.level_generator.has_obstacles:
            reward = reward.masked_fill(collided, -1)
            terminated = terminated | collided
        if not self.terminals:  # continue the episode, with no reward after its terminal step
            reward *= 1 - has_terminated
            has_terminated |= terminated
            terminated = torch.zeros_like(terminated)
        viewpoint = [position + origins, direction, next_carried, occlusion_mask]
        if pool.level_generator.with_panorama:
            viewpoint = [tensor.repeat_interleave(4) for tensor in viewpoint]
            viewpoint[1] = self.panorama_directions
        cells = view.compute_visible_cells(grids, *viewpoint)
        return cells, reward.unsqueeze(1), terminated.unsqueeze(1), (step_limit - step_count).unsqueeze(1)

    def _count_steps(self) -> None:
        self.pool.__dict__["step_count"] += self.batch_size[0]  # `nn.Module.__setattr__` is slow

    def _move_obstacles(self) -> None:
        """Move each obstacle in turn to a uniformly sampled free neighboring cell."""
        grids = self.grids.view(-1)
        agent_position = self.agents[:, :1]
        for index, position in enumerate(self.agents[:, self.pool.level_generator.task_columns].unbind(1)):
            candidates = position[:, None] + self.neighbor_offsets
            free = (grids[candidates + self.origins[:, None]] == EMPTY) & (candidates != agent_position)
            score, best = (self.sample_obstacle_scores(index) * free).max(1)
            target = torch.where(score > 0, candidates.gather(1, best[:, None])[:, 0], position)
            grids.index_fill_(0, position + self.origins, EMPTY).index_fill_(0, target + self.origins, OBSTACLE)
            position.copy_(target)

    def sample_obstacle_scores(self, index: int) -> Tensor:
        """Return positive scores `[env, 9]`. Obstacle `index` moves to the free neighbor with the highest score."""
        return (1 - torch.rand(len(self.origins), 9, generator=self.pool.generator)).to(self.device, non_blocking=True)

    def prepare_static_batch(self, step_count: int) -> None:
        """Sample the levels for all resets of a rollout with static shapes, into the same tensors each time."""
        levels = self.pool.sample_levels(step_count * len(self.origins))
        self._batch_levels = self._batch_levels or levels
        for target, source in zip(self._batch_levels, levels, strict=True):
            target.copy_(source)
        self._step_levels = zip(*(tensor.chunk(step_count) for tensor in self._batch_levels), strict=True)

    def reset_tensors(self, mask: Tensor | None) -> Observations:
        if not self._started:
            rows = torch.arange(len(self.origins), device=self.device)
            initial_levels = self.pool.level_generator.generate(range(self.pool.seed, self.pool.seed + len(rows)))
            grids, agents, views = (tensor.to(self.device) for tensor in initial_levels)
            self._started = True
        elif mask is not None and self.resets_without_host_sync:
            # Sample a level for every env, and apply it where `mask` is set.
            levels = next(self._step_levels) if has_static_shapes() else self.pool.sample_levels(len(mask))
            grids, agents, views = levels
            torch.where(mask[:, None], grids, self.grids, out=self.grids)
            torch.where(mask[:, None], agents, self.agents, out=self.agents)
            return self._set_views(torch.where(expand_as_right(mask, views), views, self.views))
        else:
            rows = torch.arange(len(self.origins), device=self.device) if mask is None else mask.nonzero().view(-1)
            grids, agents, views = self.pool.sample_levels(len(rows))
        self.grids.index_copy_(0, rows, grids)
        self.agents.index_copy_(0, rows, agents)
        return self._set_views(self.views.index_copy(0, rows, views))  # out of place: the caller holds the old views

    def _set_views(self, views: Tensor) -> Observations:
        set_buffer(self, "views", views)
        level_generator = self.pool.level_generator
        if level_generator.with_panorama:
            front_index = self.agents[:, 1] + torch.arange(0, len(self.panorama_directions), 4, device=views.device)
            observations = {"observation": views.flatten(0, 1).index_select(0, front_index), "panorama": views}
        else:
            observations = {"observation": views.squeeze(1)}
        if level_generator.with_mission:
            observations[MISSION_KEY] = self.agents[:, level_generator.mission_columns].int()
        return observations

    def get_extra_state(self) -> dict[str, bool]:
        return {"started": self._started}

    def set_extra_state(self, state: dict[str, bool]) -> None:
        self._started = state["started"]
