from copy import deepcopy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from cue_env import CueEnv
from gymnasium import spaces
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import ReplayBuffer
from torchrl.envs import check_env_specs
from training_helpers import capture_input_error, make_arguments, read_metrics, train

from tire_torchrl import InputError, make_env
from tire_torchrl.agents.actor_critic import ActorCritic, NetworkConfig
from tire_torchrl.replay.frame_storage import FrameStorage, to_time_major

VECTOR = spaces.Box(-1, 1, (2,))
NESTED_SPACE = spaces.Dict(
    camera=spaces.Box(0, 255, (33, 33, 1), np.uint8),  # an odd number of bytes, so later entries are unaligned
    arm=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2,), np.float64)]),
    reward=spaces.Box(0, 1, (), bool),
)


class SamplingEnv(gymnasium.Env):
    """Observes samples of `space`, in episodes of three steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = deepcopy(space)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), 0.0, self.step_count == 3, False, {}


def test_make_env_nested_space_keeps_every_entry(register):
    env = make_env(register(SamplingEnv, space=NESTED_SPACE), 2, seed=4)
    observation = env.reset()["observation"][1]
    expected = SamplingEnv(NESTED_SPACE).reset(seed=5)[0]
    assert_close(observation["camera"], torch.from_numpy(expected["camera"]))
    assert_close(observation["arm", "0"], torch.eye(3).long()[expected["arm"][0] - 1])
    assert_close(observation["arm", "1"], torch.from_numpy(expected["arm"][1]).float())
    assert observation["reward"].tolist() == [expected["reward"]]
    assert env.counted_keys[0] == ("observation", "camera")
    assert len(env.counted_keys) == 4
    check_env_specs(env, break_when_any_done=False)


def test_make_env_flatten_observations_matches_gymnasium():
    reference_env = gymnasium.wrappers.FlattenObservation(gymnasium.make("Blackjack-v1"))
    observation = make_env("Blackjack-v1", flatten_observations=True).reset()["observation"][0]
    assert observation.tolist() == reference_env.reset(seed=0)[0].tolist()


@pytest.mark.parametrize("encoder", ["auto", "strided"])
@torch.no_grad()
def test_policy_output_depends_on_every_entry(register, encoder):
    env = make_env(register(SamplingEnv, space=spaces.Dict({**NESTED_SPACE, "desired_goal": VECTOR})), 16)
    agent, data = ActorCritic(env, NetworkConfig((16,), encoder=encoder)), env.reset()
    agent.update_observation_statistics(data)
    for key, value in data["observation"].items(include_nested=True, leaves_only=True):
        changed = data.clone().set(("observation", key), value.roll(1, 0))
        assert not torch.allclose(agent.compute_values(changed), agent.compute_values(data)), key


@pytest.mark.parametrize(("name", "expected_coverage"), [("desired_goal", 1), ("achieved_goal", 2)])
def test_bonus_and_coverage_ignore_only_the_desired_goal(register, name, expected_coverage):
    space = spaces.Dict({"observation": spaces.Discrete(2), name: spaces.Discrete(2)})
    task = register(CueEnv, observation_space=space, encode_cue=lambda cue: {"observation": 0, name: cue})
    row = read_metrics(train("run", "--reward tire", task=task, steps=384))[-1]
    assert row["coverage"] == pytest.approx(expected_coverage, abs=0.1)
    assert (row["bonus/paid_share"] > 0) == (name != "desired_goal")


def test_frame_storage_nested_observations_are_restored_exactly(register):
    env = make_env(register(SamplingEnv, space=NESTED_SPACE), 3)
    batch = env.rollout(8, break_when_any_done=False)
    buffer = ReplayBuffer(storage=FrameStorage(env, 24), collate_fn=lambda sample: sample)
    buffer.extend(to_time_major(batch, "observation"))
    expected = batch.transpose(0, 1).reshape(-1)
    for index in (torch.arange(24), torch.tensor([7])):
        for key in ("observation", ("next", "observation")):
            assert_close(buffer[index][key].to_dict(), expected[index][key].to_dict(), rtol=0, atol=0)
    assert buffer.storage.columns["frame"][0, 0].nbytes == 33 * 33 + 3 * 8 + 2 * 4 + 1


@pytest.mark.parametrize(
    ("space", "observation", "flags", "message"),
    [
        (spaces.Dict(path=spaces.Sequence(VECTOR)), None, "", "entry 'path', which cannot be encoded"),
        (spaces.Tuple([spaces.Dict(text=spaces.Space())]), None, "", "entry '0.text', which cannot be encoded"),
        (spaces.Dict(a=spaces.Box(0, 1, (0,))), None, "", "entry 'a', which cannot be encoded"),
        (spaces.Dict(), {}, "", "the observation, which cannot be encoded"),
        (spaces.Dict(a=VECTOR), {"a": [0, 0], "b": 1}, "", "entries ['a', 'b'] in the observation, but"),
        (spaces.Dict(a=VECTOR, b=VECTOR), {"a": [0, 0]}, "", "observation_space has ['a', 'b']"),
        (spaces.Tuple([VECTOR]), ([0, 0], 1), "", "entries [0, 1] in the observation, but"),
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 2}, "", "entry 'a', which is outside Discrete(2)"),
        (spaces.Dict(a=VECTOR), {"a": [0, np.nan]}, "", "not finite"),
        (spaces.Dict(a=VECTOR), {"a": [0]}, "", "has shape (2,)"),
        (spaces.Dict(a=VECTOR), {"a": [0, 0]}, "--network.encoder small", "needs an image"),
        (spaces.Dict(a=VECTOR), {"a": [0, 0]}, "--network.observation-kind vector", "describes one array"),
        (spaces.Dict(a=VECTOR), {"a": [0, 0]}, "--tire.gate embedding --tire.encoder policy", "needs one array"),
    ],
)
def test_invalid_structure_is_rejected_before_out_exists(register, capsys, space, observation, flags, message):
    task = register(CueEnv, observation_space=space, encode_cue=lambda _: observation)
    assert message in capture_input_error(capsys, make_arguments("run", flags, task))
    assert not Path("run").exists()


def test_minigrid_entry_added_by_a_wrapper_is_kept():
    def add_battery(env):
        space = spaces.Dict({**env.observation_space, "battery": VECTOR})
        return gymnasium.wrappers.TransformObservation(env, lambda entries: entries | {"battery": [1, 0]}, space)

    observation = make_env("MiniGrid-Empty-5x5-v0", wrappers=[add_battery]).reset()["observation"]
    assert isinstance(observation, TensorDict)
    assert set(observation.keys()) == {"image", "direction", "battery"}


def test_minigrid_undeclared_entry_raises():
    def add_battery(env):
        return gymnasium.wrappers.TransformObservation(env, lambda entries: entries | {"battery": [1, 0]}, None)

    with pytest.raises(InputError, match=r"\['battery'\], which its observation_space lacks"):
        make_env("MiniGrid-Empty-5x5-v0", wrappers=[add_battery])
