"""Resolve a recipe's config from the settings that a user gives, as flags or as keyword arguments."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tire_torchrl.config.reward_expression import parse_terms
from tire_torchrl.envs.observation_groups import find_observation_group
from tire_torchrl.envs.tasks import EnvSuite, find_tasks

if TYPE_CHECKING:
    from tire_torchrl.config.run_config import RunConfig

Config = TypeVar("Config", bound="RunConfig")
SCALING_SETTINGS = {"weight", "standardize", "center", "scale_by_return"}
TERM_SETTINGS = {"term_scaling", "term_weights"}
GROUP_SETTINGS = {"task", "env_kwargs", "wrappers", "flatten_observations", "network"}


def resolve_config(config_class: type[Config], overrides: Mapping[str, Any]) -> Config:
    """Return the validated config that has `overrides`, and the defaults of its task, preset and reward elsewhere.

    Args:
        config_class: A recipe's config class, such as `PPOConfig`.
        overrides: Settings, nested as in `config.json`: `{"task": "Pong", "tire": {"kappa": 50.0}}`.
    """
    suite = find_tasks(overrides.get("task", config_class.task))[0].suite
    return resolve_defaults(config_class, suite, overrides).with_checked_overrides(overrides)


def resolve_defaults(config_class: type[Config], suite: EnvSuite, overrides: Mapping[str, Any]) -> Config:
    """Return the defaults on `suite` for the preset and the reward in `overrides`, without applying `overrides`.

    The layers are, in order: the dataclass's defaults, `get_defaults`, `observation_defaults`, `get_reward_defaults`
    and `get_derived_defaults`.
    """
    preset = overrides.get("preset", config_class.preset)
    config = create_unresolved(config_class).with_overrides(config_class.get_defaults(suite, preset))
    if preset != "paper":
        config = config.with_overrides(_get_observation_defaults(config, suite, overrides))
    config = config.with_overrides({"reward": config.select_reward(overrides), "failure_cost": preset != "paper"})
    reward_defaults = _get_expression_defaults(config, suite, preset)
    ignored = TERM_SETTINGS if overrides.keys() & {"standardize", "scale_by_return"} else set()
    if preset != "paper" and overrides.get("standardize") and not reward_defaults["standardize"]:
        ignored = TERM_SETTINGS | SCALING_SETTINGS  # the default weight is for another scaling
    config = config.with_overrides({name: value for name, value in reward_defaults.items() if name not in ignored})
    return config.with_overrides(config.get_derived_defaults(overrides))


def _get_observation_defaults(config: "RunConfig", suite: EnvSuite, overrides: Mapping[str, Any]) -> dict[str, Any]:
    by_group = {group: defaults for (name, group), defaults in config.observation_defaults.items() if name == suite}
    if not by_group:  # Finding the group instantiates the env.
        return {}
    config = config.with_overrides({name: overrides[name] for name in GROUP_SETTINGS & overrides.keys()})
    if config.network.observation_kind == "vector":
        return by_group.get("other", {})
    return by_group.get(find_observation_group(config.get_tasks()[0]), {})


def _get_expression_defaults(config: "RunConfig", suite: EnvSuite, preset: str) -> dict[str, Any]:
    """Return the defaults of the rewards in `config.reward`. Each term has the weight and scaling that it has alone."""
    defaults: dict[str, Any] = {}
    terms = []
    for _, names in parse_terms(config.reward):
        factors = []
        for name in names:
            factor_defaults = config.get_reward_defaults(suite, preset, name)
            defaults = factor_defaults | defaults
            factors.append(config.with_overrides(factor_defaults))
        # A product is scaled only if all its factors are.
        terms.append(min(factors, key=lambda factor: factor.scaling != "none"))
    defaults |= {name: getattr(terms[0], name) for name in SCALING_SETTINGS}
    if len({(term.scaling, term.weight) for term in terms}) == 1:
        return defaults
    return defaults | {
        "standardize": False,
        "scale_by_return": False,
        "term_scaling": [term.scaling for term in terms],
        "term_weights": [term.weight / terms[0].weight for term in terms],
    }


def create_unresolved(config_class: type[Config]) -> Config:
    """Return a config with the dataclass's defaults alone. It imports no env package."""
    return type.__call__(config_class)


class ResolvingMeta(type):
    """Makes `Config(**settings)` call `resolve_config`, unless every field is given, as by `dataclasses.replace`."""

    def __call__(cls: Any, **settings: Any) -> Any:
        if settings.keys() == vars(create_unresolved(cls)).keys():
            return type.__call__(cls, **settings)
        if not settings:  # not validated, since a recipe may have a required setting
            return resolve_defaults(cls, find_tasks(cls.task)[0].suite, {})
        return resolve_config(cls, settings)
