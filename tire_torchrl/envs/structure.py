"""Dict and Tuple observations, as nested dicts of arrays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium import spaces

from tire_torchrl.errors import InputError

EntryPath = tuple[str, ...]


def is_structured(space: spaces.Space) -> bool:
    """Whether `space` has entries."""
    return isinstance(space, spaces.Dict | spaces.Tuple)


def is_flattenable(space: spaces.Space) -> bool:
    """Whether Gymnasium can convert each value of `space` to an array of one size."""
    with suppress(NotImplementedError):  # raised for a custom space
        return space.is_np_flattenable
    return False


def map_leaves(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Apply `function` to each leaf of `tree` and its counterparts. A tree is a leaf, or a mapping of trees."""
    if not isinstance(tree, Mapping):
        return function(tree, *other_trees)
    return {key: map_leaves(function, tree[key], *(other[key] for other in other_trees)) for key in tree}


def iterate_leaves(tree: Any) -> Iterator[Any]:
    """Yield the leaves of `tree`."""
    if not isinstance(tree, Mapping):
        yield tree
        return
    for subtree in tree.values():
        yield from iterate_leaves(subtree)


def to_space(tree: Any) -> spaces.Space:
    """Convert a tree of spaces to nested `Dict` spaces."""
    return spaces.Dict({key: to_space(tree[key]) for key in tree}) if isinstance(tree, Mapping) else tree


class StructuredObservation(gymnasium.ObservationWrapper):
    """Converts a Dict or Tuple space to nested `Dict` spaces of `Box` spaces, with string keys.

    A tuple's keys are "0", "1" and so on. An entry that is no `Box` is flattened, so a `Discrete` becomes one-hot.
    """

    def __init__(self, env: gymnasium.Env, task_id: str) -> None:
        super().__init__(env)
        self.task_id = task_id
        self.declared_space = env.observation_space
        self.observation_space = self._convert_space(env.observation_space, ())

    def observation(self, observation: Any) -> dict[str, Any]:
        return self._convert_value(self.declared_space, observation, ())

    def _convert_space(self, space: spaces.Space, path: EntryPath) -> spaces.Space:
        if is_structured(space) and (entries := _get_entries(space)):
            return spaces.Dict({str(key): self._convert_space(entries[key], (*path, str(key))) for key in entries})
        if is_structured(space) or not is_flattenable(space) or not spaces.flatdim(space):
            raise InputError(
                f"task {self.task_id!r} has the space {space} for {_describe_entry(path)}, which cannot be encoded; "
                "wrap the env to return fixed-size, nonempty arrays there, or to omit that entry"
            )
        return space if isinstance(space, spaces.Box) else spaces.flatten_space(space)

    def _convert_value(self, space: Any, value: Any, path: EntryPath) -> Any:
        if isinstance(space, spaces.Box):
            return value
        if not is_structured(space):
            with suppress(IndexError, KeyError, TypeError, ValueError):
                return spaces.flatten(space, value)
            raise InputError(
                f"task {self.task_id!r} returned {value!r} as {_describe_entry(path)}, which is outside {space}; "
                "fix the env or its observation_space"
            )
        entries, values = _get_entries(space), _get_entries(value)
        if values.keys() != entries.keys():
            raise InputError(
                f"task {self.task_id!r} returned the entries {list(values)} in {_describe_entry(path)}, but its "
                f"observation_space has {list(entries)}; fix the env or its observation_space"
            )
        return {str(key): self._convert_value(entries[key], values[key], (*path, str(key))) for key in entries}


def _get_entries(container: Any) -> dict[Any, Any]:
    """Return the entries of a mapping by key, and those of a sequence by index. A scalar has none."""
    if isinstance(container, Mapping):
        return dict(container)
    with suppress(TypeError):
        return dict(enumerate(container))
    return {}


def _describe_entry(path: EntryPath) -> str:
    return f"the observation entry {'.'.join(path)!r}" if path else "the observation"
