"""CFN: pseudo-counts from a coin flip network."""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor

from tire_torchrl.errors import check_integer
from tire_torchrl.models.architectures import RND_TARGET
from tire_torchrl.models.observation_normalizer import ObservationNormalizer, update_normalizers
from tire_torchrl.novelty.hashing import hash_rows
from tire_torchrl.novelty.visit_buffer import VisitBuffer
from tire_torchrl.rewards.learned import InKeys, LearnedReward, LearnedRewardKwargs
from tire_torchrl.transforms.rollout import Rollout

DEFAULT_FLIP_COUNT = 20
UPDATE_COUNT_PRIORITY_WEIGHT = 0.5


class CFN(LearnedReward):
    """Coin flip network: `sqrt(mean(f(s') ** 2))`, which estimates `1 / sqrt(N(s'))`.

    Each visit is stored with a fixed vector of `features` random signs. `f` regresses on them, so it learns their mean
    over a state's `N` visits, whose expected square is `1 / N`. `f` is a trained network plus a frozen random prior
    with standardized outputs. The loss samples as many stored visits as its batch has steps, and prefers those that
    have few updates or a low count. Visits are stored from the call of `make_loss()` on.

    Reference: Lobel, Bagaria and Konidaris (2023), "Flipping Coins to Estimate Pseudocounts for Exploration in
    Reinforcement Learning".

    Args:
        in_keys: TensorDict keys of the observations that form the state.
        memory: The number of stored visits, over all envs. Beyond it the oldest are evicted, and are no longer
            counted. By default it is 1,000,000, or as many observations as fit in 256 MiB if that is fewer.
        **settings: The keyword arguments of `LearnedReward`.

    Returns:
        A transform that writes the bonus to `("next", "intrinsic_reward")`.

    Examples:
        >>> from tire_torchrl import CFN, make_env
        >>> reward = CFN(["observation"])
        >>> batch = reward(make_env("MiniGrid-DoorKey-5x5-v0", num_envs=2).rollout(8))
        >>> sorted(reward.make_loss()(batch).keys())
        ['loss_coin_flips']
    """

    recomputable = True
    paper_architecture = RND_TARGET

    def __init__(self, in_keys: InKeys, memory: int | None = None, **settings: Unpack[LearnedRewardKwargs]) -> None:
        settings.setdefault("features", DEFAULT_FLIP_COUNT)
        super().__init__(in_keys, **settings)
        if memory is not None:
            check_integer(memory=memory)
        # The frozen target network is the prior.
        self.distillation = self.make_distillation(standardize_images=False)
        self.prior_normalizer = ObservationNormalizer()
        self.visits = VisitBuffer(len(self.in_keys), memory)
        self.flip_seed = self.next_seed()

    def bonus(self, rollout: Rollout) -> Tensor:
        if self.update_state and self._training_monitor.has_loss:
            self.visits.extend(rollout.next_observations)
        return self.predict_flips(rollout.next_observations).square().mean(-1).sqrt()

    def loss(self, rollout: Rollout) -> dict[str, Tensor]:
        with torch.no_grad():  # the normalizers' statistics are those of the visited states, not of prioritized samples
            self.predict_flips(rollout.next_observations)
        visits = self.visits
        if not visits.count:  # the batch holds the only known visits
            visits = VisitBuffer(len(self.in_keys), visits.capacity).to(rollout.start.device)
            visits.extend(rollout.next_observations)
        visit_ids, observations = visits.sample(rollout.start.numel())
        with update_normalizers(self, enabled=False):
            predictions = self.predict_flips([batch[None] for batch in observations])[0]
        if self.update_state:
            inverse_counts = predictions.detach().square().mean(-1)
            visits.update_priorities(visit_ids, inverse_counts, UPDATE_COUNT_PRIORITY_WEIGHT)
        return {"coin_flips": (predictions - self.compute_flips(visit_ids)).square().mean()}

    def predict_flips(self, observations: Sequence[Tensor]) -> Tensor:
        """`f` of observations `[env, time, ...]`."""
        output, prior = self.distillation.compute_outputs(observations).unbind(2)
        return output + self.prior_normalizer(prior.detach().flatten(0, 1)).view_as(output)

    def compute_flips(self, visit_ids: Tensor) -> Tensor:
        """The signs `[n, features]` of each visit. They are a hash of its id, so they need no storage."""
        flip_ids = visit_ids[:, None] * self.features + torch.arange(self.features, device=visit_ids.device)
        hashes = hash_rows([flip_ids.flatten() + (self.flip_seed << 40) % 2**62])
        return (2 * (hashes & 1) - 1).view_as(flip_ids).float()
