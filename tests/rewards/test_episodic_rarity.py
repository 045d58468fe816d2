"""EpisodicRarity against a reference with sets and counters."""

import math
from collections import Counter

import pytest
import reference
import torch
from hypothesis import given
from tensordict import TensorDict
from torch.testing import assert_close

from tire_torchrl import TIRE, EpisodicRarity, make_env


def compute_reference_rarity(batch, get_cells=None):
    """For each step, the largest `weight / sqrt(p)` among its new features. Without `get_cells`, those are states."""

    def get_features(state):
        cells = get_cells(state) if get_cells else {None: state}
        return {*cells.items(), *((None, value) for value in cells.values())}

    def get_weight(position):
        return 1 if position is None else min(1, 10 * local_changes[position] / max(1, changes[position]))

    episode_features = [None] * len(batch)
    counts, changes, local_changes = Counter(), Counter(), Counter()
    episode_count = 0
    rarities = torch.zeros(batch.shape)
    observations, next_observations = batch["observation"].tolist(), batch["next", "observation"].tolist()
    done = batch["next", "done"][..., 0].tolist()
    for step in range(batch.shape[1]):
        new_features = []
        for env in range(len(batch)):
            if episode_features[env] is None:
                episode_features[env] = get_features(observations[env][step])
                counts.update(episode_features[env])
                episode_count += 1
            features = get_features(next_observations[env][step])
            changed = {position for position, _ in features - get_features(observations[env][step])} - {None}
            changes.update(changed)
            local_changes.update(changed if len(changed) <= 2 else ())
            new_features.append(features - episode_features[env])
            counts.update(new_features[-1])
            episode_features[env] = None if done[env][step] else episode_features[env] | features
        for env, features in enumerate(new_features):
            values = [get_weight(each[0]) / math.sqrt(max(counts[each] / episode_count, 1e-3)) for each in features]
            rarities[env, step] = max(values, default=0)
    return rarities


def get_grid_cells(grid):
    return {(x, y): str(cell) for x, column in enumerate(grid) for y, cell in enumerate(column)}


def compute_bonus(reward, batch, chunk_length):
    chunks = [reward(chunk.clone()) for chunk in batch.split(chunk_length, 1)]
    return torch.cat(chunks, 1)["next", "intrinsic_reward"][..., 0]


def make_batch(observations, episode_length):
    """Consecutive `observations` `[env, time + 1, ...]`, where each episode starts in the last one's final state."""
    env_count, step_count = len(observations), observations.shape[1] - 1
    done = (torch.arange(1, step_count + 1) % episode_length == 0).expand(env_count, -1)[..., None]
    next_entries = {"observation": observations[:, 1:], "done": done, "reward": torch.zeros(done.shape)}
    return TensorDict({"observation": observations[:, :-1], "next": next_entries}, [env_count, step_count])


@pytest.mark.parametrize("chunk_length", [7, 300])
def test_bonus_on_minigrid_equals_reference(chunk_length):
    torch.manual_seed(0)
    env = make_env("MiniGrid-KeyCorridorS3R1-v0,MiniGrid-LavaGapS5-v0", 4)
    batch = env.rollout(300, break_when_any_done=False)
    rarities = compute_reference_rarity(batch, get_grid_cells)
    is_new_state = reference.compute_reference_tire(batch, beta=1.0, decay=lambda tau: 1.0)[..., 0]
    assert rarities.max() > 2
    assert_close(compute_bonus(EpisodicRarity(["observation"]), batch, chunk_length), rarities + is_new_state / 6)


def test_bonus_on_grid_without_channels_equals_reference():
    grids = torch.randint(4, (3, 61, 2, 3), generator=torch.Generator().manual_seed(0)) * 70_001
    batch = make_batch(grids, episode_length=10)
    bonus = compute_bonus(EpisodicRarity(["observation"], 2.0, state_weight=0), batch, 16)
    assert_close(bonus, 2 * compute_reference_rarity(batch, get_grid_cells))


def test_pair_weights_on_minigrid_select_the_carried_and_faced_cells():
    torch.manual_seed(0)
    reward = EpisodicRarity(["observation"])
    reward(make_env("MiniGrid-UnlockPickup-v0", 8).rollout(250))
    local_changes = reward.cell_rarities[0].change_counts[0].view(7, 7)
    assert local_changes.nonzero().tolist() == [[3, 5], [3, 6]]


def test_bonus_past_cell_value_limit_is_independent_of_batching():
    grids = torch.randint(1000, (2, 61, 3, 3), generator=torch.Generator().manual_seed(0))
    batch = make_batch(grids, episode_length=10)
    reward = EpisodicRarity(["observation"])
    assert_close(compute_bonus(reward, batch, 60), compute_bonus(EpisodicRarity(["observation"]), batch, 1))
    assert reward.cell_rarities[0].value_hashes.count_nonzero() == 255


@given(reference.random_walks())
def test_bonus_on_state_ids_equals_reference(case):
    batch, chunk_length = case
    expected = (compute_reference_rarity(batch) - 1).clamp(min=0)
    assert_close(compute_bonus(EpisodicRarity(["observation"]), batch, chunk_length), expected)


def test_bonus_of_state_in_one_of_many_episodes_is_capped():
    states = torch.zeros(2000, 2, dtype=torch.int64)
    states[0, 1] = 1
    bonus = compute_bonus(EpisodicRarity(["observation"]), make_batch(states, episode_length=1), 1)
    assert bonus[0, 0] == pytest.approx(math.sqrt(1000) - 1)


def test_bonus_on_noisy_tv_decays_while_hash_gate_stays_true():
    env = make_env("MiniGrid-Empty-16x16-v0", 2, noisy_tv="action")
    batch = env.rollout(100, lambda td: td.set("action", torch.full((2,), 6)))
    assert compute_bonus(TIRE(["observation"]), batch, 100).all()
    assert not compute_bonus(EpisodicRarity(["observation"], state_weight=0), batch, 100)[:, 60:].any()


@pytest.mark.parametrize("mode", ["always-objects", "action-objects"])
def test_bonus_ignores_positions_that_show_random_objects(mode):
    bonuses = []
    for noisy_tv in (None, mode):
        torch.manual_seed(0)
        env = make_env("MiniGrid-DoorKey-8x8-v0", 16, noisy_tv=noisy_tv, env_kwargs={"max_steps": 100})
        batch = env.rollout(300, break_when_any_done=False)
        bonuses.append(compute_bonus(EpisodicRarity(["observation"]), batch, 300))
    assert_close(compute_bonus(EpisodicRarity(["observation"]), batch, 7), bonuses[1])
    clean, noisy = (bonus[:, 100:] for bonus in bonuses)
    assert 0.05 < noisy.ne(0).float().mean() <= clean.ne(0).float().mean() < 0.5
    assert torch.corrcoef(torch.stack([clean, noisy]).flatten(1))[0, 1] > 0.9
