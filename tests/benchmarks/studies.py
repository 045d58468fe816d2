"""Studies made of `tire grid` and `tire report`: python tests/benchmarks/studies.py [--figures] STUDY ...

Runs go to runs/studies/, and are resumed or skipped when they are there. The data of each report goes to
docs/benchmarks/data/NAME.jsonl. With --figures nothing is trained: reports and figures are rebuilt from that data.
Defaults were tuned on seeds from 100 up, and these use 1 to 3. A default chosen after a look at those gets later ones.
"""

import json
import os
import shlex
import shutil
import sys
from itertools import product
from pathlib import Path

import timing  # noqa: F401  (keeps W&B offline)
from crafter_task import ACHIEVEMENTS

from tire_torchrl.cli import main
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.grid.jobs import get_run_directory
from tire_torchrl.recipes.pretrain import MULTI_ENV
from tire_torchrl.storage.serialization import to_json

RUNS = Path("runs/studies")
RESULTS = Path("docs/benchmarks/data")
IMAGES = Path("docs/benchmarks/images")


def format_minigrid_ids(names):
    return " ".join(f"MiniGrid-{name}" + "-v0" * ("-v" not in name) for name in names.split())


def format_methods(flags_by_label):
    return " ".join(shlex.quote(f"{flags} --label {shlex.quote(label)}") for label, flags in flags_by_label.items())


NINE = "DoorKey-8x8 DoorKey-16x16 KeyCorridorS3R3 KeyCorridorS4R3 MultiRoom-N6 UnlockPickup BlockedUnlockPickup"
NINE += " ObstructedMaze-1Dlh MultiRoom-N12-S10"
OBSTACLES = " ".join(f"Dynamic-Obstacles-{size}" for size in "5x5 Random-5x5 6x6 Random-6x6 8x8 16x16".split())
RARITY = "episodic-rarity"
HARM_GRID = "ppo --log-every 2.5e4 --evaluate='--episodes 200'"
HARD = "KeyCorridorS6R3 ObstructedMaze-2Dlh LockedRoom ObstructedMaze-Full-v1"
HARD_GRID = "ppo --preset hard --seeds 4 5 6 --log-every 1e5 --evaluate"
HARD_CONTROL = "--rewards none --steps 3e6 --frozen-evaluation False --evaluate='--episodes 20'"
LARGE_CORRIDOR = """--tasks MiniGrid-KeyCorridorS6R3-v0 --env-kwargs '{"room_size": 10, "num_rows": 7}'"""
POINT_MAZE = """--tasks gymnasium_robotics:PointMaze_Large-v3 --env-kwargs '{"continuing_task": false}'"""
MY_WAY_HOME = "--tasks vizdoom.gymnasium_wrapper:VizdoomMyWayHome-v1"
MY_WAY_HOME += """ --env-kwargs '{"frame_skip": 4, "screen_resolution": "RES_160X120"}'"""
MY_WAY_HOME += " --wrappers tests.benchmarks.wrappers:halve_screen tests.benchmarks.wrappers:ReportSuccess"
CRAFTER = "--tasks crafter_task:Crafter-v0 --log-every 5e4 --frozen-evaluation False --evaluate='--episodes 30'"
CRAFTER += f" --log-info ended {' '.join(ACHIEVEMENTS)}"
UNTIL_SOLVED, FEW = "--stop-at-success 0.95 --log-every 5e4", "--evaluate='--episodes 100'"
ABLATIONS = {
    "all": RARITY,
    "TIRE": "tire",
    "no pairs": f"{RARITY} --episodic-rarity.pair-weight 0",
    "no state term": f"{RARITY} --episodic-rarity.state-weight 0",
}
NOISY = {name: name for name in (RARITY, "tire")}
AGENT57 = format_methods({f"Agent57, {bonus}": bonus for bonus in ("ngu", RARITY)})
MEME = format_methods({f"MEME, {bonus}": f"{bonus} --preset meme" for bonus in ("ngu", RARITY)})
DOOR, CORRIDOR = format_minigrid_ids("DoorKey-8x8"), format_minigrid_ids("KeyCorridorS3R3")
AGENT_GRID = "--steps 3e6 --log-every 2e4 --evaluate --stop-at-success"

# TIRE as published, on the recipe's optimizer.
KAPPAS = {
    f"kappa {kappa}": f"tire --tire.gate hash --tire.kappa {kappa}" for kappa in (50, 500, 5000, "inf", "adaptive")
}
DECAY = KAPPAS | {"kappa 500, embedding gate": "tire --tire.gate embedding --tire.kappa 500", "rnd": "rnd"}
RAW = {label: f"{flags} --standardize False --weight 0.5" for label, flags in DECAY.items()}
RAW["rnd"] += " --scale-by-return True"
TIRE_GRID = f"ppo --tasks {format_minigrid_ids('KeyCorridorS3R3')} --steps 5e5 --log-every 2e4 --solved-entropy None"
TIRE_GRID += " --entropy 0.005 --gae-lambda 0.85"
TIRE_GRID += " --evaluate='--episodes 50'"

# The thesis's raw bonuses and 40 count tables. Its entropy coefficient is a twentieth of IMPALA's default here.
# A table has 15 envs, so a reset probability of 0.001 per step of one env is 0.0149 per step of all.
EXPLORERS = {name: f"{name} --{name}.scope 40" for name in ("count", "cbet", "time-variant-cbet")}
EXPLORERS["cbet"] += " --cbet.reset-probability 0.0149"
PRETRAIN = "pretrain --steps 2.5e7 --num-envs 600 --rollouts-per-update 200 --standardize False --weight 1"
PRETRAIN += " --reward-scale 20 --log-every 2.5e5 --frozen-evaluation False --evaluate='--episodes 100 --random {}'"
SET_UPS = {
    "multi": (MULTI_ENV, "1 2 3"),
    "doorkey": (format_minigrid_ids("DoorKey-8x8"), "1"),
    "corridor": (format_minigrid_ids("KeyCorridorS3R3"), "1"),
}
TRANSFERS = {"Unlock": 4e6, "UnlockPickup": 2e7, "ObstructedMaze-1Dlh": 2e7}


def iterate_pretraining_grids():
    """One grid for each explorer, so that its directory is known. Only the first also evaluates a random policy."""
    for set_up, (task, seeds) in SET_UPS.items():
        for label, flags in EXPLORERS.items():
            for seed in seeds.split():
                grid = PRETRAIN.format((set_up, label, seed) == ("multi", "count", "1"))
                yield f"{grid} --tasks {task} --seeds {seed} --rewards {format_methods({label: flags})}"


def format_transfer_grid(task, steps, seeds, flags_by_label):
    flags = f"--steps {steps} --log-every 1e5 --stop-at-success 0.95 --seeds {seeds} --evaluate='--episodes 50'"
    return f"transfer --tasks {format_minigrid_ids(task)} {flags} --rewards {format_methods(flags_by_label)}"


def iterate_transfer_grids():
    for set_up, (task, seeds) in SET_UPS.items():
        starts = {}
        for label, flags in EXPLORERS.items():
            directory = get_run_directory(RUNS / "thesis-pretraining", task, f"{flags} --label {label}", "{seed}")
            starts[f"{label}, {set_up}"] = f"none --explorer {directory}"
        for task, steps in TRANSFERS.items():
            yield format_transfer_grid(task, steps, seeds, starts)
    for task in TRANSFERS:
        yield format_transfer_grid(task, 2e6, "1", {"from scratch": "none --explorer none"})


# For each bonus with trained networks, the noise on which it is compared with frozen ones. Without noise, an episodic
# bonus detects a revisit with any features. The noise was chosen on seed 100.
FROZEN_NOISE = {"rnd": None, "noveld": "always-objects", "ride": "always", "drnd": None, "snd": None, "cfn": None}
FROZEN_NOISE |= {"ngu": "always-objects", "disagreement": None, "e3b": "always", "icm": None}
FROZEN_NOISE |= {"etd": "always-objects", "deir": "always-objects"}
TRAINED_FLAGS = {"e3b": "e3b --bonus-learning-rate 1e-3"}
FROZEN_GRID = "ppo --tasks MiniGrid-MultiRoom-N4-S5-v1 --steps 3e5 --stop-at-success 0.9"
FROZEN_GRID += " --log-every 2e4 --entropy 0.005 --gae-lambda 0.85"


def iterate_frozen_grids():
    for reward, noise in FROZEN_NOISE.items():
        methods = {reward: TRAINED_FLAGS.get(reward, reward), f"{reward}, frozen": f"{reward} --freeze-bonus True"}
        yield f"{FROZEN_GRID} --weight 0.003 --noisy-tv {noise} --rewards {format_methods(methods)}"
    yield f"{FROZEN_GRID} --rewards none"


# Each method under `--preset paper`: the task of a publication, a budget, and its PPO flags.
DEIR_PPO = "--rollout 512 --minibatch 512 --learning-rate 3e-4 --clip 0.2"
DEIR_PPO += " --bonus-epochs 4 --bonus-minibatch 512 --bonus-learning-rate 3e-4"
RLEXPLORE_PPO = "--num-envs 256 --rollout 32 --minibatch 1024 --reward-scale 100 --weight 0.0025 --standardize True"
RLEXPLORE_PPO += " --center False --clip-mixed-reward False --bonus-minibatch 256 --bonus-learning-rate 1e-3"
PUBLISHED = {
    "deir": ("DoorKey-8x8", 2.5e5, ""),
    "etd": ("DoorKey-8x8", 2.5e5, ""),
    "noveld": ("DoorKey-8x8", 1e6, f"{DEIR_PPO} --weight 0.03 --standardize True --clip-mixed-reward False"),
    "ride": ("MultiRoom-N4-S5", 1e6, RLEXPLORE_PPO),
    "e3b": ("MultiRoom-N4-S5", 1e6, f"{RLEXPLORE_PPO} --e3b.features 512 --e3b.width 512"),
}
ALL_BONUSES = list(RunConfig().get_reward_configs())
SEARCH_SETTINGS = [(0.001, 0.01, 0.95), (0.003, 0.01, 0.95), (0.01, 0.01, 0.95), (0.003, 0.005, 0.85)]
SEARCH_METHODS = {
    f"{reward}, weight {weight}, entropy {entropy}": (
        f"{reward} --standardize True --weight {weight} --entropy {entropy} --gae-lambda {gae_lambda}"
    )
    for reward in ALL_BONUSES
    for weight, entropy, gae_lambda in SEARCH_SETTINGS
}

# For each report: its grids, its own flags, and the figures that the docs show.
REPORTS = {
    "defaults": (
        [f"ppo --tasks {format_minigrid_ids(NINE)} --steps 5e6 {UNTIL_SOLVED} --evaluate"],
        "--threshold 0.9",
        {},
    ),
    "harm": (
        [
            f"{HARM_GRID} --tasks FrozenLake8x8-v1 --steps 1.5e5 --rewards {RARITY} none",
            # It has no step limit, so a policy that misses the goal takes 27,000 steps per evaluation episode.
            f"{HARM_GRID} --tasks CliffWalking-v1 --steps 1.5e5 --rewards {RARITY} none --evaluate='--episodes 5'",
            f"{HARM_GRID} --tasks {format_minigrid_ids('LavaCrossingS9N1')} --steps 5e5 --rewards {RARITY} none",
        ],
        "--metrics return coverage episode_length",
        {},
    ),
    "tire-defaults": (
        [f"ppo --rewards tire --seeds 4 5 6 --steps 1e6 {UNTIL_SOLVED} --evaluate"],
        "--threshold 0.9",
        {},
    ),
    "montezuma": (
        ["ppo --tasks MontezumaRevenge --seeds 1 --steps 1e6 --log-every 2.5e4 --evaluate='--episodes 30'"],
        "--metrics return human_normalized_score",
        {},
    ),
    "hard": (
        [
            f"{HARD_GRID} --tasks {format_minigrid_ids(HARD)} --stop-at-success 0.995",
            f"{HARD_GRID} --tasks {format_minigrid_ids(HARD)} {HARD_CONTROL} --anneal-steps 1e7",
        ],
        "--threshold 0.9",
        {},
    ),
    "large-corridor": (
        [
            f"{HARD_GRID} {LARGE_CORRIDOR} --steps 2e7 --frozen-evaluation False",
            f"{HARD_GRID} {LARGE_CORRIDOR} {HARD_CONTROL} --anneal-steps 2e7",
        ],
        "--metrics return",
        {},
    ),
    "memory": (
        [
            f"ppo --tasks {format_minigrid_ids('MemoryS13')} --network.recurrent True --seeds 4 5 6 {UNTIL_SOLVED} "
            f"--evaluate --rewards {reward} --steps {steps}"
            for reward, steps in ((RARITY, 5e6), ("none", 2e6))
        ],
        "--threshold 0.9",
        {},
    ),
    "missions": (
        [
            f"ppo --tasks {format_minigrid_ids('Fetch-8x8-N3 GoToDoor-8x8')} BabyAI-GoToLocal-v0 --steps 3e6 "
            "--stop-at-success 0.99 --log-every 5e4 --evaluate"
        ],
        "--threshold 0.9",
        {},
    ),
    "noisy-tv": (
        [
            f"ppo --tasks {format_minigrid_ids('DoorKey-8x8')} --steps 6e5 {UNTIL_SOLVED} "
            + "--evaluate='--episodes 50' --rewards "
            + format_methods({f"{label} ({noise})": f"{flags} --noisy-tv {noise}" for label, flags in NOISY.items()})
            for noise in ("always", "action", "always-objects", "action-objects")
        ],
        "--threshold 0.9",
        {},
    ),
    "obstacles": (
        [f"ppo --tasks {format_minigrid_ids(OBSTACLES)} --steps 1e6 {UNTIL_SOLVED} --evaluate --rewards {RARITY} none"],
        "--threshold 0.9",
        {},
    ),
    "few-steps": (
        [
            f"ppo --tasks {DOOR} --steps 59392 --log-every 2560 --num-envs 32 --minibatch 256 --epochs 4 --evaluate "
            f"--rewards {RARITY} none"
        ],
        "--threshold 0.9",
        {},
    ),
    "off-policy": (
        [
            f"{recipe} --tasks {DOOR} --steps 5e5 {UNTIL_SOLVED} {FEW} --rewards "
            + format_methods({f"{recipe}, {reward}": reward})
            + f" --seeds {' '.join(map(str, range(1, seed_count + 1)))}"
            for recipe in ("impala", "dqn")
            for reward, seed_count in ((RARITY, 10), ("tire", 3), ("none", 3))
        ],
        "--threshold 0.9",
        {},
    ),
    "deep-sea": (
        [f"ppo --tasks DeepSea-v0 --seeds 13 14 15 --steps 5e5 {UNTIL_SOLVED} --evaluate --rewards {RARITY} none"],
        "--threshold 0.9",
        {},
    ),
    # These three require the `suites` dependency group.
    "point-maze": (
        [f"ppo {POINT_MAZE} {UNTIL_SOLVED} --evaluate='--episodes 200' --rewards {RARITY} none"],
        "--threshold 0.9",
        {},
    ),
    "my-way-home": (
        [
            f"ppo {MY_WAY_HOME} --seeds 5 {UNTIL_SOLVED} {FEW} --rewards {reward} --steps {steps}"
            for reward, steps in ((RARITY, 3e6), ("none", 1.2e6))
        ],
        "--threshold 0.9",
        {},
    ),
    "crafter": ([f"ppo {CRAFTER} --seeds 4 --rewards {RARITY} none"], "--metrics return", {}),
    "ablation": (
        [
            f"ppo --tasks {format_minigrid_ids('BlockedUnlockPickup')} --steps 1e6 {UNTIL_SOLVED} {FEW} "
            f"--rewards {format_methods(ABLATIONS)}"
        ],
        "--threshold 0.9 --baseline all",
        {},
    ),
    "agent57": (
        [
            f"agent57 {AGENT_GRID} 0.95 --tasks {DOOR} {CORRIDOR} --rewards {AGENT57}",
            f"agent57 {AGENT_GRID} 0.95 --tasks {DOOR} --rewards {MEME}",
            f"agent57 {AGENT_GRID} 0.99 --tasks {CORRIDOR} --rewards {MEME}",
            f"ppo {AGENT_GRID} 0.95 --tasks {DOOR} {CORRIDOR} --rewards {format_methods({f'PPO, {RARITY}': RARITY})}",
        ],
        "--threshold 0.9",
        {},
    ),
    "sac": (
        [
            f"sac --tasks MountainCarContinuous-v0 --steps 5e4 --log-every 4000 --evaluate --rewards {RARITY} none",
        ],
        "--metrics return",
        {},
    ),
    "cart-pole": (
        [
            # 300,000 env steps. It requires the `suites` dependency group.
            "sac --tasks shimmy:dm_control/cartpole-swingup_sparse-v0 --steps 7.5e4 --log-every 4000 --seeds 7 8 9 "
            "--wrappers tests.benchmarks.wrappers:repeat_four_times --steps-per-update 10 --replay.n-step 3 "
            "--network.widths 64 64 --final-learning-rate 5e-4 --target-entropy 0 --evaluate='--episodes 10' "
            f"--rewards '{RARITY} --weight 0.02' none",
        ],
        "--metrics return",
        {},
    ),
    "workers": (
        [
            f"{recipe} --steps 3e6 --stop-at-success 0.95 --log-every 5e4 {FEW} --rewards "
            + format_methods({recipe: "tire", f"{recipe}, 2 workers": "tire --workers 2"})
            for recipe in ("ppo", "impala")
        ],
        "",
        {},
    ),
    **{
        f"tire-{name}": (
            [f"{TIRE_GRID} --rewards {format_methods(variants | {'none': 'none'})}"],
            "--threshold 0.5 --metrics exploration_efficiency coverage --baseline 'kappa inf'",
            {"curves-MiniGrid-KeyCorridorS3R3-v0": f"tire-{name}"},
        )
        for name, variants in (("standardized", DECAY), ("raw", RAW))
    },
    "frozen": (list(iterate_frozen_grids()), "--threshold 0.9", {}),
    "published": (
        [
            f"ppo --preset paper --tasks {format_minigrid_ids(task)} --rewards {reward} --steps {steps} {flags} "
            f"--seeds 1 --log-every 8192 --stop-at-success 0.99 {FEW}"
            for reward, (task, steps, flags) in PUBLISHED.items()
        ],
        "--threshold 0.9 --metrics return",
        {},
    ),
    "search-defaults": (
        [f"ppo --seeds 100 --steps 7e5 {UNTIL_SOLVED} --rewards {format_methods(SEARCH_METHODS)}"],
        "",
        {},
    ),
    "comparison": (
        [
            f"ppo --tasks {format_minigrid_ids('KeyCorridorS3R3 MultiRoom-N6')} --seeds 1 2 3 4 5 --steps 2e6 "
            f"{UNTIL_SOLVED} {FEW} --rewards {' '.join(ALL_BONUSES)} none"
        ],
        "",
        {},
    ),
    "thesis-pretraining": (
        list(iterate_pretraining_grids()),
        "--metrics bonus/mean bonus/state_count bonus/change_count --panels step --baseline cbet",
        {
            "curves-MiniGrid-KeyCorridorS3R3-v0_*": "thesis-bonus",
            "evaluation-MiniGrid-KeyCorridorS3R3-v0_*": "thesis-evaluation",
        },
    ),
    "thesis-transfer": (
        list(iterate_transfer_grids()),
        "--threshold 0.95",
        {},
    ),
}


def export_report_data(name, flags):
    """Commit only the columns that the report uses, and the settings of the rewards that ran."""
    columns = {"step", "seconds", "episodes", "success_rate", "return", *flags.split()}
    columns |= {"max_episodes", "frozen/episodes", "confirmed/success_rate", "confirmed/return"}
    columns |= {f"info/{name}" for name in ("ended", *ACHIEVEMENTS)}
    with (RESULTS / f"{name}.jsonl").open("wb") as file:
        for run in map(json.loads, (RUNS / "reports" / name / "report-files/runs.jsonl").read_text().splitlines()):
            for unused in RunConfig().get_reward_configs().keys() - {run["config"]["reward"]}:
                del run["config"][unused.replace("-", "_")]
            run["metrics"] = {key: values for key, values in run["metrics"].items() if key in columns}
            for result in run["evaluation"].values():
                for policy_result, unused in product((result, result.get("random", {})), ("visits", "walls")):
                    policy_result.pop(unused, None)
            file.write(to_json(run, separators=(",", ":")) + b"\n")


def make_grid_command(name, grid):
    return ["grid", *shlex.split(grid), "--out", str(RUNS / name), "--wandb", "disabled"]


if __name__ == "__main__":
    os.chdir(Path(__file__).parents[2])
    os.environ["TIRE_CACHE_DIR"] = str(RUNS.resolve() / "cache")  # The methods of a study share their levels.
    prefixes = tuple(word for word in sys.argv[1:] if word != "--figures") or ("",)
    for name in (name for name in REPORTS if name.startswith(prefixes)):
        (grids, flags, figures), out = REPORTS[name], RUNS / "reports" / name
        if "--figures" not in sys.argv:
            for grid in grids:
                main(make_grid_command(name, grid))
            main(["report", str(RUNS / name), "--out", str(out), *shlex.split(flags)])
            export_report_data(name, flags)
        elif not (RESULTS / f"{name}.jsonl").exists():
            print(f"{name} has not been run")
            continue
        main(["report", str(RESULTS / f"{name}.jsonl"), "--out", str(out), *shlex.split(flags)])
        for pattern, image in figures.items():
            shutil.copy(next((out / "report-files").glob(f"{pattern}.png")), IMAGES / f"{image}.png")
