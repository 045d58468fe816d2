"""Resolve a Gymnasium id to its spec, its env suite and its success criterion."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from tire_torchrl.envs.atari.scores import RANDOM_AND_HUMAN_SCORES
from tire_torchrl.envs.info import SUCCESS_NAMES, InfoRecorder, find_info_names
from tire_torchrl.envs.seeds import isolate_global_rng
from tire_torchrl.envs.suites import SUITE_DESCRIPTORS, SuiteDescriptor
from tire_torchrl.envs.suites import EnvSuite as EnvSuite
from tire_torchrl.errors import InputError, check_choice, check_integer
from tire_torchrl.imports import import_object, import_user_module

WrapperFactory = str | Callable[[gymnasium.Env], gymnasium.Env]
"""A wrapper class or function, or its `module:Class` name."""

N12_S10 = "MiniGrid-MultiRoom-N12-S10-v0"
if N12_S10 not in gymnasium.registry:  # common in papers, but not registered by Farama
    gymnasium.register(
        N12_S10, "minigrid.envs:MultiRoomEnv", kwargs={"minNumRooms": 12, "maxNumRooms": 12, "maxRoomSize": 10}
    )
DEEP_SEA = "DeepSea-v0"
if DEEP_SEA not in gymnasium.registry:
    gymnasium.register(DEEP_SEA, "tire_torchrl.envs.deep_sea:DeepSea")

THESIS_TASKS = [
    "MiniGrid-Unlock-v0",
    "MiniGrid-DoorKey-8x8-v0",
    "MiniGrid-KeyCorridorS3R3-v0",
    "MiniGrid-UnlockPickup-v0",
    "MiniGrid-BlockedUnlockPickup-v0",
    "MiniGrid-MultiRoom-N6-v0",
    N12_S10,
    "MiniGrid-ObstructedMaze-1Dlh-v0",
    "MiniGrid-ObstructedMaze-2Dlh-v0",
    "MiniGrid-ObstructedMaze-2Dlhb-v1",  # -v0 has levels that cannot be solved
    "MiniGrid-LavaCrossingS9N2-v0",
    "MiniGrid-Dynamic-Obstacles-6x6-v0",
]
"""The tasks on which the time-variant C-BET thesis evaluates its explorers."""


@dataclass(frozen=True)
class Task:
    """A registered Gymnasium env, with the user's arguments and wrappers."""

    spec: EnvSpec
    suite: EnvSuite
    has_factory: bool = False
    """Whether the entry point is a function or a wrapper class, which may modify the env that it builds."""
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The user's arguments of `gymnasium.make`, which `spec` includes."""
    wrappers: tuple[WrapperFactory, ...] = ()
    flatten_observations: bool = False
    """Whether a Dict or Tuple observation becomes one vector."""
    has_mission: bool = False
    """Whether the observations include the tokens of MiniGrid's mission."""

    @property
    def label(self) -> str:
        """The task's name in `evaluation.json` and in reports."""
        return format_task_label(self.spec.id, self.env_kwargs, self.wrappers)

    @property
    def descriptor(self) -> SuiteDescriptor:
        return SUITE_DESCRIPTORS[self.suite]

    @property
    def success(self) -> str | float | None:
        """The criterion unless `info` reports success: "goal" (a positive terminal reward), a mean return or None."""
        return "goal" if self.suite == "minigrid" else self.spec.reward_threshold

    @property
    def game(self) -> str | None:
        """ALE's name of an Atari game."""
        return self.spec.kwargs["game"] if self.suite == "atari" else None

    def compute_human_normalized_score(self, score: float | None) -> float | None:
        """Return 0 for a random policy's score and 1 for a human's, or None outside the 57 Atari games."""
        if score is None or self.game not in RANDOM_AND_HUMAN_SCORES:
            return None
        if self.wrappers or self.env_kwargs.keys() - {"full_action_space", "repeat_action_probability"}:
            return None  # The reference scores are for the game's own rewards, rules and time limit.
        random, human = RANDOM_AND_HUMAN_SCORES[self.game]
        return (score - random) / (human - random)

    def make(self, **kwargs: Any) -> gymnasium.Env:
        """Instantiate and wrap the registered env, with `kwargs` as further arguments of `gymnasium.make`."""
        with self.convert_constructor_errors():
            env = gymnasium.make(self.spec, disable_env_checker=True, **kwargs)
        return self.apply_wrappers(env)

    @contextmanager
    def convert_constructor_errors(self) -> Iterator[None]:
        """Raise `InputError` if the env's constructor lacks a package, or rejects its arguments."""
        try:
            yield
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise InputError(f"task {self.spec.id!r} requires a missing package: {error}") from error
        except Exception as error:  # Envs validate their arguments with any type of exception.
            if not (self.env_kwargs or isinstance(error, TypeError)):
                raise
            cause = _format_error(error).partition(" was raised from the environment creator")[0]
            raise InputError(
                f"task {self.spec.id!r} rejects env_kwargs {dict(self.env_kwargs)} ({cause}); "
                "pass the arguments of its constructor in --env-kwargs"
            ) from error

    def apply_wrappers(self, env: gymnasium.Env) -> gymnasium.Env:
        """Wrap `env` in `wrappers`, of which the first is the innermost, and record their `info`."""
        for wrapper in self.wrappers:
            factory = import_object(wrapper, "--wrappers") if isinstance(wrapper, str) else wrapper
            try:
                env = factory(env)
            except Exception as error:
                raise InputError(
                    f"wrapper {wrapper} cannot wrap task {self.spec.id!r} ({_format_error(error)}); it is called "
                    "with the env alone, so set any other arguments in a subclass or a function"
                ) from error
            if not isinstance(env, gymnasium.Env):
                raise InputError(f"wrapper {wrapper} returned a {type(env).__name__}, but must return a gymnasium.Env")
        return InfoRecorder(env)

    def check_defines_success(self, flag: str) -> None:
        """Raise unless the task has a success criterion, or reports success in `info` during a random episode."""
        if self.success is not None:
            return
        if not self.game:
            with isolate_global_rng(), self.make() as env:
                if find_info_names(env, lambda names: not names.isdisjoint(SUCCESS_NAMES)).intersection(SUCCESS_NAMES):
                    return
        raise InputError(
            f"{flag} has no effect on {self.spec.id}, which has no reward_threshold, and reported neither "
            "info['is_success'] nor info['success'] in a random episode; omit it"
        )


def _format_error(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}:", *str(error).split()])


def format_task_label(task_id: str, env_kwargs: Mapping[str, Any], wrappers: Sequence[WrapperFactory]) -> str:
    """Return a name such as `Maze-v0 size=9 module:Wrapper`, which is the id alone without arguments and wrappers."""
    arguments = (f"{name}={json.dumps(env_kwargs[name], sort_keys=True)}" for name in sorted(env_kwargs))
    return " ".join([task_id, *arguments, *map(str, wrappers)])


_resolved_tasks: dict[str, Task] = {}  # a cache, since resolving a factory instantiates its env


def get_registered_tasks() -> dict[str, EnvSpec]:
    """Return Gymnasium's registry, after registering MiniGrid's and Atari's ids."""
    import_module("minigrid")
    import_module("ale_py")
    return gymnasium.registry


def find_tasks(
    ids: str | Sequence[str],
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperFactory] = (),
    flatten_observations: bool = False,
    missions: bool | None = None,
) -> list[Task]:
    """Resolve one id, a list of ids, or "A,B,C". The tasks must belong to one env suite.

    Args:
        ids: Gymnasium ids, or names of Atari games.
        env_kwargs: Arguments of `gymnasium.make` for every task.
        wrappers: Wrappers for every task.
        flatten_observations: Whether a Dict or Tuple observation becomes one vector.
        missions: Whether the observations include the mission. By default they do if any of the tasks requires it.

    Returns:
        One task per id. Its `success` is `None` if the task does not define success.
    """
    tasks = [_find_task(name.strip()) for name in (ids.split(",") if isinstance(ids, str) else ids)]
    if len({task.suite for task in tasks}) != 1:
        raise InputError(f"tasks {ids!r} must be one or more of the same env suite: MiniGrid, Atari or other")
    if not isinstance(env_kwargs or {}, Mapping):
        raise InputError(f"env_kwargs is {env_kwargs!r}, but must be a dict")
    if isinstance(wrappers, str) or not isinstance(wrappers, Sequence):
        raise InputError(f"wrappers is {wrappers!r}, but must be a list")
    tasks = [replace(task, flatten_observations=flatten_observations) for task in tasks]
    if env_kwargs or wrappers:
        tasks = [_customize_task(task, env_kwargs or {}, wrappers) for task in tasks]
    if missions and not tasks[0].descriptor.is_grid_world:
        raise InputError(
            f"only MiniGrid has missions, and {tasks[0].spec.id!r} is not a MiniGrid task; omit the option"
        )
    has_mission = any(map(_requires_mission, tasks)) if missions is None else missions
    return [replace(task, has_mission=has_mission) for task in tasks]


def _requires_mission(task: Task) -> bool:
    if task.descriptor.is_grid_world:
        from tire_torchrl.envs.minigrid.missions import requires_mission

        with suppress(InputError), isolate_global_rng(), task.make() as env:  # `make_env` reports the error
            return requires_mission(env)
    return False


def _customize_task(task: Task, env_kwargs: Mapping[str, Any], wrappers: Sequence[WrapperFactory]) -> Task:
    constructor_kwargs = dict(env_kwargs)
    step_limit = constructor_kwargs.pop("max_episode_steps", None)
    if step_limit is None:
        step_limit = task.spec.max_episode_steps
    elif step_limit == -1:  # Gymnasium's value for no limit
        step_limit = None
    else:
        check_integer(max_episode_steps=step_limit)
    spec = replace(task.spec, kwargs=task.spec.kwargs | constructor_kwargs, max_episode_steps=step_limit)
    return replace(task, spec=spec, env_kwargs=env_kwargs, wrappers=tuple(wrappers))


def _find_task(name: str) -> Task:
    module, _, name = name.rpartition(":")  # Gymnasium's form for a task that a module registers
    if module:
        import_user_module(module, f"task {module}:{name}")
    if name not in gymnasium.registry:
        game_ids = {_normalize_game_name(id[:-3]): id for id in get_registered_tasks() if id.startswith("ALE/")}
        name = game_ids.get(_normalize_game_name(name), name)
        try:
            check_choice("task", name, get_registered_tasks(), "tire list tasks")
        except InputError as error:
            hint = f"module {module!r} does not register it" if module else f"if a module registers it: module:{name}"
            raise InputError(f"{error} ({hint})") from None
    spec = gymnasium.registry[name]
    if name not in _resolved_tasks or _resolved_tasks[name].spec is not spec:
        _resolved_tasks[name] = _resolve_task(spec)
    return _resolved_tasks[name]


def _normalize_game_name(name: str) -> str:
    """Map a game's spellings in papers, ROM names and ids to one string."""
    return "".join(filter(str.isalnum, name.removeprefix("ALE/").lower().replace("'s", "")))


def _resolve_task(spec: EnvSpec) -> Task:
    entry_point: Any = spec.entry_point
    if isinstance(entry_point, str):
        if entry_point.startswith(("minigrid.", "ale_py.")):
            return Task(spec, "minigrid" if entry_point.startswith("minigrid.") else "atari")
        try:
            entry_point = gymnasium.envs.registration.load_env_creator(entry_point)
        except (gymnasium.error.DependencyNotInstalled, ImportError):
            return Task(spec, "gymnasium")  # `Task.make` reports it
    if isinstance(entry_point, type) and not issubclass(entry_point, gymnasium.Wrapper):
        return Task(spec, "minigrid" if _is_minigrid_class(entry_point) else "gymnasium")
    task = Task(spec, "gymnasium", has_factory=True)
    with suppress(InputError), isolate_global_rng(), task.make() as env:
        if _is_minigrid_class(type(env.unwrapped)) and isinstance(env.observation_space, gymnasium.spaces.Dict):
            return replace(task, suite="minigrid")
    return task


def _is_minigrid_class(env_class: type) -> bool:
    return any(base.__module__.startswith("minigrid.") for base in env_class.__mro__)
