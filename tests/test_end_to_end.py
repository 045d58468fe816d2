"""A user's env, wrapper and encoder go through every command."""

from pathlib import Path

from torchrl.envs import ExplorationType, set_exploration_type
from training_helpers import read_json

from tire_torchrl import load_policy, make_env
from tire_torchrl.cli import main
from tire_torchrl.grid.launchers import LocalLauncher

TASK = "structured_env:TwoCues-v0"
WRAPPER = "structured_env:InvertFirstAction"
FLAGS = [
    *("--env-kwargs", '{"length": 2}', "--wrappers", WRAPPER, "--network.encoder", "custom_encoders:CameraAndSensor"),
    *"--network.widths 32 --num-envs 8 --rollout 16".split(),
    *"--minibatch 32 --epochs 2 --learning-rate 0.01 --log-every 128 --wandb disabled".split(),
]
SOLVED_STEPS = 2048  # a random policy succeeds in 1 of 36 episodes


def test_custom_env_and_encoder_are_solved_through_every_command(monkeypatch):
    main(["ppo", "--task", TASK, *FLAGS, "--steps", "128", "--out", "runs/first"])
    assert read_json("runs/first/summary.json")["training/success_rate"] < 0.2

    main(f"ppo --resume runs/first --steps {SOLVED_STEPS}".split())
    assert read_json("runs/first/summary.json")["success_rate"] > 0.9

    main("evaluate --run runs/first --deterministic True".split())
    (result,) = read_json("runs/first/evaluation-deterministic.json").values()
    assert (result["success_rate"], result["return"], result["episode_length"]) == (1, 2, 2)

    monkeypatch.setattr(LocalLauncher, "run", lambda _, command, log, **resources: main(command))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    main(
        [
            "grid",
            "ppo",
            *FLAGS,
            *f"--tasks {TASK} --rewards none --seeds 1 --steps 256 --jobs 1 --out runs/grid".split(),
        ]
    )
    (summary,) = Path("runs/grid").rglob("summary.json")
    assert read_json(summary)["episode_length"] == 2

    main("report runs --out report".split())
    text = Path("report/report-files/results.md").read_text()
    assert all(name in text for name in ("length=2", WRAPPER, "episodic-rarity", "none", "success"))

    policy = load_policy("runs/first")
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        batch = make_env(TASK, 8, seed=100, env_kwargs={"length": 2}, wrappers=[WRAPPER]).rollout(2, policy)
    assert batch["next", "reward"].sum() == 16
