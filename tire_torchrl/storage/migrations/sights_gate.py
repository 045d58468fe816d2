"""Convert format 1's TIRE with a `sights` gate to `EpisodicRarity`. This runs first, on format-1 keys."""

import math
import re

import torch
from torch import Tensor

from tire_torchrl.novelty.hashing import hash_rows
from tire_torchrl.novelty.rarity import EPISODE_STAMP, MAX_CELL_VALUE_COUNT
from tire_torchrl.storage.migrations.conversion import Conversion, KeyRenames, State

REPORT_NAME = "object-rarity"  # the runs' past results are neither TIRE's nor EpisodicRarity's
TIRE_TERM = re.compile(r"(?<![\w:.-])tire(?![\w:.-])")
GATE_WEIGHT = 6.0
# A format-1 feature is (location, object type, color). Types 11 and 12 are a closed and a locked door.
ANYWHERE, AHEAD, CARRIED = range(3)
CELL_VALUES = [(kind, color, 0) for kind in range(11) for color in range(6)]
CELL_VALUES += [(4, color, state) for state in (1, 2) for color in range(6)]


def convert_settings(settings: State, v1_settings: State) -> State:
    """Replace the `tire` terms of a run with a `sights` gate, and reset that gate where it is an unused default."""
    tire = v1_settings["tire"]
    if not tire["gate"].endswith("sights"):
        return settings
    settings = settings | {"tire": settings["tire"] | {"gate": "hash"}}
    if not TIRE_TERM.search(v1_settings["reward"]):
        return settings
    rarity = {"scale": GATE_WEIGHT * tire["beta"], "state_weight": (tire["gate"] != "sights") / GATE_WEIGHT}
    recipe = "" if v1_settings["recipe"] == "ppo" else f"{v1_settings['recipe']} "
    return settings | {
        "reward": TIRE_TERM.sub("episodic-rarity", v1_settings["reward"]),
        "episodic_rarity": settings["episodic_rarity"] | rarity | {"key": tire["key"] or "auto"},
        "time_decay": tire["kappa"] if _moves_decay(v1_settings) else settings["time_decay"],
        "label": settings["label"] or recipe + TIRE_TERM.sub(REPORT_NAME, v1_settings["reward"]),
    }


def _moves_decay(v1_settings: State) -> bool:
    """Whether `--time-decay` can take over TIRE's own decay."""
    tire = v1_settings["tire"]
    is_exponential = tire["decay"] == "exponential" and tire["kappa"] not in ("adaptive", math.inf)
    return is_exponential and v1_settings["reward"] == "tire" and v1_settings["time_decay"] is None


def _convert_state(state: State, v1_settings: State) -> State:
    prefixes = [key.removesuffix("sights.seen") for key in state if key.endswith(".sights.seen")]
    return convert_gates(state, prefixes, _moves_decay(v1_settings))


def convert_gates(state: State, prefixes: list[str], adds_time_decay: bool = False) -> State:
    """Convert the TIRE at each of `prefixes`. With `adds_time_decay`, the result is a component of a `TimeDecay`."""
    for prefix in prefixes:
        old = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        view_shape = next(value.shape[1:3] for key, value in state.items() if key.endswith("episodes.observation_0"))
        width, depth = view_shape or (7, 7)  # the shape is empty before the first step
        new = _make_empty_state(len(old["sights.seen"])) | _convert_counts(old, width, depth)
        new |= {key: value for key, value in old.items() if not key.startswith(("sights.", "length."))}
        if adds_time_decay:
            tracker = {key: value for key, value in new.items() if key.startswith("episodes.")}
            new = tracker | {f"parts.0.{key}": value for key, value in new.items()}
        state = {key: value for key, value in state.items() if not key.startswith(prefix)}
        state |= {prefix + key: value for key, value in new.items()}
    return state


def _make_empty_state(env_count: int) -> State:
    """A hash gate and a count table without entries."""
    shapes: dict[str, tuple[int, ...]] = {}
    shapes |= {f"gate.visited.{name}": (env_count,) for name in ("count", "origin", "episode")}
    shapes |= {"gate.visited.slots": (env_count, 0), "states.owner": (env_count,), "states.resets": (env_count,)}
    shapes |= {"states.time": (), "states.owners": (), "states.shared_resets": (1,), "states.table.size": ()}
    shapes |= {"states.table.keys": (4096,), "states.table.values": (4096,)}
    state = {key: torch.zeros(shape, dtype=torch.int64) for key, shape in shapes.items()}
    return state | {"gate.key.scale": torch.ones(1, dtype=torch.float64)}


def _convert_counts(old: State, width: int, depth: int) -> State:
    """The counts ahead and carried are exact. Every other position gets the count of "anywhere else"."""
    locations = torch.full((width, depth), ANYWHERE)
    locations[width // 2, -2:] = torch.tensor([AHEAD, CARRIED])
    has_occurred = old["sights.episodes_with"].view(3, -1).any(0)

    def convert_table(table: Tensor) -> Tensor:
        by_value = table.long().unflatten(-1, (3, -1))[..., has_occurred].transpose(-1, -2)
        features = torch.cat([by_value.amax(-1, keepdim=True), by_value[..., locations.flatten()]], -1)
        return torch.nn.functional.pad(features, (0, 0, 1, 0)).flatten(-2)  # id 0 is for values past the limit

    hashes = hash_rows([torch.tensor(CELL_VALUES, dtype=torch.uint8)])[has_occurred]
    return {
        "episode_count": old["sights.episodes"],
        "cell_rarities.0.value_hashes": torch.nn.functional.pad(hashes, (0, MAX_CELL_VALUE_COUNT - len(hashes))),
        "cell_rarities.0.feature_episode_counts": convert_table(old["sights.episodes_with"]),
        "cell_rarities.0.change_counts": torch.stack([locations != ANYWHERE] * 2).flatten(1).long(),
        "cell_rarities.0.episode_index": torch.ones(len(old["sights.seen"]), dtype=torch.int64),
        "cell_rarities.0.max_stamps": convert_table(old["sights.seen"]) * EPISODE_STAMP,
    }


KEY_RENAMES: KeyRenames = []
CONVERSIONS: list[Conversion] = [_convert_state]
