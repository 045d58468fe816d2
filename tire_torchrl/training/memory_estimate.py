"""Estimate a run's memory and disk use from its config, and reject a run that cannot fit before it allocates.

Every estimate is a lower bound, so that no run that fits is rejected. `make_env` checks its own allocations.
"""

import dataclasses
import math
from itertools import pairwise
from pathlib import Path

import torch
from torchrl.data import TensorSpec

from tire_torchrl.agents.actor_critic import make_encoder
from tire_torchrl.agents.agent57.recurrent_q import PolicySetConfig
from tire_torchrl.config import learned_reward_configs as learned
from tire_torchrl.config.reward_expression import get_reward_names
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.models.observation_format import infer_spec_format
from tire_torchrl.objectives.sac import CRITIC_COUNT
from tire_torchrl.replay.observation_layout import ObservationLayout
from tire_torchrl.replay.sharded_buffer import BufferConfig
from tire_torchrl.resources import (
    check_allocations,
    get_address_space_limits,
    get_disk_limits,
    get_memory_limits,
    get_physical_memory_limits,
)

FLOAT_BYTES = 4
TRAINED_PARAMETER_BYTES = 12  # the value, the gradient and at least one optimizer moment
SAVED_PARAMETER_BYTES = 8
BATCH_COPY_COUNT = 2  # `Run` clones the collector's batch
TRANSITION_SCALAR_BYTES = 30  # action, log-probability, value, reward and done flags
TENSORDICT_BYTES = 4000  # Python objects, which the collector holds for each time step of a batch
WORKER_PROCESS_BYTES = 150e6  # private memory of a process that has imported TorchRL
GRID_RARITY_BYTES = 16  # EpisodicRarity's int64 temporaries, per element of a grid observation
MIN_PROBED_WIDTH = 4096  # a narrower first layer is too small to matter
MIN_BONUS_CHUNK_SIZE = 256  # steps that a bonus's network processes in one call


def check_run_fits(config: RunConfig, env: BatchedEnv, directory: Path) -> None:
    """Raise `InputError` if the run exceeds a limit. `env` provides the specs and the device, at any batch size."""
    if isinstance(replay := getattr(config, "replay", None), BufferConfig):
        _check_replay_fits(replay, env, directory)
    parameter_counts = _count_policy_parameters(config, env)
    allocations = {name: float(count * TRAINED_PARAMETER_BYTES) for name, count in parameter_counts.items()}
    allocations |= _estimate_batches(config, env) | _estimate_bonuses(config, env)
    step_objects = {} if config.has_workers else {f"--rollout {config.rollout}": config.rollout * TENSORDICT_BYTES}
    if env.device.type == "cpu":
        host_allocations = allocations | step_objects
    else:
        check_allocations(allocations, get_memory_limits(env.device))
        host_allocations = dict(step_objects)
    check_allocations(host_allocations, get_memory_limits())
    if config.has_workers and config.ray in (None, "local"):
        host_allocations[f"--workers {config.workers}"] = config.workers * WORKER_PROCESS_BYTES
        check_allocations(host_allocations, get_physical_memory_limits())  # `ulimit -v` is per process
    saved_bytes = {name: count * SAVED_PARAMETER_BYTES for name, count in parameter_counts.items()}
    check_allocations(saved_bytes, get_disk_limits(directory))


def _count_policy_parameters(config: RunConfig, env: BatchedEnv) -> dict[str, int]:
    network = config.network
    input_size = _probe_input_size(config, env) if max(network.widths, default=0) >= MIN_PROBED_WIDTH else 1
    layer_sizes = [input_size, *network.widths]
    first_count, *hidden_counts = (inputs * outputs for inputs, outputs in pairwise(layer_sizes))
    count = first_count + sum(hidden_counts) * _count_mlps(config)
    if network.recurrent:
        count += 8 * layer_sizes[-1] ** 2 * network.recurrent_layers
    counts = {_describe_network(config): count}
    return counts | {name: layer_sizes[-1] * width for name, width in _get_head_widths(config).items()}


def _count_mlps(config: RunConfig) -> int:
    """Return the number of trained MLPs of `config.network.widths`."""
    return 1 + CRITIC_COUNT if config.recipe == "sac" else 1


def _probe_input_size(config: RunConfig, env: BatchedEnv) -> int:
    """Return the encoder's number of parameters per unit of its first fully connected layer."""
    with torch.random.fork_rng(devices=[]):
        encoders = [make_encoder(env, dataclasses.replace(config.network, widths=(width,))) for width in (1, 2)]
    narrow, wide = (sum(parameter.numel() for parameter in encoder.parameters()) for encoder in encoders)
    return wide - narrow


def _check_replay_fits(replay: BufferConfig, env: BatchedEnv, directory: Path) -> None:
    """Check the stored frames now. The buffer checks its exact size, but only after calibration."""
    layout = ObservationLayout(env.policy_input_spec)
    frame_bytes = layout.size * layout.dtype.itemsize // env.task.descriptor.frame_stack_size
    allocation = {f"--replay.size {replay.size}": replay.size * frame_bytes}
    if replay.on_disk:
        check_allocations(allocation, get_disk_limits(directory))
    else:
        check_allocations(allocation, get_physical_memory_limits(), "reduce it, or use --replay.on-disk True")
    check_allocations(allocation, get_address_space_limits())


def _get_head_widths(config: RunConfig) -> dict[str, int]:
    """Return the total width of Agent57's hidden head layers, by its flag. Other recipes have none."""
    if not isinstance(policy_set := getattr(config, "family", None), PolicySetConfig):
        return {}
    head_count = policy_set.size if policy_set.shared else 1
    return {f"--family.head-width {policy_set.head_width}": head_count * policy_set.head_width}


def _count_minibatch_steps(config: RunConfig) -> int:
    settings = config.to_dict()
    if "replay" in settings:  # sampled with replacement, so the batch size is no bound
        return settings.get("minibatch", 1) * settings["replay"].get("length", 1)
    step_count = settings.get("minibatch", settings.get("rollouts_per_update", 1) * config.rollout)
    return min(step_count, config.num_envs * config.rollout)


def _describe_network(config: RunConfig) -> str:
    network = config.network
    flags = "--network.widths " + " ".join(map(str, network.widths))
    return f"{flags} --network.recurrent-layers {network.recurrent_layers}" if network.recurrent else flags


def _estimate_batches(config: RunConfig, env: BatchedEnv) -> dict[str, float]:
    specs = env.observation_spec.values(include_nested=True, leaves_only=True)
    observation_bytes = sum(spec.shape[1:].numel() * spec.dtype.itemsize for spec in specs)
    network = config.network
    state_size = 2 * network.recurrent_layers * sum(network.widths[-1:]) if network.recurrent else 0
    transition_bytes = 2 * (observation_bytes + (state_size + network.history) * FLOAT_BYTES) + TRANSITION_SCALAR_BYTES
    input_size = sum(env.observation_spec[key].shape[1:].numel() for key in env.counted_keys)
    step_bytes = transition_bytes * BATCH_COPY_COUNT
    if env.task.descriptor.is_grid_world and "episodic-rarity" in get_reward_names(config.reward):
        step_bytes += input_size * GRID_RARITY_BYTES
    batch_bytes = config.num_envs * config.rollout * step_bytes
    activation_size = sum(network.widths) * _count_mlps(config) + sum(_get_head_widths(config).values())
    step_count = _count_minibatch_steps(config)
    minibatch_bytes = step_count * (input_size + activation_size * FLOAT_BYTES)
    batch_name = f"--num-envs {config.num_envs} with --rollout {config.rollout}"
    if network.recurrent:
        batch_name += f" and {_describe_network(config)}"
    if network.history:
        batch_name += f" and --network.history {network.history}"
    return {
        batch_name: batch_bytes,
        f"a minibatch of {step_count} steps with {_describe_network(config)}": minibatch_bytes,
    }


def _estimate_bonuses(config: RunConfig, env: BatchedEnv) -> dict[str, float]:
    allocations: dict[str, float] = {}
    for name, bonus in config.get_reward_configs().items():
        if isinstance(bonus, learned.LearnedConfig) and name in get_reward_names(config.reward):
            flags = " ".join(f"--{name}.{key} {value}" for key, value in vars(bonus).items() if isinstance(value, int))
            allocations[f"{flags} on {config.num_envs} envs"] = _estimate_bonus(
                bonus, config, _get_bonus_input_size(env)
            )
    return allocations


def _get_bonus_input_size(env: BatchedEnv) -> int:
    return sum(_get_entry_input_size(env.observation_spec[key]) for key in env.counted_keys)


def _get_entry_input_size(spec: TensorSpec) -> int:
    if not infer_spec_format(spec, batch_ndim=1).is_convolutional:
        return spec.shape[1:].numel()
    side_lengths = sorted(spec.shape[1:])[-2:]
    return math.prod(max(1, length - 28) for length in side_lengths)  # the Nature CNN's output


def _estimate_bonus(bonus: learned.LearnedConfig, config: RunConfig, input_size: int) -> int:
    batch_size = config.num_envs * config.rollout
    parameter_count = bonus.width * bonus.features
    encoder_count = bonus.width * input_size
    value_count = batch_size * bonus.features + min(batch_size, MIN_BONUS_CHUNK_SIZE) * bonus.width
    match bonus:
        case learned.DisagreementConfig():
            parameter_count *= 2 * bonus.models
            encoder_count //= 3  # its encoder is not trained
        case learned.DEIRConfig():
            parameter_count += 6 * bonus.features**2  # the GRU
        case learned.E3BConfig():
            value_count += config.num_envs * bonus.features**2  # the inverse covariances
        case learned.RE3Config():
            value_count += min(bonus.memory, config.steps) * bonus.features + batch_size * bonus.k
        case learned.DRNDConfig():
            value_count += bonus.targets * (parameter_count + encoder_count)  # the fixed targets
        case learned.CFNConfig(memory=int(capacity)):
            value_count += min(capacity, config.steps) * input_size // FLOAT_BYTES  # at least one byte per element
        case learned.NGUConfig():
            value_count += batch_size * bonus.k
    parameter_bytes = TRAINED_PARAMETER_BYTES if bonus.is_trainable else FLOAT_BYTES
    return (parameter_count + encoder_count) * parameter_bytes + value_count * FLOAT_BYTES
