from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from storage.released.measurements import force_float32
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from training_helpers import read_json, train

from tire_torchrl import export_onnx, load_policy, make_env
from tire_torchrl.evaluation.saved_agent import SavedAgent

V1_RUNS = Path(__file__).parents[1] / "storage" / "released" / "v1"


def run_exported_model(directory, step_count):
    """Return a deterministic rollout of the policy, and the ONNX model's outputs for the inputs of each step."""
    export_onnx(directory, "policy.onnx", batch_size=2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("policy.onnx", options)
    env = make_env(read_json(directory / "config.json")["task"], 2, levels=4)
    with set_exploration_type(ExplorationType.DETERMINISTIC), force_float32():
        batch = env.rollout(step_count, load_policy(directory), break_when_any_done=False)
    steps = batch.flatten_keys(".").unbind(1)
    rows = [session.run(None, {node.name: step[node.name].numpy() for node in session.get_inputs()}) for step in steps]
    columns = (torch.stack([torch.from_numpy(value) for value in column], 1) for column in zip(*rows, strict=True))
    return batch.flatten_keys("."), dict(zip((node.name for node in session.get_outputs()), columns, strict=True))


@pytest.mark.parametrize(("name", "output_count"), [("agent57-ngu", 5), ("impala-image-rnd", 1)])
def test_export_onnx_v1_run_matches_policy(name, output_count):
    batch, outputs = run_exported_model(V1_RUNS / name, 20)
    assert len(outputs) == output_count
    for key, values in outputs.items():
        assert_close(values, batch[key])


class NestedObservations(gymnasium.Env):
    action_space = spaces.Box(-10, 10, (2,))

    def __init__(self):
        arm = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,), np.float64)])
        self.observation_space = spaces.Dict(arm=arm, head=spaces.Dict(camera=spaces.Box(0, 255, (36, 36), np.uint8)))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def test_export_onnx_nested_observations_has_one_input_per_array(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Nested-v0", NestedObservations)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    batch, outputs = run_exported_model(train("run", "--reward none", task=spec.id, steps=128), 4)
    input_names = {node.name for node in onnxruntime.InferenceSession("policy.onnx").get_inputs()}
    assert input_names == {"observation.arm.0", "observation.arm.1", "observation.head.camera"}
    assert batch["action"].std(1).min() > 1e-4
    assert_close(outputs["action"], batch["action"], atol=1e-6, rtol=1e-4)


def test_export_onnx_recurrent_continuous_policy_matches_clipped_actions(monkeypatch):
    directory = train("run", "--network.recurrent True", task="Pendulum-v1", steps=128)
    build = SavedAgent.build

    def build_with_large_actions(saved, env):
        agent = build(saved, env)
        agent.policy.mean.weight.data *= 1000
        return agent

    monkeypatch.setattr(SavedAgent, "build", build_with_large_actions)
    batch, outputs = run_exported_model(directory, 30)
    assert 0 < (batch["action"].abs() > 2).float().mean() < 1
    assert_close(outputs["action"], batch["action"].clamp(-2, 2), atol=1e-4, rtol=0)
    for key in ("next.recurrent_state_h", "next.recurrent_state_c"):
        assert_close(outputs[key], batch[key])


def test_export_onnx_action_history_matches_policy():
    batch, outputs = run_exported_model(train("run", "--network.history 8", steps=128), 30)
    assert outputs.keys() == {"action", "next.action_history"}
    assert all(values.equal(batch[key]) for key, values in outputs.items())
