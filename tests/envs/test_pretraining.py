"""The panorama, episodes without terminal states, and interaction counts."""

import copy
import random

import gymnasium
import numpy as np
import pytest
import torch
from minigrid.core.actions import Actions
from minigrid.core.world_object import Door, Key
from scripted_policy import generate_actions
from torchrl.envs import check_env_specs

from tire_torchrl import InputError, make_env
from tire_torchrl.envs.minigrid.interactions import InteractionTracker


def compute_reference_panorama(env):
    """Compute the panorama by applying turn actions to a copy of `env`."""
    env, views = copy.deepcopy(env), {}
    for _ in range(4):
        observation = env.step(Actions.right)[0]
        views[observation["direction"]] = observation["image"]
    return np.stack([views[direction] for direction in range(4)])


@pytest.mark.parametrize("engine", [True, False])
@pytest.mark.parametrize("task", ["MiniGrid-ObstructedMaze-1Dlhb-v0", "MiniGrid-Empty-Random-6x6-v0"])
def test_panorama_matches_farama_views(task, engine):
    check_env_specs(make_env(task, 2, panorama=True, engine=engine), break_when_any_done=False)
    env, farama_env = make_env(task, 1, 5, panorama=True, engine=engine), gymnasium.make(task).unwrapped
    view, done = farama_env.reset(seed=5)[0]["image"], False
    data, policy = env.reset(), generate_actions(farama_env, random.Random(1))
    while True:
        assert np.array_equal(data["panorama"][0], compute_reference_panorama(farama_env))
        assert np.array_equal(data["observation"][0], view)
        if done:
            break
        action = int(next(policy))
        observation, reward, terminated, truncated, _ = farama_env.step(action)
        view, done = observation["image"], terminated or truncated
        data = env.step_mdp(env.step(data.set("action", torch.tensor([action]))))
    assert reward > 0


@pytest.mark.parametrize("task", ["MiniGrid-Dynamic-Obstacles-5x5-v0", "BabyAI-OpenRedDoor-v0"])
def test_panorama_contains_observation_across_resets(task):
    batch = make_env(task, 3, panorama=True).rollout(150, break_when_any_done=False)
    assert batch["next", "done"].any()
    assert (batch["panorama"] == batch["observation"].unsqueeze(2)).flatten(3).all(-1).any(-1).all()


def test_panorama_outside_minigrid_raises():
    with pytest.raises(InputError, match="only MiniGrid"):
        make_env("CartPole-v1", panorama=True)


@pytest.mark.parametrize("task", ["MiniGrid-Empty-5x5-v0", "MiniGrid-LavaGapS5-v0"])
def test_minigrid_without_terminals_continues_and_rewards_once(task):
    actions = torch.randint(3, (100, 32))
    engine, farama = (
        make_env(task, 32, terminals=False, engine=on).rollout(100, actions=actions) for on in (True, False)
    )
    assert (engine == farama).all()
    assert not engine["next", "terminated"].any()
    assert engine["next", "truncated"][:, -1].all()
    default = make_env(task, 32).rollout(100, actions=actions, break_when_any_done=False)["next"]
    first_episode = default["done"].cumsum(1) - default["done"].long() == 0
    assert torch.equal(engine["next", "reward"], default["reward"] * first_episode)
    assert engine["next", "reward"].any()


@pytest.mark.parametrize(
    "task", ["GoToDoor-5x5-v0", "GoToObject-6x6-N2-v1", "PutNear-6x6-N2-v1", "RedBlueDoors-6x6-v0"]
)
def test_minigrid_without_terminals_truncates_at_border(task):
    next_batch = make_env(f"MiniGrid-{task}", 8, terminals=False).rollout(730, break_when_any_done=False)["next"]
    assert next_batch["truncated"].any(1).all()
    assert not next_batch["terminated"].any()


def test_gymnasium_without_terminals_truncates():
    next_batch = make_env("CartPole-v1", 2, terminals=False).rollout(100, break_when_any_done=False)["next"]
    assert next_batch["truncated"].any()
    assert not next_batch["terminated"].any()


def test_interaction_tracker_counts_distinct_changes():
    env = InteractionTracker(gymnasium.make("MiniGrid-Empty-5x5-v0"))
    env.reset(seed=0)
    env.unwrapped.grid.set(2, 1, Key("red"))
    env.unwrapped.grid.set(1, 2, Door("red"))
    env.step(Actions.done)
    env.changes.clear()
    counts = []
    for action in "pickup drop pickup pickup right toggle toggle toggle forward drop".split():
        env.step(Actions[action])
        counts.append(len(env.caused))
    assert counts == [1, 2, 2, 2, 2, 3, 4, 4, 4, 5]
    assert env.changes == env.caused


def test_interaction_tracker_posed_changes_match_cbet_definition():
    env = InteractionTracker(gymnasium.make("MiniGrid-Empty-5x5-v0"))
    env.reset(seed=0)
    env.unwrapped.grid.set(2, 1, Key("red"))
    env.step(Actions.done)
    expected = set()
    # The key is picked up from the west, and again from the south.
    for action in "pickup drop pickup drop right forward left forward left pickup toggle".split():
        previous_text = env.unwrapped.pprint_grid()
        env.step(Actions[action])
        if action in ("pickup", "drop", "toggle") and previous_text != env.unwrapped.pprint_grid():
            expected.add((previous_text, env.unwrapped.pprint_grid()))
    assert (len(env.posed_changes), len(expected), len(env.caused)) == (3, 3, 2)


def test_interaction_tracker_obstacle_moves_are_not_agent_changes():
    env = InteractionTracker(gymnasium.make("MiniGrid-Dynamic-Obstacles-8x8-v0"))
    env.reset(seed=0)
    for _ in range(5):
        env.step(Actions.left)
    assert (len(env.changes), len(env.caused)) == (5, 0)
