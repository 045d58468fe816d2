"""Record episodes of a policy as a GIF."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv
from PIL import Image

from tire_torchrl.envs.batched import BatchedEnv
from tire_torchrl.envs.factory import make_single_envs
from tire_torchrl.envs.gymnasium import make_array_env
from tire_torchrl.envs.noisy_tv import NoiseMode
from tire_torchrl.envs.seeds import TRAINING_SEED_LIMIT
from tire_torchrl.envs.tasks import Task
from tire_torchrl.errors import InputError
from tire_torchrl.evaluation.saved_agent import SavedAgent
from tire_torchrl.evaluation.trained_policy import TrainedPolicy, set_deterministic

MIN_FRAME_MILLISECONDS = 20  # browsers show shorter GIF frames for 100 ms
MAX_VIDEO_STEPS = 2000  # per episode
MAX_FRAME_SIZE = (320, 320)
MIN_FRAME_SIDE = 160  # a smaller frame is enlarged by an integer factor


def make_render_env(task: Task, noisy_tv: NoiseMode | None = None) -> BatchedEnv:
    """Make one env that renders RGB arrays, on held-out seeds. Raise if it cannot render a frame."""
    env = make_single_envs(task, 1, noisy_tv, TRAINING_SEED_LIMIT)
    assert isinstance(env.vector, SyncVectorEnv)
    original = env.vector.envs[0].unwrapped
    if "rgb_array" not in original.metadata.get("render_modes", ()):
        raise InputError(
            f"{task.spec.id} has no rgb_array render mode, so no video can be recorded; remove --video-every or --video"
        )
    original.render_mode = "rgb_array"
    if env.task.descriptor.requires_render_mode_at_init:
        with suppress(InputError):  # the constructor has no render_mode
            env.vector.envs[0] = make_array_env(env.task, render_mode="rgb_array")
            original.close()
    env.reset()
    try:
        _render_frame(env)
    except Exception as error:  # Each renderer has its own error types.
        raise InputError(
            f"{task.spec.id} cannot render a video frame ({type(error).__name__}: {error}); remove --video-every or "
            "--video, or set up its renderer (MuJoCo without a display requires MUJOCO_GL=egl or osmesa)"
        ) from error
    env.set_seed(TRAINING_SEED_LIMIT)
    return env


@torch.no_grad()
def record_video(
    saved: SavedAgent, path: Path, episodes: int = 4, task: Task | None = None, deterministic: bool = False
) -> None:
    """Write `episodes` episodes of `task`, by default the run's first, on held-out seeds to `path`."""
    base, frames = make_render_env(task or saved.config.get_tasks()[0], saved.config.noisy_tv), []
    with torch.random.fork_rng(devices=[]), set_deterministic(deterministic):
        agent = TrainedPolicy(saved, base)
        torch.default_generator.manual_seed(0)
        env = agent.add_env_transforms(base)
        for _ in range(episodes):
            data = env.reset()
            frames.append(_render_frame(base))
            for _ in range(MAX_VIDEO_STEPS):
                data = env.step_mdp(env.step(agent(data)))
                frames.append(_render_frame(base))
                if data["done"].item():
                    break
    base.close()
    duration = base.task.descriptor.video_frame_ms or max(
        MIN_FRAME_MILLISECONDS, 1000 / (base.vector.metadata.get("render_fps") or 30)
    )
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=duration, loop=0)


def _render_frame(env: BatchedEnv) -> Image.Image:
    pixels = np.asarray(env.vector.envs[0].unwrapped.render())
    if pixels.dtype.kind == "f" and pixels.max() <= 1:
        pixels = (255 * pixels).round()
    factor = max(1, MIN_FRAME_SIDE // max(pixels.shape[:2]))
    image = Image.fromarray(pixels.astype(np.uint8).repeat(factor, 0).repeat(factor, 1))
    image.thumbnail(MAX_FRAME_SIZE)
    return image.convert("P", palette=Image.Palette.ADAPTIVE)
