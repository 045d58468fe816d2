"""`tire dqn` with TIRE against Stable-Baselines3's DQN with no bonus, on Pong: python tests/benchmarks/dqn.py

The peer has neither double nor dueling DQN, so both sides run the plain one: the Nature CNN, 16 envs, minibatches of 32
and an update every 4 steps. Each run is a separate process, and is timed from its first step to its last.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from timing import compare_interleaved, describe_machine

STEPS, ENVS, REPLAY = 3072, 16, 100_000
FLAGS = f"--task Pong --preset paper --steps {STEPS} --replay.size {REPLAY} --learning-starts 0 --epsilon-steps 1"
FLAGS += " --steps-per-update 4"
VANILLA_FLAGS = "--double False --dueling False"


def measure_tire(extra_flags):
    with tempfile.TemporaryDirectory() as directory:
        command = [
            sys.executable,
            "-m",
            "tire_torchrl.cli",
            "dqn",
            *f"{FLAGS} {extra_flags}".split(),
            "--out",
            directory,
        ]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads((Path(directory) / "summary.json").read_text())["steps_per_second"]


def measure_peer_subprocess():
    return float(subprocess.run([sys.executable, __file__, "--sb3"], check=True, capture_output=True).stdout)


def measure_stable_baselines():
    import ale_py  # noqa: F401  (registers the games)
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", ENVS), 4)
    updates = {"train_freq": 4, "gradient_steps": ENVS, "target_update_interval": 10_000, "learning_starts": 0}
    exploration = {"exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
    model = DQN("CnnPolicy", env, 1e-4, REPLAY, batch_size=32, device="cpu", **updates, **exploration)
    model.learn(0)  # resets the envs, which `tire` does not time either
    started = time.perf_counter()
    model.learn(STEPS, reset_num_timesteps=False)
    seconds = time.perf_counter() - started
    assert model._n_updates == STEPS // 4
    return model.num_timesteps / seconds


if __name__ == "__main__":
    if sys.argv[1:] == ["--sb3"]:
        print(measure_stable_baselines())
        sys.exit()
    print(describe_machine())
    speeds = compare_interleaved(
        {"tire dqn": lambda: measure_tire(VANILLA_FLAGS), "Stable-Baselines3": measure_peer_subprocess}
    )
    print(f"  ratio {median(speeds['tire dqn']) / median(speeds['Stable-Baselines3']):.2f}")
    compare_interleaved({"tire dqn, double and dueling": lambda: measure_tire("")}, repeats=1)
