"""A scripted MiniGrid policy that reads Farama's grid, so that tests reach doors, boxes and goals."""

from collections import deque

from minigrid import envs
from minigrid.core.actions import Actions
from minigrid.core.constants import DIR_TO_VEC
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel

DIRECTION_VECTORS = [tuple(map(int, vector)) for vector in DIR_TO_VEC]


def generate_actions(env, rng, noise=0.15):
    """Yield actions for one episode: plans for subgoals, with bursts of random actions between them."""
    while True:
        plan = None if rng.random() < noise else _plan_mission(env, rng) or _plan_subgoal(env, rng)
        yield from plan or [rng.randrange(env.action_space.n) for _ in range(6)]


def _find_paths(env):
    """Return the shortest action sequence that ends facing each reachable cell, by breadth-first search."""
    start = (*map(int, env.agent_pos), env.agent_dir)
    state_paths = {start: []}
    cell_paths = {}
    queue = deque([start])
    while queue:
        x, y, direction = state = queue.popleft()
        front = (x + DIRECTION_VECTORS[direction][0], y + DIRECTION_VECTORS[direction][1])
        cell_paths.setdefault(front, state_paths[state])
        moves = {Actions.left: (x, y, (direction - 1) % 4), Actions.right: (x, y, (direction + 1) % 4)}
        obj = env.grid.get(*front)
        if obj is None or (obj.type == "door" and obj.is_open):
            moves[Actions.forward] = (*front, direction)
        for action, next_state in moves.items():
            if next_state not in state_paths:
                state_paths[next_state] = [*state_paths[state], action]
                queue.append(next_state)
    return cell_paths


def _plan_mission(env, rng):
    """Return the actions that complete the mission of a task with a rule, at a random object 30% of the time."""
    x, y = getattr(env, "target_pos", (0, 0))
    words = env.mission.split()

    def is_named(obj, cell, words=words):
        return obj and obj.type != "wall" and (rng.random() < 0.3 or {obj.type, obj.color} <= set(words))

    if isinstance(env, envs.FetchEnv):
        actions, is_match = [Actions.pickup], is_named
    elif isinstance(env, envs.GoToDoorEnv | envs.GoToObjectEnv):
        actions, is_match = [*rng.choices([Actions.left, Actions.pickup, Actions.drop], k=2), Actions.done], is_named
    elif isinstance(env, envs.PutNearEnv) and env.carrying:
        actions, is_match = [Actions.drop], lambda obj, cell: max(abs(cell[0] - x), abs(cell[1] - y)) <= 2
    elif isinstance(env, envs.PutNearEnv):
        actions, is_match = [Actions.pickup], lambda obj, cell: is_named(obj, cell, words[:4])
    elif isinstance(env, envs.MemoryEnv):
        actions, is_match = [Actions.pickup], lambda obj, cell: obj and obj.can_pickup()
    elif isinstance(env, RoomGridLevel):
        actions, is_match = [], lambda obj, cell: obj and {obj.type, obj.color} <= set(words)
    else:
        return None
    paths = [path for cell, path in _find_paths(env).items() if is_match(env.grid.get(*cell), cell)]
    return [*rng.choice(paths), *actions] if paths else None


def _plan_subgoal(env, rng):
    paths = _find_paths(env)
    target = getattr(env, "obj", None)
    carried = env.carrying
    locked = {obj.color for obj in env.grid.grid if getattr(obj, "is_locked", False)}

    def is_next_to_door(x, y, only_locked=False):
        neighbors = [env.grid.get(x + dx, y + dy) for dx, dy in DIRECTION_VECTORS]
        return any(obj and obj.type == "door" and (obj.is_locked or not only_locked) for obj in neighbors)

    def can_open(obj):
        return not obj.is_open and (
            not obj.is_locked or (carried and (carried.type, carried.color) == ("key", obj.color))
        )

    subgoals = [
        (Actions.forward, lambda obj, cell: obj and obj.type == "goal"),
        (Actions.pickup, lambda obj, cell: obj and obj is target and not carried),
        (Actions.toggle, lambda obj, cell: obj and obj.type == "door" and can_open(obj)),
        (Actions.drop, lambda obj, cell: carried and not obj and not is_next_to_door(*cell)),
        (Actions.drop, lambda obj, cell: carried and not obj),
        (Actions.pickup, lambda obj, cell: obj and obj.type == "ball" and is_next_to_door(*cell, only_locked=True)),
        (Actions.pickup, lambda obj, cell: obj and obj.type == "key" and obj.color in locked),
        (Actions.toggle, lambda obj, cell: obj and obj.type == "box"),
        (Actions.pickup, lambda obj, cell: obj and obj.can_pickup()),
    ]
    for action, is_match in subgoals:
        if cells := [cell for cell in paths if is_match(env.grid.get(*cell), cell)]:
            return [*paths[rng.choice(cells)], action]
    return None
