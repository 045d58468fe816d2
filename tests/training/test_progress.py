from training_helpers import train

from tire_torchrl import TIRE, make_env
from tire_torchrl.cli import main


def test_start_up_shows_progress_in_commands_only(monkeypatch):
    descriptions = []

    def record_bar(items, description, **options):
        descriptions.append(description)
        return items

    monkeypatch.setattr("tire_torchrl.training.process.tqdm", record_bar)
    train("run", task="CartPole-v1", steps=128)
    assert set(descriptions) == {"building envs", "calibration"}
    descriptions.clear()
    main("evaluate --run run --episodes 2".split())
    assert set(descriptions) == {"building envs", "calibration"}
    descriptions.clear()
    train("maze", steps=128)
    assert "generating levels" in descriptions
    descriptions.clear()
    TIRE(["observation"]).calibrate(make_env("CartPole-v1", 2), 100)
    assert not descriptions
