"""The policy encoder for an observation with a mission."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from tensordict import TensorDictBase
from torch import Tensor, nn

from tire_torchrl.agents.policy_encoders import (
    COLOR_COUNT,
    TYPE_COUNT,
    count_towers,
    initialize_layer,
    make_mlp,
    update_observation_statistics,
)
from tire_torchrl.envs.batched import MISSION_KEY
from tire_torchrl.envs.minigrid.missions import MAX_MISSION_LENGTH, TOKEN_LIMIT
from tire_torchrl.static_shapes import allows_dynamic_shapes

TABLE_SIZE = math.isqrt(TOKEN_LIMIT)
WORD_SIZE = 16
MISSION_SIZE = 64
MATCH_CHANNEL_COUNT = 4


class MissionEncoder(nn.Module):
    """An MLP on the features of the observation, those of the mission, and on a grid, how each cell matches it.

    A word's embedding is the sum of two table rows, which the two halves of its token select. The mission's features
    are a linear function of all positions, so word order counts. They give a score to each object type and color.

    Args:
        key: The key of the observation.
        observation_encoder: Its encoder, whose last width is `widths[0]`.
        cell_count: The number of cells in the observation if it is a MiniGrid view, and otherwise 0.
        widths: The widths of the MLP.
    """

    def __init__(self, key: str, observation_encoder: nn.Module, cell_count: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.key = key
        self.observation_encoder = observation_encoder
        self.words = nn.Embedding(2 * TABLE_SIZE, WORD_SIZE)
        projection = initialize_layer(nn.Linear(MAX_MISSION_LENGTH * WORD_SIZE, MISSION_SIZE))
        self.sentence = nn.Sequential(projection, nn.LayerNorm(MISSION_SIZE))
        score_count = (TYPE_COUNT + COLOR_COUNT) * MATCH_CHANNEL_COUNT
        self.scores = initialize_layer(nn.Linear(MISSION_SIZE, score_count), 0.3) if cell_count else None
        feature_size = widths[0] * count_towers(observation_encoder) + MISSION_SIZE + cell_count * MATCH_CHANNEL_COUNT
        self.mlp = make_mlp([feature_size, *widths])

    def update_observation_statistics(self, inputs: TensorDictBase) -> None:
        update_observation_statistics(self.observation_encoder, inputs.get(self.key))

    def forward(self, inputs: TensorDictBase) -> Tensor:
        observations = inputs.get(self.key)
        mission = self._encode_mission(inputs.get(MISSION_KEY))
        features = [self.observation_encoder(observations), mission]
        if self.scores is not None:
            object_type, color, _ = observations.flatten(1, 2).long().split(1, -1)
            scores = self.scores(mission).unflatten(1, (-1, MATCH_CHANNEL_COUNT))
            rows = [index.expand(-1, -1, MATCH_CHANNEL_COUNT) for index in (object_type, color + TYPE_COUNT)]
            features.append((scores.gather(1, rows[0]) + scores.gather(1, rows[1])).relu().flatten(1))
        return self.mlp(torch.cat(features, 1))

    def _encode_mission(self, tokens: Tensor) -> Tensor:
        # Padding contributes zero and is most of the cost, but removing it synchronizes a GPU and breaks a graph.
        if allows_dynamic_shapes(tokens):
            tokens = tokens[:, : int(tokens.any(0).sum())]
        tokens = tokens.long()
        words = self.words(tokens % TABLE_SIZE) + self.words(TABLE_SIZE + tokens // TABLE_SIZE)
        words = (words * (tokens > 0)[..., None]).flatten(1)
        projection, normalization = self.sentence
        assert isinstance(projection, nn.Linear)
        return normalization(F.linear(words, projection.weight[:, : words.shape[1]], projection.bias))
