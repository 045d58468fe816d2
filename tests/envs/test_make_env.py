import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import check_env_specs

from tire_torchrl import InputError, make_env


@pytest.mark.parametrize(
    "task", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1", "ALE/Pong-v5", "BabyAI-OpenRedDoor-v0"]
)
def test_make_env_outputs_match_specs(task):
    env = make_env(task, 2)
    check_env_specs(env, break_when_any_done=False)
    assert env.batch_size == (2,)


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_adapter_first_episode_matches_gymnasium(task):
    batch = make_env(task, 3, seed=7).rollout(210, break_when_any_done=False)[2]
    reference_env = gymnasium.make(task)
    assert np.array_equal(reference_env.reset(seed=9)[0], batch["observation"][0])
    for step in batch:
        observation, reward, terminated, truncated, _ = reference_env.step(step["action"].numpy()[()])
        assert np.array_equal(observation, step["next", "observation"])
        assert [np.float32(reward), terminated, truncated] == [
            step["next", key].item() for key in ("reward", "terminated", "truncated")
        ]
        if terminated or truncated:
            return
    pytest.fail("the episode did not end")


def test_seed_stream_differs_between_seeds_and_after_resume():
    def collect_initial_states(env):
        return {tuple(start) for _ in range(4) for start in env.reset()["observation"].tolist()}

    a, b, resumed = (make_env("CartPole-v1", 3, seed) for seed in (0, 1, 0))
    initial_states = collect_initial_states(a)
    assert len(initial_states & collect_initial_states(b)) == 2  # first levels: seeds 1 and 2
    resumed.load_state_dict(a.state_dict())
    assert not initial_states & collect_initial_states(resumed)


def test_atari_partial_reset_preserves_other_envs():
    env, reference_env = (make_env("ALE/Breakout-v5", 2) for _ in range(2))
    actions = torch.randint(4, (40, 2))
    expected = reference_env.rollout(40, actions=actions)["next", "pixels"]
    data = env.step_mdp(env.rollout(20, actions=actions[:20])[:, -1])
    data = env.reset(data.set("_reset", torch.tensor([[True], [False]])))
    assert data["pixels"].shape == (2, 4, 84, 84)
    assert data["pixels"].dtype == torch.uint8
    assert not data["pixels"][0, :3].any()  # a new stack
    remaining_frames = env.rollout(20, actions=actions[20:], tensordict=data, auto_reset=False)["next", "pixels"]
    assert torch.equal(remaining_frames[1], expected[1, 20:])


def test_atari_rewards_are_unclipped_and_episodes_reset():
    batch = make_env("ALE/SpaceInvaders-v5", 2).rollout(900, break_when_any_done=False)
    assert batch["next", "reward"].max() >= 5
    env, time, _ = batch["next", "done"][:, :-1].nonzero()[0]
    assert batch["next", "pixels"][env, time, 0].any()
    assert not batch["pixels"][env, time + 1, 0].any()


@pytest.mark.parametrize("game", ["AirRaid", "Breakout"])
def test_atari_single_envs_match_vector_env_with_sticky_actions(game):
    actions = torch.randint(4, (260, 1))
    vector, single = (
        make_env(game, seed=1, engine=engine).rollout(260, actions=actions, break_when_any_done=False)
        for engine in (True, False)
    )
    assert (vector == single).all()


def test_atari_actions_are_sticky():
    actions = torch.randint(6, (60, 1)).expand(60, 2)
    frames = make_env("ALE/Pong-v5", 2).rollout(60, actions=actions)["pixels"]
    assert torch.equal(frames[0, 0], frames[1, 0])
    assert not torch.equal(frames[0], frames[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "MiniGrid-DoorKey-8X8"}, "did you mean 'MiniGrid-DoorKey-8x8-v0'"),
        ({"task": "CartPole-v1,ALE/Pong-v5"}, "same env suite"),
        ({"task": "CartPole-v1,Acrobot-v1", "num_envs": 2}, "differ in their observations"),
        ({"task": "no_such_module:Task-v0"}, "cannot load task no_such_module:Task-v0: No module named"),
        ({"task": "CartPole-v1", "num_envs": 0}, "num_envs is 0"),
        ({"task": "CartPole-v1", "seed": -1}, "seed is -1"),
        ({"task": "CartPole-v1", "device": "cuda:63"}, "'cuda:63' is missing"),
        ({"task": "CartPole-v1", "device": "gpu"}, "unknown device 'gpu'"),
    ],
)
def test_make_env_invalid_argument_raises(arguments, message):
    with pytest.raises(InputError, match=message):
        make_env(**arguments)


class LegacySeedEnv(gymnasium.Env):
    """Accepts only 32-bit seeds. The reward is the integer action."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Box(0, 5, (1,), np.uint8)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.RandomState(seed)
        return np.float32(self.generator.rand(1)), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), True, False, {}


def test_adapter_32_bit_seed_env_gets_distinct_episodes(register):
    a, b = (make_env(register(LegacySeedEnv), 2).rollout(4, break_when_any_done=False)["observation"] for _ in range(2))
    assert torch.equal(a, b)
    assert len(a.unique()) == 8


def test_adapter_integer_box_actions_are_rounded_and_clipped(register):
    env = make_env(register(LegacySeedEnv), 3)
    step = env.step(env.reset().set("action", torch.tensor([[-1.0], [3.9], [256.0]])))
    assert step["next", "reward"].flatten().tolist() == [0, 4, 5]


@pytest.mark.parametrize("task", ["CartPole-v1", "ALE/Pong-v5", "MiniGrid-Empty-5x5-v0"])
def test_reset_all_false_mask_preserves_observations(task):
    env = make_env(task, 2)
    data = env.step_mdp(env.rand_step(env.reset()))
    reset_data = env.reset(data.clone().set("_reset", torch.zeros(2, 1, dtype=torch.bool)))
    assert torch.equal(reset_data[env.observation_key], data[env.observation_key])


@pytest.mark.parametrize("engine", [True, False])
def test_atari_out_of_range_action_raises(engine):
    env = make_env("Pong", engine=engine)
    for action in (-1, 6):
        with pytest.raises(InputError, match="use 0 to 5"):
            env.step(env.reset().set("action", torch.tensor([action])))


@pytest.mark.parametrize("engine", [True, False])
def test_atari_frame_limit_truncates(monkeypatch, engine):
    monkeypatch.setattr("tire_torchrl.envs.atari.emulator.FRAME_LIMIT", 40)  # the vector env passes it on as "steps"
    next_batch = make_env("Pong", engine=engine).rollout(20, break_when_any_done=False)["next"][0]
    assert next_batch["truncated"].nonzero()[:, 0].tolist() == [9, 19]
    assert not next_batch["terminated"].any()


def test_atari_registered_variant_is_applied(register):
    entry = "ale_py.env:AtariEnv"
    assert make_env(register(entry, game="freeway", full_action_space=True)).action_spec.n == 18
    default, variant = (
        make_env(task).rollout(10)["pixels"] for task in ("Freeway", register(entry, game="freeway", mode=3))
    )
    assert not torch.equal(
        default[0, -1, -1, 20:40], variant[0, -1, -1, 20:40]
    )  # lanes that the avatar has not reached
    assert make_env(register(entry, game="freeway", continuous=True)).rollout(2)["action"].shape == (1, 2, 3)
