"""Describe an agent for a checkpoint, and rebuild it from one."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from tire_torchrl.agents.actor_critic import ActorCritic, NetworkConfig
from tire_torchrl.agents.agent57.recurrent_q import Agent57Policy, PolicySetConfig
from tire_torchrl.agents.q_network import EVALUATION_EPSILON, QAgent
from tire_torchrl.agents.sac import SACAgent
from tire_torchrl.agents.transfer_policy import TransferPolicy
from tire_torchrl.config.run_config import RunConfig
from tire_torchrl.envs.atari.emulator import get_action_meanings
from tire_torchrl.envs.batched import MISSION_KEY, BatchedEnv
from tire_torchrl.envs.tasks import format_task_label
from tire_torchrl.errors import InputError
from tire_torchrl.storage.checkpoints import AGENT_KEY, AGENT_SPEC_KEY, PROGRESS_KEY, SETTINGS_KEY, load_checkpoint
from tire_torchrl.storage.run_directory import RunDirectory

Agent = ActorCritic | QAgent | SACAgent | Agent57Policy
AgentType = TypeVar("AgentType", bound=nn.Module)


def get_agent_spec(agent: nn.Module) -> dict[str, Any]:
    """The agent's `type`, and the constructor arguments that `SavedAgent.build` needs besides `config.network`."""
    if isinstance(agent, Agent57Policy):
        policy_set = dataclasses.asdict(agent.network.policy_set)
        return {"type": "agent57", "policy_set": policy_set, "has_bonus": agent.network.has_bonus}
    if isinstance(agent, QAgent):
        return {"type": "q_network", "dueling": agent.network.value is not None}
    if isinstance(agent, SACAgent):
        return {"type": "sac"}
    if isinstance(agent, TransferPolicy):
        network = dataclasses.asdict(agent.explorer_config)
        reads_mission = MISSION_KEY in agent.explorer.in_keys
        return {"type": "transfer", "explorer_network": network, "explorer_reads_mission": reads_mission}
    return {"type": "actor_critic" if isinstance(agent, ActorCritic) else type(agent).__qualname__}


class SavedAgent:
    """The agent of a run, which can be rebuilt for any env with the same observations and actions.

    Args:
        run: The run directory.
        checkpoint: The checkpoint to use instead of the directory's newest.
    """

    def __init__(self, run: Path, checkpoint: dict[str, Any] | None = None) -> None:
        directory = RunDirectory(run)
        self.config = directory.load_config(RunConfig)
        if checkpoint is None:
            checkpoint = load_checkpoint(directory, omit_reward_pipeline=True)
            if checkpoint is None:
                raise InputError(f"{directory.checkpoints} has no checkpoint yet; wait until the run writes one")
            directory.check_settings_unchanged(checkpoint[SETTINGS_KEY])
        self.run = run
        self.steps: int = checkpoint[PROGRESS_KEY]["step"]
        self.spec: dict[str, Any] = checkpoint[AGENT_SPEC_KEY]
        self.state: dict[str, Any] = checkpoint[AGENT_KEY]

    def build(self, env: BatchedEnv) -> Agent:
        """The agent for `env`, with the exploration settings of evaluation."""
        network, spec = self.config.network, self.spec
        match spec["type"]:
            case "actor_critic":
                return self._load_state(ActorCritic(env, network), env)
            case "transfer":
                explorer = NetworkConfig(**spec["explorer_network"])
                return self._load_state(TransferPolicy(env, network, explorer, spec["explorer_reads_mission"]), env)
            case "q_network":
                agent = self._load_state(QAgent(env, network, spec["dueling"]), env)
                agent.set_epsilon(EVALUATION_EPSILON)
                return agent
            case "sac":
                return self._load_state(SACAgent(env, network), env)
            case "agent57":
                policy_set = PolicySetConfig(**spec["policy_set"])
                policy = self._load_state(Agent57Policy(env, network, policy_set, spec["has_bonus"]), env)
                policy.select_best_policy()
                return policy
        raise InputError(
            f"the agent in {self.run} is a custom {spec['type']}; load it from the checkpoint's {AGENT_KEY!r} entry"
        )

    def make_transfer_policy(self, env: BatchedEnv, network: NetworkConfig) -> TransferPolicy:
        """A new task policy for `env`, with this agent as its frozen explorer."""
        if self.spec["type"] == "transfer":
            raise InputError(f"{self.run} is itself a transfer run; give --explorer the run that it started from")
        if self.spec["type"] != "actor_critic":
            raise InputError(f"{self.run} learned action values, not logits to add; give --explorer a pre-training run")
        reads_mission = self.config.get_tasks()[0].has_mission
        if reads_mission and MISSION_KEY not in env.policy_keys:
            raise InputError(
                f"the explorer in {self.run} reads the mission, which this task omits; add --missions True"
            )
        agent = TransferPolicy(env, network, self.config.network, reads_mission)
        self._load_state(agent.explorer, env)
        return agent

    def _load_state(self, agent: AgentType, env: BatchedEnv) -> AgentType:
        state = dict(self.state)
        # The second value head, for the intrinsic reward, is needed in training only.
        state |= {name: state[name][:1] for name in ("value.weight", "value.bias") if name in state}
        if env.task.descriptor.is_grid_world:  # a task with fewer actions has the first ones: left, right, forward
            names = [name for name in state if "policy.logits." in name or name.endswith("history.action_weights")]
            state |= {name: state[name][: env.action_spec.n] for name in names}
        trained_name = format_task_label(self.config.task, self.config.env_kwargs, self.config.wrappers)
        mismatch_error = InputError(
            f"the agent in {self.run} was trained on {trained_name}, whose observations or actions differ from "
            "those of the requested task; choose a --task with the same ones"
        )
        try:
            agent.load_state_dict(state)
        except RuntimeError:
            raise mismatch_error from None
        # Two Atari games can have the same number of actions with different meanings.
        trained_task = self.config.get_tasks()[0]
        if env.task.game and (
            not trained_task.game or get_action_meanings(trained_task) != get_action_meanings(env.task)
        ):
            raise mismatch_error
        return agent
