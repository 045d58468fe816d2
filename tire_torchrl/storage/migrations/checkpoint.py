"""Migrate a checkpoint, one component at a time."""

from collections.abc import Mapping, Sequence
from functools import partial

from tire_torchrl.storage.migrations import (
    agent_state,
    bandit_state,
    bonus_networks,
    env_state,
    pipeline_members,
    replay,
    reward_state,
    shared_state,
    sights_gate,
    statistics_state,
)
from tire_torchrl.storage.migrations.config import complete_v1_settings, migrate_settings
from tire_torchrl.storage.migrations.conversion import State, convert_state
from tire_torchrl.storage.migrations.custom_bonus import extract_custom_bonuses
from tire_torchrl.storage.migrations.optimizer_names import name_optimizer_state
from tire_torchrl.storage.migrations.versions import needs_migration

# The modules whose KEY_RENAMES and CONVERSIONS apply to each format-1 component, in order.
COMPONENT_MIGRATIONS = {
    "agent": [agent_state],
    "target_network": [agent_state],
    "loss": [agent_state],
    "bandit": [bandit_state],
    "shaping": [bonus_networks, sights_gate, shared_state, reward_state, pipeline_members],
    "stats": [shared_state, statistics_state],
    "env": [env_state],
    "replay": [replay],
}
OPTIMIZED_COMPONENTS = {"optimizer": "agent", "bonus_optimizer": "shaping"}


def migrate_checkpoint(
    checkpoint: State, source: object, recipe: str, parameter_names: Mapping[str, Sequence[str]]
) -> State:
    """A checkpoint in the current format.

    Args:
        checkpoint: The deserialized file.
        source: The file's path, for error messages.
        recipe: The run's recipe, which a format-1 checkpoint does not store.
        parameter_names: For each optimizer that will be restored, its parameters as "component.key". Format 1 does not
            record which tensors were trained.
    """
    if not needs_migration(checkpoint, source, default_version=1):
        return checkpoint
    settings = complete_v1_settings(checkpoint["settings"], recipe)
    migrated = {name: _convert_component(name, settings, state) for name, state in checkpoint.items()}
    for optimizer, component in OPTIMIZED_COMPONENTS.items():
        if optimizer in checkpoint and optimizer in parameter_names:
            convert = partial(_convert_with_prefix, component, settings)
            migrated[optimizer] = name_optimizer_state(
                checkpoint[optimizer], checkpoint[component], convert, parameter_names[optimizer]
            )
    migrated["progress"] = statistics_state.add_success_rate(checkpoint["progress"], migrated["stats"])
    migrated["settings"] = migrate_settings(settings)
    migrated["agent_spec"] = agent_state.infer_agent_spec(checkpoint["agent"], settings)
    return migrated


def _convert_component(component: str, settings: State, state: State) -> State:
    if component not in COMPONENT_MIGRATIONS:
        return state
    state, custom_state = extract_custom_bonuses(state, settings) if component == "shaping" else (state, {})
    for migration in COMPONENT_MIGRATIONS[component]:
        state = convert_state(state, settings, migration.KEY_RENAMES, migration.CONVERSIONS)
    return state | custom_state


def _convert_with_prefix(component: str, settings: State, state: State) -> State:
    converted = _convert_component(component, settings, state)
    return {f"{component}.{key}": value for key, value in converted.items()}
