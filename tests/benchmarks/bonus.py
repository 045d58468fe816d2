"""Each bonus's cost: python tests/benchmarks/bonus.py [interfaces] [single] [training] [episodes]

Nothing was tuned on these tasks. A bonus with networks is not trained here; learned.py times that.
"""

import sys
import tempfile
import time
import warnings
from collections import deque
from statistics import median

import torch
from tensordict import TensorDict
from timing import (
    compute_steps_per_second,
    describe_machine,
    measure_seconds,
    print_table,
    read_metrics,
    record_call_durations,
)
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import Compose, GymEnv, StepCounter, TransformedEnv

import tire_torchrl
from tire_torchrl import MixRewards, NormalizeReward, make_env
from tire_torchrl.recipes import ppo

TASK, ROLLOUT = "MiniGrid-FourRooms-v0", 32
COUNT_BASED = ["TIRE", "EpisodicRarity", "Count", "CBET", "TimeVariantCBET"]
LEARNED = ["RND", "ICM", "RIDE", "NGU", "NovelD", "E3B", "RE3", "Disagreement", "DEIR", "ETD", "SND", "CFN", "DRND"]
MIXED = "TIRE, normalized and mixed"


def build_reward(name):
    return getattr(tire_torchrl, name)(["observation"])


def make_pipeline(name):
    return [build_reward("TIRE"), NormalizeReward(), MixRewards(0.003)] if name == MIXED else [build_reward(name)]


def measure_step_costs(name, env, rollouts):
    """Microseconds for one step of all envs: on the env, as postproc, stored, and at insertion.

    The first is the increase in collection time, and the others are the call's duration. Each is the median over
    the rollouts after the first.
    """
    frames = ROLLOUT * env.batch_size.numel()

    def make_collector(env, **kwargs):
        return Collector(env, frames_per_batch=frames, total_frames=frames * rollouts, **kwargs)

    def measure_batch_seconds(collector):
        batches = iter(collector)
        return median([measure_seconds(next, batches) for _ in range(rollouts)][1:])

    def measure_call_seconds(owner, method, work):
        with record_call_durations(owner, method) as durations:
            deque(work, maxlen=0)
        return median(durations[1:])

    batches = [batch.clone() for batch in make_collector(env)]
    postproc, stored, (first, *transforms) = (
        Compose(*make_pipeline(name)),
        Compose(*make_pipeline(name)),
        make_pipeline(name),
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(frames), transform=(insert := first.on_insert(*transforms)))
    durations = [
        measure_batch_seconds(make_collector(TransformedEnv(env, Compose(*make_pipeline(name)))))
        - measure_batch_seconds(make_collector(env)),
        measure_call_seconds(postproc, "forward", make_collector(env, postproc=postproc)),
        measure_call_seconds(stored, "forward", (stored(batch.copy()) for batch in batches)),
        measure_call_seconds(insert, "_inv_call", (buffer.extend(batch.reshape(-1)) for batch in batches)),
    ]
    return [1e6 * duration / ROLLOUT for duration in durations]


def measure_env_step(env):
    """Microseconds for one step of `env.rollout` with no transform."""
    env.rollout(2 * ROLLOUT, break_when_any_done=False)
    return 1e6 * median(measure_seconds(env.rollout, ROLLOUT, break_when_any_done=False) for _ in range(5)) / ROLLOUT


def benchmark_interfaces():
    envs = {"GymEnv, 1 env": GymEnv("Acrobot-v1", categorical_action_encoding=True)}
    envs |= {f"MiniGrid, {count:,} envs": make_env(TASK, count) for count in (16, 4096)}
    rows = {"Env step alone": [f"{measure_env_step(env):,.0f}" for env in envs.values()]}
    for name in [*COUNT_BASED, MIXED, *LEARNED]:
        each = (measure_step_costs(name, env, 3 if env.batch_size.numel() > 1000 else 12) for env in envs.values())
        rows[name] = [" / ".join(f"{cost:,.0f}" for cost in costs) for costs in each]
    print_table("Microseconds a step of all envs: on the env / postproc / stored / at insertion", envs, rows)


def benchmark_single_env(step_count=200, repeat_count=15):
    """The CPU time of `rollout` on one GymEnv, interleaved, after the warm-up of the bonus."""

    def make_rollout(*transforms):
        env = GymEnv("Acrobot-v1", categorical_action_encoding=True)
        env = TransformedEnv(env, *transforms) if transforms else env
        return lambda: env.rollout(step_count, break_when_any_done=False)

    plain_rollout = make_rollout()
    stored_reward = build_reward("TIRE")
    cases = {
        "No transform": plain_rollout,
        "TorchRL's `StepCounter` on the env": make_rollout(StepCounter()),
        "TIRE on the env": make_rollout(build_reward("TIRE")),
        "TIRE on the finished rollout": lambda: stored_reward(plain_rollout()),
    }
    durations = {name: [] for name in cases}
    for _ in range(2 * repeat_count):
        for name, roll_out in cases.items():
            start_seconds = time.process_time()
            roll_out()
            durations[name].append(time.process_time() - start_seconds)
    costs = {name: 1e6 * median(values[repeat_count:]) / step_count for name, values in durations.items()}
    rows = {name: [f"{cost:,.0f}", f"{cost / costs['No transform']:.1f}"] for name, cost in costs.items()}
    print_table("A rollout of one GymEnv", ["Microseconds per step", "Ratio"], rows)


def benchmark_training():
    sizes, rows = (16, 128, 4096), {name: [] for name in [*COUNT_BASED, MIXED]}
    for count in sizes:
        with tempfile.TemporaryDirectory() as directory:
            flags = f"--task {TASK} --reward none --num-envs {count} --rollout {ROLLOUT} --out {directory}"
            ppo.train(ppo.configure([*flags.split(), f"--steps={max(200_000, 6 * ROLLOUT * count)}"]))
            logged = read_metrics(directory)
        step, env = 1e6 * count / compute_steps_per_second(logged[len(logged) // 2], logged[-1]), make_env(TASK, count)
        for name, row in rows.items():
            on_env, *batched = measure_step_costs(name, env, 12)
            row.append(f"{on_env / step:.1%} / {max(batched) / step:.1%}")
    print_table(
        "Added to `tire ppo --reward none`: on the env / the slowest other integration point",
        [f"{n:,} envs" for n in sizes],
        rows,
    )


def make_random_rollouts(envs, steps, length):
    """Rollouts in which every state is new, and episodes have this length."""
    views = torch.randint(6, (envs, steps + 1, 7, 7, 3), dtype=torch.uint8)
    done = (torch.arange(1, steps + 1) % length == 0).expand(envs, -1)[..., None]
    next_entries = {"observation": views[:, 1:], "done": done, "reward": torch.zeros(envs, steps, 1)}
    batch = {"observation": views[:, :-1], "action": torch.randint(7, (envs, steps)), "next": next_entries}
    return TensorDict(batch, [envs, steps]).split(ROLLOUT, 1)


def benchmark_episodes(envs=4, max_episode_length=27_000):
    rows, rollout_sets = (
        {},
        [
            make_random_rollouts(envs, 20 * ROLLOUT, 3),
            make_random_rollouts(envs, max_episode_length - max_episode_length % ROLLOUT, max_episode_length),
        ],
    )
    for name in COUNT_BASED + LEARNED:
        rewards = build_reward(name), build_reward(name)
        short, long = (
            [measure_seconds(reward, each.copy()) for each in steps]
            for reward, steps in zip(rewards, rollout_sets, strict=True)
        )
        rows[name] = [
            f"{1e6 * median(durations) / ROLLOUT / envs:,.0f}" for durations in (short[1:], long[1:10], long[-9:])
        ]
    columns = ["Episodes of 3 steps", "Early in a long one", f"At its step {max_episode_length:,}"]
    print_table(f"Microseconds a step of one of {envs} envs, stored", columns, rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "intrinsic_reward was nonzero")
    print(describe_machine())
    sections = {
        "interfaces": benchmark_interfaces,
        "single": benchmark_single_env,
        "training": benchmark_training,
        "episodes": benchmark_episodes,
    }
    for section in sys.argv[1:] or sections:
        sections[section]()
