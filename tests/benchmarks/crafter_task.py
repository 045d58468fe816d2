"""Crafter as a Gymnasium task. As a script, it prints the scores of the study `crafter`.

The score is that of Hafner (2022): `exp(mean(log(1 + rate))) - 1` over the achievements, where `rate` is the percentage
of all training episodes that have one.
"""

import json
from pathlib import Path

import gymnasium
import numpy as np

ACHIEVEMENTS = [
    *(f"collect_{name}" for name in ("coal", "diamond", "drink", "iron", "sapling", "stone", "wood")),
    *(f"make_{material}_{tool}" for material in ("iron", "stone", "wood") for tool in ("pickaxe", "sword")),
    *(f"place_{name}" for name in ("furnace", "plant", "stone", "table")),
    *("defeat_skeleton", "defeat_zombie", "eat_cow", "eat_plant", "wake_up"),
]


class Crafter(gymnasium.Env):
    """On an episode's last step, `info` has 1 for "ended" and for each of its achievements. Otherwise all are 0."""

    observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(17)

    def reset(self, *, seed=None, options=None):
        import crafter  # `studies.py` imports this module without the `suites` dependency group.

        super().reset(seed=seed)
        self.game = crafter.Env(seed=int(self.np_random.integers(2**31 - 1)))
        return self.game.reset(), {}

    def step(self, action):
        observation, reward, done, info = self.game.step(action)
        achievements = {name: done and info["achievements"][name] > 0 for name in ACHIEVEMENTS}
        is_dead = info["discount"] == 0
        return observation, reward, is_dead, done and not is_dead, achievements | {"ended": done}


gymnasium.register("Crafter-v0", Crafter)

if __name__ == "__main__":
    data_path = Path(__file__).parents[2] / "docs/benchmarks/data/crafter.jsonl"
    for run in map(json.loads, data_path.read_text().splitlines()):
        step_counts = np.diff(run["metrics"]["step"], prepend=0)
        episode_count = step_counts @ run["metrics"]["info/ended"]
        rates = {name: 100 * step_counts @ run["metrics"][f"info/{name}"] / episode_count for name in ACHIEVEMENTS}
        score = np.expm1(np.log1p(list(rates.values())).mean())
        print(f"{run['name']}: {score:.1f}% over {episode_count:.0f} episodes")
        print(", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()))
