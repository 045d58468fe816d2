"""The names that recipes import. They are stable across releases, and documented in docs/recipe-api.md."""

from tire_torchrl.agents.actor_critic import ActorCritic, NetworkConfig, SharedCritic
from tire_torchrl.agents.agent57.bandit import Bandit
from tire_torchrl.agents.agent57.mixtures import MIDDLE_GAMMA_INDEX, compute_discounts
from tire_torchrl.agents.agent57.recurrent_q import Agent57Policy, PolicySetConfig
from tire_torchrl.agents.q_network import QAgent, TargetUpdate
from tire_torchrl.agents.sac import SACAgent
from tire_torchrl.config.command_line import parse_config
from tire_torchrl.config.flag_types import StepCount
from tire_torchrl.config.run_config import RunConfig, to_flag
from tire_torchrl.envs.tasks import EnvSuite, find_tasks
from tire_torchrl.errors import InputError, check_positive, check_range
from tire_torchrl.evaluation.saved_agent import SavedAgent
from tire_torchrl.models.schedules import LinearSchedule
from tire_torchrl.objectives.ppo import ActionFloorPPOLoss
from tire_torchrl.objectives.sac import SharedEncoderSACLoss
from tire_torchrl.objectives.sequence_loss import LossConfig, SequenceQLoss
from tire_torchrl.objectives.two_head_gae import compute_two_head_advantage
from tire_torchrl.objectives.vtrace import VTraceLoss
from tire_torchrl.replay.buffers import ReplayConfig, SequenceConfig, SequenceReplay, TransitionReplay
from tire_torchrl.training.process import run_as_command
from tire_torchrl.training.reward_pipeline import RewardPipeline
from tire_torchrl.training.run import Run
from tire_torchrl.training.run_state import get_next_input

__all__ = [
    "MIDDLE_GAMMA_INDEX",
    "ActionFloorPPOLoss",
    "ActorCritic",
    "Agent57Policy",
    "Bandit",
    "EnvSuite",
    "InputError",
    "LinearSchedule",
    "LossConfig",
    "NetworkConfig",
    "PolicySetConfig",
    "QAgent",
    "ReplayConfig",
    "RewardPipeline",
    "Run",
    "RunConfig",
    "SACAgent",
    "SavedAgent",
    "SequenceConfig",
    "SequenceQLoss",
    "SequenceReplay",
    "SharedCritic",
    "SharedEncoderSACLoss",
    "StepCount",
    "TargetUpdate",
    "TransitionReplay",
    "VTraceLoss",
    "check_positive",
    "check_range",
    "compute_discounts",
    "compute_two_head_advantage",
    "find_tasks",
    "get_next_input",
    "parse_config",
    "run_as_command",
    "to_flag",
]
