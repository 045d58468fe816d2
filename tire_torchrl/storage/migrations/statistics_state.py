"""Migrate the `state_dict` of `EpisodeStats`, which a format-1 checkpoint stores as "stats"."""

import torch

from tire_torchrl.storage.migrations.conversion import Conversion, KeyRenames, State
from tire_torchrl.transforms.episode_window import SUCCESS


def extract_window(state: State, settings: State) -> State:
    """Format 1 stores the window as the first `settled` rows of `records`. Fewer than 10 episodes are no estimate."""
    size = int(state["settled"])
    window_records = state["records"][: size if size >= 10 else 0].clone()
    windows = {"window_records": window_records, "recent_records": window_records.clone()}
    return {key: value for key, value in state.items() if key != "settled"} | windows


def add_success_source(state: State, settings: State) -> State:
    """Format 1 never read success from `info`."""
    return state | {"is_success_reported": torch.tensor(False)}


def add_success_rate(progress: State, migrated_stats: State) -> State:
    """Keep the success rate that format 1 reported at the checkpoint's step, from its training episodes."""
    successes = migrated_stats["window_records"][:, SUCCESS]
    metrics = {"success_rate": successes.mean().item() if len(successes) else None}
    return progress | {"frozen_step": progress["step"], "frozen_metrics": metrics}


KEY_RENAMES: KeyRenames = [(r"^time$", "step_count")]
CONVERSIONS: list[Conversion] = [extract_window, add_success_source]
