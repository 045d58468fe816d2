"""Migrate the modules that occur in both the reward pipeline and `EpisodeStats`: episode trackers, hashers and gates.

These tables apply to both states, before those of `reward_state` and `statistics_state`.
"""

import torch

from tire_torchrl.storage.migrations.conversion import Conversion, KeyRenames, State


def _add_calibration_state(state: State, settings: State) -> State:
    """Add the state of online calibration. Observation formats are inferred again, and the saved scales are final."""
    state = dict(state)
    for owner in [
        key.removesuffix("episodes.observation_0") for key in state if key.endswith("episodes.observation_0")
    ]:
        input_count = sum(key.startswith(f"{owner}episodes.observation_") for key in state)
        added = make_calibration_state("calibration")
        for name in ("hasher", "state_hasher", "change_hasher", "gate.hasher", "visits.hasher"):
            if (scale := state.pop(f"{owner}{name}.scale", None)) is not None:
                added |= make_hasher_state(name, input_count, {0: scale})  # A recipe's only float vector is input 0.
        if f"{owner}neighbors.states" in state:  # RE3
            added |= make_statistics_state("standardizer", input_count)
        if any(key.startswith(f"{owner}gate.encoder.") for key in state):
            added |= make_statistics_state("gate.standardizer", input_count)
        state = {owner + key: value for key, value in added.items()} | state
    return state


def make_calibration_state(name: str) -> State:
    """The initial state of the `OnlineCalibration` at the path `name`."""
    return {f"{name}.step_count": torch.tensor(0), f"{name}.evidence": torch.zeros(0, 5).double()}


def make_statistics_state(name: str, input_count: int) -> State:
    """Final, empty statistics for the `InputStatistics` at the path `name`."""
    state = {f"{name}.is_final": torch.tensor(True)}
    for index in range(input_count):
        state[f"{name}.moments.{index}.count"] = torch.zeros(()).double()
        for field in ("mean", "variance", "fitted_mean", "fitted_std"):
            state[f"{name}.moments.{index}.{field}"] = torch.zeros(0).double()
    return state


def make_hasher_state(name: str, input_count: int, scales: dict[int, torch.Tensor]) -> State:
    """A hasher's state, with the bucket `scales` by input index. Format 1 omits uncalibrated image cells."""
    state = make_statistics_state(name, input_count) | {f"{name}.pinned_hashes": torch.zeros(2, 0).long()}
    state |= {f"{name}.moments.{index}.fitted_std": scale for index, scale in scales.items()}
    for index in range(input_count):
        state[f"{name}.cells.{index}.contrast"] = torch.zeros(0, 0, 32, dtype=torch.int8)
        state[f"{name}.cells.{index}.level_width"] = torch.tensor(1.0)
        state[f"{name}.cells.{index}.level_count"] = torch.tensor(8)
        state[f"{name}.cells.{index}.summary_width"] = torch.zeros(0)
        state[f"{name}.cells.{index}.brightness_samples"] = torch.zeros(0, 8, 11)
        state[f"{name}.channel_masks.{index}.is_kept"] = torch.zeros(0, dtype=torch.bool)
    return state


KEY_RENAMES: KeyRenames = [
    (r"\b(state_|change_|)key\.(?=scale$|cells\.)", r"\1hasher."),
    (r"(\.cells\.\d+)\.step$", r"\1.level_width"),
    (r"\bvisited\.origin$", "visited.start_hash"),
    (r"\b(visited|counts)\.episode$", r"\1.episode_index"),
    (r"\b(states|changes)\.time$", r"\1.step_count"),
    (r"\b(states|changes)\.owners$", r"\1.table_count"),
    (r"\b(states|changes)\.owner$", r"\1.table_id"),
    (r"\b(states|changes)\.(shared_|)resets$", r"\1.\2reset_count"),
]
CONVERSIONS: list[Conversion] = [_add_calibration_state]
