"""Device compatibility. On the meta device, reading a value on the host or mixing in a CPU tensor raises."""

import copy
from functools import cache, partial
from itertools import product

import pytest
import torch
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import Unbounded
from torchrl.envs import TransformedEnv
from training_helpers import LAVA_TASK, load_last_checkpoint, read_metrics, train

import tire_torchrl
from tire_torchrl import check_reward, make_env
from tire_torchrl.agents.actor_critic import ActorCritic, NetworkConfig
from tire_torchrl.agents.q_network import QAgent
from tire_torchrl.cli import main
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.training.run import Run

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TASKS = ["MiniGrid-KeyCorridorS3R1-v0", "MiniGrid-Dynamic-Obstacles-5x5-v0"]
RULE_NAMES = "Fetch-5x5-N2-v0 GoToDoor-5x5-v0 GoToObject-6x6-N2-v1 PutNear-6x6-N2-v1 RedBlueDoors-6x6-v0 MemoryS7-v0"
RULE_TASKS = ["BabyAI-GoToLocal-v0", *(f"MiniGrid-{name}" for name in RULE_NAMES.split())]
RECIPES = ["ppo", "impala", "dqn"]
NAMES = [
    type(each).__name__.removesuffix("Config").replace("Tire", "TIRE")
    for each in RunConfig().get_reward_configs().values()
]
BONUSES = {name: getattr(tire_torchrl, name) for name in NAMES}


def run_steps(env, agent, steps):
    data = env._reset(None)  # TorchRL's `reset` reads `done`, once per run
    for _ in range(steps):
        step, data = env.step_and_maybe_reset(agent(data))
    return step


@pytest.mark.parametrize(
    ("task", "agent_class"), [*product(TASKS, [ActorCritic, QAgent]), *product(RULE_TASKS, [ActorCritic])]
)
def test_step_on_meta_device_never_synchronizes(monkeypatch, task, agent_class):
    monkeypatch.setattr("tire_torchrl.envs.factory.resolve_device", torch.device)
    monkeypatch.setattr("torchrl.data.Bounded.to", lambda spec, device: Unbounded(spec.shape, device, spec.dtype))
    env = make_env(task, 4, device="meta", panorama=True, levels=8)
    step = run_steps(env, agent_class(env, NetworkConfig()), 3)
    assert {value.device.type for value in step.values(True, True)} == {"meta"}
    with pytest.raises(RuntimeError):
        bool(step["next", "done"].any())


def test_reset_without_host_sync_restarts_finished_envs_only():
    unsynchronized_env, reference_env = make_env(LAVA_TASK, 16, levels=16), make_env(LAVA_TASK, 16, levels=16)
    unsynchronized_env.resets_without_host_sync, running = True, torch.ones(16, dtype=torch.bool)
    data, other = unsynchronized_env.reset(), reference_env.reset()
    for _ in range(15):
        action = torch.randint(3, (16,))
        step, data = unsynchronized_env.step_and_maybe_reset(data.set("action", action))
        expected, other = reference_env.step_and_maybe_reset(other.set("action", action))
        assert (step["next"][running] == expected["next"][running]).all()
        done = step["next", "done"].flatten()
        running &= ~done
        assert torch.equal(data["observation"][~done], step["next", "observation"][~done])
        assert torch.equal(unsynchronized_env.agents[:, 3] == 0, done)
        for grid, view in zip(unsynchronized_env.grids[done], data["observation"][done], strict=True):
            assert torch.equal(
                view, unsynchronized_env.pool.views[(unsynchronized_env.pool.grids == grid).all(1)][0, 0]
            )
    assert 0 < running.sum() < 16


@pytest.mark.parametrize("recipe", RECIPES)
def test_compiled_training_has_no_graph_break_and_matches_eager(monkeypatch, recipe):
    graphs, compiled = [], Run.compile_loss

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    # Compiling shifts the random numbers: a collector tries a compiled policy out first, and PPO's compiled loss
    # takes a sample that it would need only if the entropy were not finite.
    monkeypatch.setattr("tire_torchrl.training.run.plot_gates", lambda *_: torch.manual_seed(0))
    monkeypatch.setattr(Run, "_get_compile_options", lambda run: {"backend": backend, "fullgraph": True})
    monkeypatch.setattr(Run, "compile_loss", lambda run, loss: torch.random.fork_rng([])(compiled(run, loss)))
    for name in ("False", "True"):
        train(name, f"--compile {name} --device cpu", recipe=recipe)
    assert 2 <= len(graphs) <= 4
    assert read_metrics("True") == [pytest.approx(row, abs=1e-5) for row in read_metrics("False")]
    weights = [load_last_checkpoint(name)["agent"] for name in ("True", "False")]
    assert_close(*weights)


@cuda
@pytest.mark.parametrize("task", TASKS)
def test_cuda_step_never_synchronizes(task):
    env = make_env(task, 64, device="cuda", levels=64)
    agent = ActorCritic(env, NetworkConfig())
    data = env.reset()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(300):
            step, data = env.step_and_maybe_reset(agent(data))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step["next", "observation"].is_cuda


@cuda
def test_engine_on_cuda_matches_cpu():
    actions = torch.randint(7, (50, 32))
    results = []
    for device in ("cpu", "cuda"):
        results.append(
            make_env(TASKS[0], 32, device=device).rollout(actions=actions.to(device), max_steps=50)["next"].cpu()
        )
    assert (results[0] == results[1]).all()


@cache
def make_batch_and_calibration_env(task, device):
    """Calibration reseeds its env, so all bonuses can share one."""
    return make_env(task, 3).rollout(40, break_when_any_done=False), make_env(task, 2, device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("task", [LAVA_TASK, "Pendulum-v1", "ALE/Breakout-v5"])
@pytest.mark.parametrize("name", BONUSES)
def test_bonus_without_cpu_fast_paths_matches_cpu(monkeypatch, name, task, device):
    batch, env = make_batch_and_calibration_env(task, device)
    torch.manual_seed(0)  # independent of whether the batch was cached
    bonus = BONUSES[name]([env.observation_key])
    bonus.calibrate(env, steps=60)
    expected = copy.deepcopy(bonus)(batch.clone())["next", "intrinsic_reward"]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    bonuses = bonus(batch.clone().to(device))["next", "intrinsic_reward"].cpu()
    assert_close(bonuses, expected, rtol=1e-2, atol=1e-3 * float(expected.abs().max()))


def test_check_reward_disables_and_restores_tf32():
    results = set()

    def make_reward():
        results.add(torch.backends.cudnn.conv.fp32_precision)
        return tire_torchrl.TIRE(["observation"])

    check_reward(make_reward)
    assert results == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32  # which raises if the older and newer settings disagree


@cuda
@pytest.mark.parametrize("task", [LAVA_TASK, "ALE/Breakout-v5"])
@pytest.mark.parametrize("name", BONUSES)
def test_bonus_on_cuda_passes_check_reward(name, task):
    make = partial(make_env, task, 3, device="cuda")
    check_reward(partial(BONUSES[name], [make().observation_key]), make)


@cuda
@pytest.mark.parametrize("name", BONUSES)
def test_bonus_moves_to_device_of_data(name):
    batch, bonuses = make_env(LAVA_TASK, 3).rollout(30, break_when_any_done=False), []
    for devices in (["cpu"] * 3, ["cpu", "cuda", "cpu"]):
        torch.manual_seed(0)
        bonus = BONUSES[name](["observation"])
        chunks = [
            bonus(chunk.clone().to(device)).cpu() for chunk, device in zip(batch.split(10, 1), devices, strict=True)
        ]
        bonuses.append(torch.cat(chunks, 1)["next", "intrinsic_reward"])
    assert_close(bonuses[1], bonuses[0], rtol=1e-2, atol=1e-3 * float(bonuses[0].abs().max()))


@cuda
@pytest.mark.parametrize("name", [*BONUSES, "embedding"])
def test_frozen_cpu_evaluation_restores_cuda_device(name):
    bonus = BONUSES.get(name, partial(tire_torchrl.TIRE, gate="embedding"))(["observation"])
    env = TransformedEnv(make_env(LAVA_TASK, 3, device="cuda"), bonus)
    batch = env.rollout(5, break_when_any_done=False)
    with bonus.frozen():
        bonus(batch.cpu())
    assert all(each.is_cuda for each in [*bonus.buffers(), *bonus.parameters()])


@cuda
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("env_device", "policy_device"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_postproc_accepts_env_and_policy_on_different_devices(env_device, policy_device, flat):
    policy = ActorCritic(make_env(LAVA_TASK, 4, device=policy_device), NetworkConfig())
    env, bonus = make_env(LAVA_TASK, 4, device=env_device), tire_torchrl.RIDE(["observation"])
    (batch,) = Collector(env, policy, frames_per_batch=64, total_frames=64, policy_device=policy_device)
    batch = batch.reshape(-1) if flat else batch
    expected = copy.deepcopy(bonus)(batch.clone().to(env_device))["next", "intrinsic_reward"]
    assert_close(bonus(batch)["next", "intrinsic_reward"], expected)


@cuda
@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        *product([*RECIPES, "agent57"], ["", "--compile True", "--workers 2", "--task Pong"]),
        *product(["ppo", "impala"], ["--compile True --network.recurrent True"]),
    ],
)
def test_cuda_run_resumes_on_cpu(recipe, flags):
    train("run", f"--device cuda {flags}", recipe=recipe)
    main(f"{recipe} --resume run --steps 640 --device cpu --compile False".split())
    assert read_metrics("run")[-1]["step"] == 640
