import gymnasium
import pytest
import torch
from minigrid.core.constants import COLOR_NAMES, OBJECT_TO_IDX
from minigrid.wrappers import ImgObsWrapper
from torchrl.envs import check_env_specs
from training_helpers import LAVA_TASK, capture_input_error, load_last_checkpoint, make_arguments, read_json, train

from tire_torchrl import InputError, make_env
from tire_torchrl.agents.actor_critic import ActorCritic, NetworkConfig
from tire_torchrl.cli import main
from tire_torchrl.envs.minigrid.missions import tokenize_mission
from tire_torchrl.envs.tasks import find_tasks, get_registered_tasks
from tire_torchrl.static_shapes import static_shapes

FETCH_TASK = "MiniGrid-Fetch-5x5-N2-v0"


def test_default_missions_are_on_exactly_the_instruction_tasks():
    names = [name for name in get_registered_tasks() if name.startswith(("MiniGrid-", "BabyAI-")) and "WFC" not in name]
    prefixes = ("BabyAI-", *(f"MiniGrid-{name}-" for name in ("Fetch", "GoToDoor", "GoToObject", "PutNear")))
    expected = [name for name in names if name.startswith(prefixes)]
    assert [name for name in names if find_tasks(name)[0].has_mission] == expected


def test_make_env_mission_matches_farama_and_is_not_counted():
    env = make_env("BabyAI-GoToLocal-v0", 2, seed=3, panorama=True, noisy_tv="always")
    expected = gymnasium.make("BabyAI-GoToLocal-v0").reset(seed=4)[0]["mission"]
    assert env.reset()["mission"][1].tolist() == tokenize_mission(expected).tolist()
    assert (env.policy_keys, env.counted_keys) == (["observation", "mission"], ["observation"])
    check_env_specs(env, break_when_any_done=False)


def test_tokenize_mission_distinguishes_words():
    instructions = "a the get go to fetch you must put near next pick up open then after and on your left right behind"
    words = {*COLOR_NAMES, *OBJECT_TO_IDX, *instructions.split()}
    assert len(set(tokenize_mission(" ".join(words)).tolist()) - {0}) == len(words)


def test_invalid_mission_options_raise():
    with pytest.raises(InputError, match="has 81 words"):
        tokenize_mission("go " * 81)
    with pytest.raises(InputError, match="only MiniGrid has missions"):
        make_env("CartPole-v1", missions=True)
    with pytest.raises(InputError, match="removes the mission's text"):
        make_env(FETCH_TASK, wrappers=[ImgObsWrapper], missions=True)


@pytest.mark.parametrize("encoder", ["auto", "strided", "custom_encoders:LazyEntries"])
def test_policy_output_depends_on_word_order(encoder):
    env = make_env(FETCH_TASK)
    agent, data = ActorCritic(env, NetworkConfig((16,), encoder=encoder)), env.reset()
    values = []
    for mission in ("put the red ball near the blue key", "put the blue ball near the red key"):
        values.append(agent.compute_values(data.set("mission", torch.tensor(tokenize_mission(mission))[None])))
    assert not torch.allclose(*values)


def test_policy_output_is_equal_with_and_without_padding():
    env = make_env("MiniGrid-Fetch-8x8-N3-v0", 8)
    agent, data = ActorCritic(env, NetworkConfig((16,))), env.reset()
    assert len(data["mission"].count_nonzero(1).unique()) > 1
    with static_shapes():
        expected = agent.compute_values(data.clone())
    torch.testing.assert_close(agent.compute_values(data), expected)


@pytest.mark.parametrize("recipe", ["ppo", "dqn", "agent57"])
def test_recipe_trains_the_word_embedding_and_evaluates_on_a_task_without_missions(recipe):
    run = train("run", task=FETCH_TASK, steps=128, recipe=recipe)
    before = load_last_checkpoint(run)["agent"]
    main(f"{recipe} --resume run --steps 256".split())
    name = next(name for name in before if name.endswith("words.weight"))
    assert not torch.equal(before[name], load_last_checkpoint(run)["agent"][name])
    main(f"evaluate --run run --episodes 1 --task {LAVA_TASK}".split())
    assert read_json(run / "evaluation.json")[LAVA_TASK]["steps"] == 256


def test_transfer_explorer_without_missions_guides_a_policy_with_missions():
    train("explorer", "--levels 8", recipe="pretrain", steps=128)
    run = train("run", "--explorer explorer", task=FETCH_TASK, steps=128, recipe="transfer")
    assert [name for name in load_last_checkpoint(run)["agent"] if "words" in name] == ["encoder.words.weight"]
    main("evaluate --run run --episodes 1".split())
    main(f"evaluate --run explorer --episodes 1 --task {FETCH_TASK}".split())


def test_transfer_explorer_with_missions_requires_them(capsys):
    train("explorer", task=FETCH_TASK, recipe="pretrain", steps=128)
    arguments = make_arguments("run", "--explorer explorer", steps=128, recipe="transfer")
    assert "add --missions True" in capture_input_error(capsys, arguments)
    main([*arguments, "--missions", "True"])
