"""Train PPO with TIRE on a maze that plain PPO does not solve, then evaluate, plot and record the agent."""

import sys
from collections.abc import Sequence

from tire_torchrl.errors import InputError
from tire_torchrl.evaluation.evaluate import EvaluateConfig, evaluate
from tire_torchrl.evaluation.saved_agent import SavedAgent
from tire_torchrl.evaluation.video import record_video
from tire_torchrl.recipes.ppo import configure, train
from tire_torchrl.training.process import run_as_command

FLAGS = ["--reward", "tire", "--task", "MiniGrid-KeyCorridorS3R3-v0", "--stop-at-success", "0.99", "--steps", "2e6"]


def main(argv: Sequence[str] | None = None) -> None:
    """Takes the flags of `tire ppo`."""
    with run_as_command():
        config = configure([*FLAGS, *(sys.argv[1:] if argv is None else argv)])
        if not config.task.startswith("MiniGrid"):
            raise InputError(f"the demo supports MiniGrid only, not {config.task}; use `tire ppo` for other tasks")
        run = train(config)
        directory = run.directory.path
        summary = run.summary()
        print(f"trained for {summary['steps']:,} steps in {summary['seconds']:.0f} s")
        for task, result in evaluate(EvaluateConfig(directory)).items():
            print(f"{task}: {result['success_rate']:.1%} success on {result['episodes']} unseen levels")
        from tire_torchrl.report.learning_curve import plot_learning_curve  # Matplotlib would delay the first step.

        plot_learning_curve(directory, directory / "learning_curve.png")
        record_video(SavedAgent(directory), directory / "agent.gif")
        print(f"learning curve: {directory / 'learning_curve.png'}\nthe agent:      {directory / 'agent.gif'}")


if __name__ == "__main__":
    main()
