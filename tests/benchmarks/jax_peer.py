"""`tire ppo` with its default bonus against NAVIX's PPO with none: python tests/benchmarks/jax_peer.py [SEED_COUNT ...]

Both get the same env count, rollout, minibatch, epochs and widths. NAVIX keeps its separate actor and critic. Each run
is a separate process on the default device, and its throughput excludes start-up and compilation. Neither evaluates.
"""

import json
import subprocess
import sys
import tempfile
import time
from statistics import median

from timing import compute_steps_per_second, describe_machine, print_table, read_metrics

STEP_COUNT = 512_000
REPEAT_COUNT = 3


def measure_navix(seed_count, settings):
    import flax.linen as nn
    import jax
    import navix
    import numpy as np
    from navix.agents import PPO, ActorCritic, PPOHparams

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, features):
            for width in settings["widths"]:
                features = nn.tanh(nn.Dense(width)(features))
            return features

    env = navix.make("Navix-KeyCorridorS3R3-v0", observation_fn=navix.observations.symbolic_first_person)
    observe, space = env.observation_fn, env.observation_space
    env = env.replace(
        observation_fn=lambda state: observe(state).ravel(),
        observation_space=space.replace(shape=(int(np.prod(space.shape)),)),
    )
    hparams = PPOHparams(budget=STEP_COUNT, **settings["hparams"])
    agent = PPO(hparams, ActorCritic(len(env.action_set), Encoder(), Encoder()), env)
    keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
    function, keys = (agent.train, keys[0]) if seed_count == 1 else (jax.vmap(agent.train), keys)
    start_time = time.perf_counter()
    train = jax.jit(function).lower(keys).compile()
    compiled_time = time.perf_counter()
    jax.block_until_ready(train(keys))
    return seed_count * STEP_COUNT / (time.perf_counter() - compiled_time), compiled_time - start_time


def run_navix(seed_count):
    from tire_torchrl.recipes.ppo import configure

    config = configure([])
    hparams = {"num_envs": config.num_envs, "num_steps": config.rollout, "num_epochs": config.epochs}
    hparams["num_minibatches"] = config.num_envs * config.rollout // config.minibatch
    settings = json.dumps({"widths": config.network.widths, "hparams": hparams})
    command = [sys.executable, __file__, "--navix", str(seed_count), settings]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def run_tire():
    with tempfile.TemporaryDirectory() as directory:
        flags = f"ppo --steps {STEP_COUNT} --log-every 20480 --capture True --frozen-evaluation False".split()
        flags += ["--wandb", "disabled", "--out", directory]
        subprocess.run([sys.executable, "-m", "tire_torchrl.cli", *flags], check=True, capture_output=True)
        rows = read_metrics(directory)
    return compute_steps_per_second(rows[0], rows[-1]), rows[0]["seconds"]


def format_results(results):
    speeds, seconds = zip(*results, strict=True)
    return [f"{median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})", f"{median(seconds):.1f}"]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--navix"]:
        print(json.dumps(measure_navix(int(sys.argv[2]), json.loads(sys.argv[3]))))
        sys.exit()
    measurements = {"`tire ppo`, 1 seed": run_tire}
    for count in map(int, sys.argv[1:] or ["1"]):
        measurements[f"NAVIX, {count} seed{'s' * (count > 1)}"] = lambda count=count: run_navix(count)
    results = [[measure() for measure in measurements.values()] for _ in range(REPEAT_COUNT)]
    rows = dict(zip(measurements, map(format_results, zip(*results, strict=True)), strict=True))
    print_table(describe_machine(), ["Steps/s in total", "Compilation or first ten batches, s"], rows)
