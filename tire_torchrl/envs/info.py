"""Read success and other scalars from the `info` of single Gymnasium envs."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded, TensorSpec, Unbounded

from tire_torchrl.errors import InputError

SUCCESS_NAMES = ("is_success", "success")
SUCCESS_KEY = "info_success"
VALUES_KEY = "info_values"
PROBE_STEP_LIMIT = 10_000


class InfoRecorder(gymnasium.Wrapper):
    """Keeps the `info` of the latest step, which outer wrappers drop."""

    _info: Any = None

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) != 5:
            raise InputError(
                f"the `step` of {self.env} returned {len(result)} values; return Gymnasium's five: "
                "(observation, reward, terminated, truncated, info)"
            )
        self._info = result[4]
        return result

    def get_latest_info(self) -> dict[str, Any]:
        return self._info if isinstance(self._info, dict) else {}


class InfoReader:
    """Converts the latest `info` of `envs`, which each contain an `InfoRecorder`, to TensorDict entries.

    `SUCCESS_KEY` is 1 or 0, or -1 if it is not reported. `VALUES_KEY` has a column for each of `names`, with NaN for an
    entry that is not reported.
    """

    def __init__(self, envs: Sequence[gymnasium.Env], names: Sequence[str]) -> None:
        self.info_getters = [env.get_wrapper_attr("get_latest_info") for env in envs]
        self.names = names
        self.specs: dict[str, TensorSpec] = {SUCCESS_KEY: Bounded(-1, 1, (1,), dtype=torch.int8)}
        if names:
            self.specs[VALUES_KEY] = Unbounded((len(names),))

    def read_entries(self) -> dict[str, Tensor]:
        infos = [get_info() for get_info in self.info_getters]
        entries = {SUCCESS_KEY: np.array([[_read_success(info)] for info in infos], np.int8)}
        if self.names:
            rows = [[_read_scalar(info, name) for name in self.names] for info in infos]
            entries[VALUES_KEY] = np.array(rows, np.float32)
        return {key: torch.from_numpy(array) for key, array in entries.items()}


def _read_success(info: dict[str, Any]) -> int:
    for name in SUCCESS_NAMES:
        if not math.isnan(value := _read_scalar(info, name)):
            return int(value > 0)
    return -1


def _read_scalar(info: dict[str, Any], name: str) -> float:
    if (value := info.get(name)) is None:
        return math.nan
    try:
        return np.asarray(value, dtype=np.float64).item()
    except (TypeError, ValueError):
        raise InputError(
            f"info[{name!r}] is a {type(value).__name__}, but must be one number or boolean; convert it in a wrapper"
        ) from None


def find_info_names(env: gymnasium.Env, is_complete: Callable[[set[str]], bool]) -> set[str]:
    """Return the names in the `info` of one random episode, which ends early once `is_complete(names)`."""
    action_space = deepcopy(env.action_space)  # other instances may use the same object
    action_space.seed(0)
    env.reset(seed=0)
    names: set[str] = set()
    for _ in range(PROBE_STEP_LIMIT):
        _, _, terminated, truncated, _ = env.step(action_space.sample())
        names |= set(map(str, env.get_wrapper_attr("get_latest_info")()))
        if terminated or truncated or is_complete(names):
            break
    return names
