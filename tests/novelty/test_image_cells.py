import warnings
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from reference import clone_state, compute_reference_tire, get_bonus, make_walk_batch, module_state_equals
from torch.testing import assert_close
from torchrl.envs import EnvCreator, TransformedEnv

from tire_torchrl import CBET, RIDE, TIRE, Count, EpisodicRarity, InputError, NovelD, draw_gate, make_env
from tire_torchrl.diagnostics.gate_plot import find_image_cells


class Arcade(gymnasium.Env):
    """An avatar with 20 positions, an enemy on a fixed path, a flickering lamp, and a score for firing."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, turning=False):
        self.moves = [1, -1, 0, 0] if turning else [0, 1, -1, 0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.position, self.fired = 0, 10, 0
        return self.render_frame(), {}

    def step(self, action):
        self.time, self.fired = self.time + 1, self.fired + (action == 3)
        self.position = (self.position + self.moves[action]) % 20
        return self.render_frame(), 0.0, False, self.time == 100, {}

    def render_frame(self):
        screen = np.full((84, 84, 3), 40, np.uint8)
        screen[2:8, : 10 * (self.fired // 4)] = 255
        screen[30:38, self.time * 3 % 75 :][:, :8] = 200
        screen[40:50, 10:20] = 255 * self.np_random.integers(2)
        screen[60:68, 4 * self.position :][:, :4] = 255
        return screen


class Rooms(gymnasium.Env):
    """A first-person view of a ring of rooms, each with a noise texture of its own color. Action 1 changes the room."""

    observation_space = gymnasium.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(30)
    texture = np.random.default_rng(0).integers(60, size=(48, 48, 1))
    colors = np.random.default_rng(1).integers(190, size=(40, 3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.room = self.angle = 0
        return self.render_frame(), {}

    def step(self, action):
        self.time, self.room, self.angle = self.time + 1, self.room + (action == 1), self.angle + action
        return self.render_frame(), 0.0, False, self.time == 100, {}

    def render_frame(self):
        return (np.roll(self.texture, self.angle, 1) + self.colors[self.room % 40]).astype(np.uint8)


gymnasium.register("Rooms-v0", Rooms)
gymnasium.register("Arcade-v0", Arcade)
gymnasium.register("Turning-v0", Arcade, kwargs={"turning": True})


def make_calibrated_reward(task, steps=400, kind=TIRE):
    reward = kind(["pixels"])
    reward.calibrate(make_env(task, 2), steps)
    return reward


@pytest.fixture(scope="module")
def fitted():
    return make_calibrated_reward("Arcade-v0")


def collect_rollout(task, action=None):
    env = make_env(task, 2, seed=50)
    policy = None if action is None else lambda td: td.set("action", torch.full((2,), action))
    return env.rollout(200, policy, break_when_any_done=False)


def test_calibrated_cells_flicker_enemies_and_scores_give_zero_reward(fitted):
    for action in (0, 3):
        batch = collect_rollout("Arcade-v0", action)
        assert not get_bonus(fitted.clone()(batch)).any()
        assert get_bonus(TIRE(["pixels"])(batch)).count_nonzero() > 100


@pytest.mark.parametrize("kind", [RIDE, NovelD, partial(Count, key="auto"), partial(CBET, key="auto")])
def test_calibrate_any_bonus_fits_equal_cells(kind):
    cells, expected = (find_image_cells(make_calibrated_reward("Arcade-v0", 60, each)) for each in (kind, TIRE))
    assert cells.is_calibrated
    assert_close(cells.state_dict(), expected.state_dict())


def test_calibrated_cells_revisited_position_gives_zero_reward(fitted):
    batch = collect_rollout("Arcade-v0")
    is_nonzero, expected = (
        get_bonus(fitted.clone()(batch)) > 0,
        compute_reference_tire(batch, ["pixels"], state=lambda x: x[64].numpy().tobytes()),
    )
    assert not (is_nonzero & (expected == 0)).any()
    assert is_nonzero.sum() > 0.3 * expected.count_nonzero()


def test_calibrate_repeated_or_loaded_gives_equal_state(fitted):
    assert module_state_equals(make_calibrated_reward("Arcade-v0"), clone_state(fitted))
    loaded, batch = TIRE(["pixels"]), collect_rollout("Arcade-v0")
    loaded.load_state_dict(fitted.state_dict())
    assert_close(get_bonus(loaded(batch.clone())), get_bonus(fitted.clone()(batch.clone())))
    loaded.load_state_dict(TIRE(["pixels"]).state_dict())
    assert_close(get_bonus(loaded(batch.clone())), get_bonus(TIRE(["pixels"])(batch)))


def test_calibrated_cells_on_env_and_stored_floats_give_equal_rewards(fitted):
    batch = TransformedEnv(make_env("Arcade-v0", 2), fitted.clone()).rollout(120, break_when_any_done=False)
    floats = batch.clone().update({"pixels": batch["pixels"] / 255, ("next", "pixels"): batch["next", "pixels"] / 255})
    assert_close(get_bonus(fitted.clone()(floats)), get_bonus(batch))


def test_calibrate_zero_action_moves_agent_keeps_nonzero_reward():
    assert (
        0.02 < get_bonus(make_calibrated_reward("Turning-v0")(collect_rollout("Turning-v0"))).ne(0).float().mean() < 0.5
    )


def test_calibrate_moving_camera_rewards_new_rooms_and_not_turns():
    reward, batch = make_calibrated_reward("Rooms-v0", 200), collect_rollout("Rooms-v0")
    loaded = TIRE(["pixels"])
    loaded.load_state_dict(reward.state_dict())
    is_nonzero, enters_room = get_bonus(loaded(batch)) > 0, batch["action"] == 1
    assert not is_nonzero[~enters_room].any()
    assert is_nonzero[enters_room].float().mean() > 0.7
    draw_gate(reward, make_env("Rooms-v0"), "gate.png", steps=10)


def add_sensor_noise(env):
    noise = np.random.default_rng(0)
    return gymnasium.wrappers.TransformObservation(
        env, lambda frame: frame // 2 + noise.integers(32, size=frame.shape, dtype=np.uint8), env.observation_space
    )


def test_calibrate_noisy_fixed_camera_keeps_foreground_cells():
    reward = TIRE(["pixels"])
    reward.calibrate(make_env("Arcade-v0", 2, wrappers=[add_sensor_noise]), 60)
    assert find_image_cells(reward).has_foreground


def test_calibrated_cells_other_image_size_raises(fitted):
    with pytest.raises(InputError, match=r"calibrated on \[84, 84\]"):
        fitted.clone()(
            make_walk_batch(torch.zeros(1, 2, 64, 64, dtype=torch.uint8))
            .rename_key_("observation", "pixels")
            .rename_key_(("next", "observation"), ("next", "pixels"))
        )


def test_calibrated_cells_on_montezuma_separate_random_actions_from_noops():
    reward = make_calibrated_reward("ALE/MontezumaRevenge-v5")
    random, noop = (get_bonus(reward.clone()(collect_rollout("ALE/MontezumaRevenge-v5", a))).ne(0) for a in (None, 0))
    assert 0.02 < random.float().mean() < 0.5
    assert noop.sum() < random.sum() / 10


@pytest.mark.parametrize(("states", "message"), [(1, "at least 1%"), (10**9, "at most 90%"), (100, None)])
def test_gate_monitor_extreme_rate_warns_once(states, message):
    reward = TIRE(["observation"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for chunk in make_walk_batch(torch.randint(states, (8, 600))).split(50, 1):
            reward(chunk)
    assert [message in str(warning.message) for warning in caught] == ([True] if message else [])


def test_draw_gate_writes_image_and_preserves_state(fitted):
    initial_state = clone_state(fitted)
    draw_gate(fitted, make_env("Arcade-v0", 2), "gate.png", steps=60)
    assert len(Image.open("gate.png").getcolors(10**6)) > 20
    assert module_state_equals(fitted, initial_state)
    with pytest.raises(InputError, match="no image cells"):
        draw_gate(TIRE(["observation"]), make_env("CartPole-v1"), Path("none.png"), steps=5)


def test_draw_gate_shows_first_visits_where_bonus_is_zero(monkeypatch):
    """With no other episodes, every state has the rarity 1, so the bonus of `EpisodicRarity` is 0."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, _: figures.append(figure))
    draw_gate(make_calibrated_reward("Rooms-v0", 100, EpisodicRarity), make_env("Rooms-v0"), "gate.png", steps=200)
    (lines,) = figures[0].axes[-1].collections
    first_visit_steps = {segment[0, 0] for segment in lines.get_segments()}
    assert {1, 101} <= first_visit_steps  # the first steps of the two episodes
    assert 3 < len(first_visit_steps) < 20


def test_calibrated_cells_through_env_creator_stay_calibrated(fitted):
    env = EnvCreator(lambda: TransformedEnv(make_env("Arcade-v0"), fitted.clone()))()
    assert env.transform.gate.hasher.cells[0].is_calibrated
