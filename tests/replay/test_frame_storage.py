from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import Categorical, ReplayBuffer

from tire_torchrl import make_env
from tire_torchrl.envs.suites import SuiteDescriptor
from tire_torchrl.replay.frame_storage import FrameStorage, to_time_major
from tire_torchrl.replay.prioritized_sampler import PrioritizedSampler


def make_synthetic_rollout(env_count, steps, stack, done_probability, generator):
    """Every frame is a distinct integer. Stacks are zero before their episode's start, as ALE's are."""
    frames, rows = iter(range(1, 10**6)), []
    for _ in range(env_count):
        row, current = [], None
        for _ in range(steps):
            observation = current or [*[0] * (stack - 1), next(frames)]
            next_observation = [*observation[1:], next(frames)]
            done, terminal, reward = torch.rand(3, generator=generator).tolist()
            current = None if done < done_probability else next_observation
            flags = {"done": [current is None], "terminated": [current is None and terminal < 0.5]}
            next_entries = {"pixels": next_observation, "reward": [reward], **flags}
            row.append(TensorDict({"pixels": observation, "action": next_observation[-1] % 5, "next": next_entries}))
        rows.append(torch.stack(row))
    spec = {"pixels": torch.zeros(env_count, stack).long()}
    task = SimpleNamespace(descriptor=SuiteDescriptor(frame_stack_size=stack))
    return torch.stack(rows), SimpleNamespace(
        batch_size=[env_count],
        policy_keys=["pixels"],
        policy_input_spec=spec["pixels"],
        action_spec_unbatched=Categorical(5),
        task=task,
    )


def check_every_slot(buffer, collected, key, n_step, gamma):
    """`collected` is all the data added to the buffer, `[env, time]`."""
    env_count, step_count = collected.shape
    length, samples = buffer.storage.length, buffer[torch.arange(len(buffer))]
    assert len(buffer) == min(length, step_count) * env_count
    for env, row in enumerate(collected):
        done, rewards = row["next", "done"].flatten().tolist(), row["next", "reward"].flatten().tolist()
        for time in range(max(0, step_count - length), step_count):
            last = time
            while last + 1 < min(step_count, time + n_step) and not done[last]:
                last += 1
            sample = samples[time % length * env_count + env]
            assert torch.equal(sample[key], row[key][time])
            assert sample["action"] == row["action"][time]
            assert sample["steps_to_next_obs"] == last + 1 - time
            for name in (key, "done", "terminated"):
                assert torch.equal(sample["next", name], row["next", name][last])
            expected = sum(reward * gamma**offset for offset, reward in enumerate(rewards[time : last + 1]))
            assert sample["next", "reward"].item() == pytest.approx(expected, rel=1e-5)


@given(
    env_count=st.integers(1, 3),
    length=st.integers(4, 14),
    rollout=st.integers(1, 4),
    stack=st.sampled_from([1, 4]),
    n_step=st.sampled_from([1, 3, 20]),
    done_probability=st.sampled_from([0, 0.15, 0.5, 1]),
    steps=st.integers(2, 40),
)
def test_samples_match_collected_steps(env_count, length, rollout, stack, n_step, done_probability, steps):
    collected, env = make_synthetic_rollout(
        env_count, steps, stack, done_probability, torch.Generator().manual_seed(steps)
    )
    buffer = ReplayBuffer(
        storage=FrameStorage(env, env_count * length, ["reward"], n_step, 0.5), collate_fn=lambda x: x
    )
    for batch in collected.split(rollout, 1):
        buffer.extend(to_time_major(batch, "pixels"))
    check_every_slot(buffer, collected, "pixels", n_step, 0.5)
    copy, storage = FrameStorage(env, env_count * length, ["reward"], n_step, 0.5), buffer.storage
    copy.time = copy.first = storage.oldest
    for time in range(storage.oldest, storage.time):
        copy.append(storage.read(time, time + 1))
    assert_close(copy.get(torch.arange(len(copy))), storage.get(torch.arange(len(storage))))


@pytest.mark.parametrize("task", ["ALE/Breakout-v5", "MiniGrid-LavaGapS5-v0", "CartPole-v1"])
def test_samples_match_env_rollouts_across_resets_and_wraparound(task):
    env = make_env(task, 2)
    collected = env.rollout(290, break_when_any_done=False)
    assert collected["next", "done"][:, -180:-5].any()
    buffer = ReplayBuffer(storage=FrameStorage(env, 360, n_step=3), collate_fn=lambda x: x)
    for batch in collected.split(16, 1):
        buffer.extend(to_time_major(batch, env.observation_key))
    check_every_slot(buffer, collected, env.observation_key, 3, 0.99)


def test_storage_of_million_atari_steps_is_under_8_gb():
    env = make_env("ALE/Pong-v5", 16)
    with torch.device("meta"):
        storage = FrameStorage(env, 1_000_000, ["extrinsic_reward", "intrinsic_reward"])
    first_frames = 1.25 * 1_000_000 / 100 * 84 * 84  # if every episode had 100 steps
    assert 7.056e9 < storage.nbytes + first_frames < 7.2e9


def test_prioritized_sampler_frequencies_and_weights_follow_priorities():
    sampler, index = PrioritizedSampler(1000, alpha=0.5, beta=1), torch.tensor([0, 5, 300, 999])
    sampler.update_priority(index[:3], torch.tensor([1.0, 4, 16]))
    sampler.mark_update(index[3:])  # a new step
    sampled, info = sampler.sample(None, 20_000)
    assert sampled.unique().tolist() == index.tolist()
    assert_close(sampled.bincount()[index] / 20_000, torch.tensor([1, 2, 4, 4]) / 11, atol=0.01, rtol=0)
    assert_close(info["priority_weight"], 1 / torch.tensor([1, 2, 4, 4])[torch.searchsorted(index, sampled)])
