"""Fit a transform's state hashers and input statistics to seeded random rollouts."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from tire_torchrl.models.observation_normalizer import has_observation_normalizer, update_normalizers
from tire_torchrl.novelty.image_cells import has_moving_camera, quantize_grayscale, summarize_frames
from tire_torchrl.novelty.input_statistics import InputStatistics
from tire_torchrl.novelty.online_calibration import OnlineCalibration
from tire_torchrl.novelty.state_hash import SAMPLE_ENV_COUNT, StateHasher
from tire_torchrl.progress import track_progress
from tire_torchrl.transforms.rollout_transform import RolloutTransform
from tire_torchrl.transforms.state import frozen

CHUNK_LENGTH = 50  # steps whose complete TensorDicts are in RAM at once
NOOP_PERIOD = 200
NOOP_STEP_COUNT = 150  # steps with the zero action at the start of each period
SETTLING_STEP_COUNT = 20  # steps for which a jump or a fall can continue after the last action

Chunks = dict[tuple[StateHasher, int], list[Tensor]]


def calibrate_transform(transform: RolloutTransform, env: EnvBase, step_count: int, seed: int) -> None:
    """Fit input statistics to a random rollout, which replaces any earlier fit and ends the warm-up's fitting.

    Image cells and channel masks also need a rollout with no-ops, which exposes the action-independent changes.
    """
    clone = transform.clone()  # `transform` may be on `env`, whose state is restored after each rollout
    _fit_statistics(clone, env, step_count, seed)
    transform.move_to(clone.episodes.elapsed.device)
    copy_calibration(clone, transform)


def copy_calibration(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the current formats and input statistics of `source`, as final. Both have the same structure."""
    for source_module, module in zip(source.modules(), target.modules(), strict=True):
        if isinstance(module, InputStatistics | OnlineCalibration):
            module.load_state_dict(source_module.state_dict())
        if isinstance(module, InputStatistics):
            module.is_final.fill_(True)


def _fit_statistics(transform: RolloutTransform, env: EnvBase, step_count: int, seed: int) -> None:
    modules = list(_find_statistics(transform, transform))
    for owner, module in modules:
        owner.calibration.reset_state()
        module.reset_state()
        module.refit(is_final=True)
    modules = [(owner, module) for owner, module in modules if not getattr(module, "online_only", False)]
    samples = _RolloutSamples(transform, modules)
    with closing(collect_random_rollouts(env, step_count, seed)) as batches:
        for batch in batches:
            transform.move_to(transform.to_rollout(batch).done.device)
            for owner in {owner for owner, _ in modules}:
                owner.calibration.update_formats(owner, owner.to_rollout(batch))
            for owner, module in modules:
                module.observe(owner.to_rollout(batch))
            samples.append(batch)
            if has_observation_normalizer(transform):
                with frozen(transform), update_normalizers(transform):
                    transform.end_episodes()
                    transform(batch)
            elif not (samples.grids or any(owner.calibration.evidence.numel() for owner, _ in modules)):
                break  # other symbols need no fitting
    for _, module in modules:
        module.refit(is_final=True)
    _fit_buckets(samples)
    if samples.frames or samples.grids:
        noop_samples = _RolloutSamples(transform, modules)
        for batch in collect_random_rollouts(env, step_count, seed, with_noops=True):
            noop_samples.append(batch)
        _fit_cells(samples, noop_samples)
        _fit_channel_masks(samples, noop_samples)


class _RolloutSamples:
    """The inputs of the state hashers in the first envs of a rollout, as chunks by hasher and input index."""

    def __init__(self, transform: RolloutTransform, modules: list[tuple[Any, InputStatistics]]) -> None:
        self.transform = transform
        self.hashers = [(owner, module) for owner, module in modules if isinstance(module, StateHasher)]
        self.done: list[Tensor] = []
        self.frames: Chunks = defaultdict(list)
        self.summaries: Chunks = defaultdict(list)
        self.vectors: Chunks = defaultdict(list)
        self.grids: Chunks = defaultdict(list)

    def append(self, batch: TensorDictBase) -> None:
        self.done.append(self.transform.to_rollout(batch).done[:SAMPLE_ENV_COUNT])
        for owner, hasher in self.hashers:
            rollout = owner.to_rollout(batch)
            for chunks, samples in (
                (self.frames, hasher.sample_frames(rollout, quantize_grayscale)),
                (self.summaries, hasher.sample_frames(rollout, summarize_frames)),
                (self.vectors, hasher.sample_vectors(rollout)),
                (self.grids, hasher.sample_binary_grids(rollout)),
            ):
                for index, sample in samples.items():
                    chunks[hasher, index].append(sample)
        # A grid is binary only if all its chunks are.
        self.grids = defaultdict(list, {key: each for key, each in self.grids.items() if len(each) == len(self.done)})

    def compute_starts(self) -> Tensor:
        """Return `[env, time]`: whether a step is the first of its episode."""
        start = torch.cat(self.done, 1).roll(1, 1)
        start[:, 0] = True
        return start

    def compute_episode_ids(self) -> Tensor:
        start = self.compute_starts()
        return start.flatten().cumsum(0).view_as(start)


def _fit_buckets(samples: _RolloutSamples) -> None:
    for _, hasher in samples.hashers:
        vectors = {index: torch.cat(each, 1) for (owner, index), each in samples.vectors.items() if owner is hasher}
        hasher.fit_bucket_width(vectors, samples.compute_episode_ids())


def _fit_cells(samples: _RolloutSamples, noop_samples: _RolloutSamples) -> None:
    episode_ids = samples.compute_episode_ids()
    for (hasher, index), chunks in samples.frames.items():
        frames = torch.cat(chunks, 1)
        skipped_count = episode_ids.shape[1] - frames.shape[1]  # steps that were too dark to be recognized as images
        frame_episode_ids = episode_ids[:, skipped_count:].contiguous()
        noop_frames = torch.cat(noop_samples.frames[hasher, index], 1)
        is_idle = _find_idle_steps(episode_ids.shape[1], episode_ids.device)
        if has_moving_camera(frames, noop_frames, is_idle):
            hasher.cells[index].fit_summary(torch.cat(samples.summaries[hasher, index], 1), frame_episode_ids)
        else:
            hasher.cells[index].fit(frames, frame_episode_ids, noop_frames, is_idle)


def _fit_channel_masks(samples: _RolloutSamples, noop_samples: _RolloutSamples) -> None:
    start = noop_samples.compute_starts()
    is_idle = _find_idle_steps(start.shape[1], start.device) & ~start
    for hasher, index in samples.grids.keys() & noop_samples.grids.keys():
        grids = torch.cat(samples.grids[hasher, index], 1)
        noop_grids = torch.cat(noop_samples.grids[hasher, index], 1)
        format_ = hasher.get_format(index, grids[0])
        hasher.channel_masks[index].fit(format_, grids, samples.compute_episode_ids(), noop_grids, is_idle)


def _find_idle_steps(step_count: int, device: torch.device) -> Tensor:
    """Return `[time]`: the steps of a rollout with no-ops at which earlier actions no longer have an effect."""
    steps = torch.arange(step_count, device=device)
    is_settled = (steps % NOOP_PERIOD >= SETTLING_STEP_COUNT) | (steps < SETTLING_STEP_COUNT)
    return (steps % NOOP_PERIOD < NOOP_STEP_COUNT) & is_settled


def _find_statistics(module: nn.Module, owner: RolloutTransform) -> Iterator[tuple[Any, InputStatistics]]:
    """Yield each `InputStatistics` with the innermost transform that contains it, whose `in_keys` it reads."""
    for child in module.children():
        if isinstance(child, InputStatistics):
            yield owner, child
        yield from _find_statistics(child, child if isinstance(child, RolloutTransform) else owner)


def collect_random_rollouts(
    env: EnvBase, step_count: int, seed: int, with_noops: bool = False
) -> Generator[TensorDictBase, None, None]:
    """Reseed and reset `env`, and yield a random rollout in chunks `[..., time]`. The env's transforms are frozen."""
    with torch.random.fork_rng(), frozen(env), torch.no_grad():
        torch.manual_seed(seed)
        env.set_seed(seed)
        data = env.reset()
        description = "calibration with no-ops" if with_noops else "calibration"
        for steps in track_progress(torch.arange(step_count).split(CHUNK_LENGTH), description):
            transitions = []
            for step in steps.tolist():
                is_noop = with_noops and step % NOOP_PERIOD < NOOP_STEP_COUNT
                data = data.update(env.full_action_spec.zero()) if is_noop else env.rand_action(data)
                transition, data = env.step_and_maybe_reset(data)
                transitions.append(transition.clone())
            yield TensorDict.stack(transitions, len(env.batch_size)).refine_names(..., "time")
