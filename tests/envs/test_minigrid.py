import copy
import random
from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from scripted_policy import generate_actions
from torchrl.envs import EnvBase, check_env_specs

from tire_torchrl import InputError, make_env
from tire_torchrl.envs.minigrid.cells import OBSTACLE
from tire_torchrl.envs.minigrid.engine import MiniGridEngine
from tire_torchrl.envs.minigrid.levels import MARGIN, is_engine_supported
from tire_torchrl.envs.minigrid.missions import tokenize_mission
from tire_torchrl.envs.minigrid.rules import RULES
from tire_torchrl.envs.seeds import derive_level_seed
from tire_torchrl.envs.tasks import find_tasks, get_registered_tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

KEY_CORRIDOR = "MiniGrid-KeyCorridorS3R3-v0"
PREFIXES = ("MiniGrid-", "BabyAI-GoTo")
MINIGRID_TASKS = [name for name in get_registered_tasks() if name.startswith(PREFIXES) and "WFC" not in name]
FARAMA_ENVS = {name: find_tasks(name)[0].make().unwrapped for name in MINIGRID_TASKS}
SUPPORTED_TASKS = [name for name, env in FARAMA_ENVS.items() if is_engine_supported(find_tasks(name), [env])]
TABLE_TASKS = [name for name in SUPPORTED_TASKS if type(FARAMA_ENVS[name]) not in RULES]
# One task for each class, whose other tasks differ only in size and in the number of objects.
RULE_TASKS = [next(name for name, env in FARAMA_ENVS.items() if type(env) is cls) for cls in RULES]


def make_farama_env(task):
    return gymnasium.make(task).unwrapped


def copy_obstacle_moves(engine, farama_envs, previous_positions):
    """Give the highest score to the cell that each of Farama's obstacles moved to."""

    def get_scores(index):
        scores = torch.full((len(farama_envs), 3, 3), 0.5)
        for row, env in enumerate(farama_envs):
            dx, dy = np.subtract(env.obstacles[index].cur_pos, previous_positions[row][index])
            scores[row, dx + 1, dy + 1] = 1
        return scores.flatten(1)

    engine.sample_obstacle_scores = get_scores


def assert_engine_matches_farama(tasks, is_sufficient, env_count=4, seed=11):
    """Apply the same actions to the engine and Farama's envs, and compare every step until `is_sufficient(events)`."""
    engine = make_env(tasks, env_count, seed, level_refresh=0)
    rng = random.Random(0)
    assert isinstance(engine, MiniGridEngine)
    farama_envs = [make_farama_env(tasks[index % len(tasks)]) for index in range(env_count)]
    views = [env.reset(seed=seed + index)[0]["image"] for index, env in enumerate(farama_envs)]
    policies = [generate_actions(env, rng, noise=1 if index == 0 else 0.15) for index, env in enumerate(farama_envs)]
    data, events, levels = engine.reset(), Counter(), 0
    for step in range(6000):
        assert np.array_equal(data["observation"], views)
        missions = [tokenize_mission(env.mission) for env in farama_envs] if engine.task.has_mission else None
        assert np.array_equal(data.get("mission", None), missions)
        actions = [int(next(policy)) for policy in policies]
        obstacles = [[ball.cur_pos for ball in getattr(env, "obstacles", [])] for env in farama_envs]
        views, rewards, terminated, truncated, _ = zip(*map(lambda e, a: e.step(a), farama_envs, actions), strict=True)
        copy_obstacle_moves(engine, farama_envs, obstacles)
        transition, data = engine.step_and_maybe_reset(data.set("action", torch.tensor(actions)))
        views = [view["image"] for view in views]
        assert np.array_equal(transition["next", "observation"], views)
        assert np.array_equal(transition["next"].get("mission", None), missions)
        assert np.array_equal(transition["next", "reward"].flatten(), np.float32(rewards))
        assert transition["next", "terminated"].flatten().tolist() == list(terminated)
        assert transition["next", "truncated"].flatten().tolist() == list(truncated)
        for index, env in enumerate(farama_envs):
            events.update(success=rewards[index] > 0, carrying=env.carrying is not None, truncated=truncated[index])
            events.update(failure=terminated[index] and rewards[index] <= 0)
            if terminated[index] or truncated[index]:
                env = farama_envs[index] = make_farama_env(tasks[levels % len(tasks)])
                views[index] = env.reset(seed=derive_level_seed(seed, levels))[0]["image"]
                policies[index] = generate_actions(env, rng, noise=1 if index == 0 else 0.15)
                levels += 1
        if step >= 150 and is_sufficient(events):
            return
    pytest.fail(f"the scripted policy produced too few events: {events}")


@pytest.mark.parametrize("task", TABLE_TASKS)
def test_engine_complete_episodes_match_farama(task):
    event = "truncated" if "Playground" in task else "success"  # Playground has no goal
    assert_engine_matches_farama([task], lambda events: events[event] >= 3)


@pytest.mark.parametrize("task", RULE_TASKS)
def test_engine_rule_outcomes_match_farama(task):
    outcomes = ["success"] if task.startswith("BabyAI") else ["success", "failure"]
    assert_engine_matches_farama([task], lambda events: all(events[outcome] >= 5 for outcome in outcomes))


@pytest.mark.parametrize(
    ("task", "event"),
    [
        (KEY_CORRIDOR, "truncated"),
        ("MiniGrid-ObstructedMaze-1Dlhb-v0", "carrying"),
        ("MiniGrid-LavaCrossingS9N3-v0", "failure"),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", "failure"),
    ],
)
def test_engine_rare_events_match_farama(task, event):
    assert_engine_matches_farama([task], lambda events: events[event] >= 3)


def test_step_mask_excluding_running_env_raises():
    env = make_env("MiniGrid-LavaGapS5-v0", 8)
    assert env.rollout(200, break_when_all_done=True)["next", "done"][:, -1].all()
    with pytest.raises(InputError, match="step together"):
        env.rand_step(env.reset().set("_step", torch.arange(8) > 0))


def test_engine_multiple_tasks_alternate():
    tasks = ["MiniGrid-Empty-5x5-v0", "MiniGrid-MultiRoom-N2-S4-v0", "MiniGrid-UnlockPickup-v0"]
    assert_engine_matches_farama(tasks, lambda events: events["success"] >= 20)


def test_engine_supports_documented_tasks_only():
    documented = (
        "Empty DoorKey Unlock Blocked KeyCorridor MultiRoom ObstructedMaze Lava SimpleCrossing FourRooms Dynamic"
        " Fetch GoToDoor GoToObject PutNear RedBlueDoors Memory BabyAI-GoTo"
    )
    for name in MINIGRID_TASKS:
        if name.removeprefix("MiniGrid-").startswith(tuple(documented.split())):
            assert (name in SUPPORTED_TASKS) == ("GoToSeq" not in name)
    env = make_env("BabyAI-OpenRedDoor-v0", 2, seed=3)
    assert not isinstance(env, MiniGridEngine)
    assert np.array_equal(env.reset()["observation"][1], make_farama_env(env.task.spec.id).reset(seed=4)[0]["image"])


def test_engine_is_not_used_for_mixed_rules_or_babyai_done_actions(monkeypatch):
    assert not isinstance(make_env(["MiniGrid-MemoryS7-v0", KEY_CORRIDOR], 2), MiniGridEngine)
    monkeypatch.setattr("minigrid.envs.babyai.core.verifier.use_done_actions", True)
    assert not isinstance(make_env("BabyAI-GoToObj-v0"), MiniGridEngine)


@pytest.mark.parametrize("task", ["MiniGrid-PutNear-6x6-N2-v1", "BabyAI-GoToObjS6-v1", KEY_CORRIDOR])
def test_engine_with_panorama_and_mission_without_terminals_matches_single_envs(task):
    options = {"panorama": True, "terminals": False, "missions": True}
    engine, single_envs = (make_env(task, 4, engine=on, **options) for on in (True, False))
    assert isinstance(engine, MiniGridEngine)
    assert engine.observation_spec == single_envs.observation_spec
    actions = torch.randint(7, (30, 4))
    assert (engine.rollout(30, actions=actions) == single_envs.rollout(30, actions=actions)).all()


def test_engine_obstacle_moves_match_farama_distribution():
    task, samples = "MiniGrid-Dynamic-Obstacles-5x5-v0", 4000
    farama_env, expected = make_farama_env(task), Counter()
    for sample in range(samples):
        farama_env.reset(seed=0)
        farama_env.np_random = np.random.default_rng(sample)
        farama_env.step(0)
        expected[tuple(sorted(tuple(map(int, ball.cur_pos)) for ball in farama_env.obstacles))] += 1
    engine = make_env(task, samples)
    data = engine.reset()
    engine.grids[:], engine.agents[:] = engine.grids[0].clone(), engine.agents[0].clone()
    engine.step(data.set("action", torch.zeros(samples, dtype=torch.int64)))
    stride = engine.pool.level_generator.stride
    indices = (engine.grids == OBSTACLE).nonzero()[:, 1].view(samples, -1).tolist()
    actual = Counter(tuple((index // stride - MARGIN, index % stride - MARGIN) for index in row) for row in indices)
    assert set(actual) == set(expected)
    assert chi2_contingency([[counts[outcome] for outcome in expected] for counts in (actual, expected)]).pvalue > 0.01


def collect_initial_grids(env, reset_count):
    grids = []
    for _ in range(reset_count):
        env.reset()
        grids += [grid.numpy().tobytes() for grid in env.grids]
    return grids


def test_engine_adjacent_seeds_overlap_in_first_levels_only():
    a, b = (collect_initial_grids(make_env("MiniGrid-MultiRoom-N6-v0", 4, seed), 6) for seed in (0, 1))
    assert a[1:4] == b[:3]
    assert len(set(a) & set(b)) == 3
    assert a == collect_initial_grids(make_env("MiniGrid-MultiRoom-N6-v0", 4, 0), 6)


def test_pool_fills_then_reuses_and_refreshes_by_step_count():
    env = make_env("MiniGrid-MultiRoom-N6-v0", 4, levels=8, level_refresh=100)
    grids = collect_initial_grids(env, 20)[4:]
    assert len(set(grids[:8])) == 8
    assert set(grids) == set(grids[:8])
    env.rollout(50)
    assert len(set(collect_initial_grids(env, 20)) - set(grids)) == 2


@pytest.mark.parametrize("task", [KEY_CORRIDOR, "MiniGrid-Dynamic-Obstacles-6x6-v0", "BabyAI-GoToLocal-v0"])
def test_engine_resumes_exactly_from_state_dict(task):
    env, other = (make_env(task, 3, seed, levels=4, level_refresh=200) for seed in (0, 5))
    data = env.step_mdp(env.rollout(100, break_when_any_done=False)[:, -1])
    other.load_state_dict(copy.deepcopy(env.state_dict()))
    actions = torch.randint(3, (600, 3))
    actual, expected = (
        each.rollout(600, actions=actions, tensordict=data.clone(), auto_reset=False, break_when_any_done=False)
        for each in (env, other)
    )
    assert (actual == expected).all()


def test_step_and_maybe_reset_matches_torchrl():
    env, reference_env = (make_env("MiniGrid-LavaGapS5-v0", 5) for _ in range(2))
    actual, expected = env.reset(), reference_env.reset()
    for action in torch.randint(3, (200, 5)):
        actual_step, actual = env.step_and_maybe_reset(actual.set("action", action))
        expected_step, expected = EnvBase.step_and_maybe_reset(reference_env, expected.set("action", action.clone()))
        assert (actual_step == expected_step).all()
        assert (actual.exclude("action") == expected.exclude("action")).all()


def test_engine_default_observation_is_partial_view():
    env = make_env(KEY_CORRIDOR, 3)
    check_env_specs(env)
    assert list(env.observation_spec) == ["observation"]
    assert env.reset()["observation"].shape == (3, 7, 7, 3)
    assert env.rand_action()["action"].shape == (3,)


@pytest.mark.parametrize("action", [-1, 7])
def test_engine_out_of_range_action_raises(action):
    env = make_env(KEY_CORRIDOR)
    with pytest.raises(InputError, match="0 to 6"):
        env.step(env.reset().set("action", torch.tensor([action])))
