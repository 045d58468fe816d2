"""Decide at which steps the frozen policy is evaluated: rarely while it is far from the target, and often near it."""

from dataclasses import dataclass

FIRST_STEP = 10_000
FIRST_EPISODE_COUNT = 100  # A task with short episodes may be solved before `FIRST_STEP`.
MIN_GROWTH = 0.15  # of the step count between evaluations, which bounds the delay of `solved_at_step`
NO_PROGRESS_DISTANCE = 0.95
NO_PROGRESS_GROWTH = 2.0
MAX_INTERVAL_IN_COSTS = 10  # A long run is evaluated regularly, with at most a tenth as many env steps as it trains on.


@dataclass
class EvaluationSchedule:
    """The state of the schedule. It depends on no timing, so a resumed run is evaluated at the same steps."""

    episode_count: int = 0
    """The training episodes that ended before the first evaluation."""
    step: int = 0
    """The step of the latest evaluation."""
    cost: int = 0
    """Its number of env steps."""
    score: float | None = None
    """Its success rate or mean return."""
    baseline: float | None = None
    """The score at which the distance to the target is 1: a success rate of 0, or the lowest mean return so far."""

    def update_baseline(self, score: float | None) -> None:
        if score is not None:
            self.baseline = score if self.baseline is None else min(score, self.baseline)

    def compute_distance(self, target: float, training_score: float | None) -> float:
        """Return the distance of the higher of `score` and `training_score` to `target`, from 0 to 1."""
        scores = [score for score in (self.score, training_score) if score is not None]
        if not scores or self.baseline is None:
            return 1.0
        best_score = max(*scores, self.baseline)
        return 0.0 if best_score >= target else (target - best_score) / (target - self.baseline)

    def is_due(self, step: int, distance: float | None) -> bool:
        """Whether to evaluate at `step`. The step count must have grown by the fraction `distance`, within limits.

        Args:
            step: The current step count.
            distance: The result of `compute_distance`, or None if no milestone depends on the evaluation.
        """
        if self.step == 0:
            return step >= FIRST_STEP or self.episode_count >= FIRST_EPISODE_COUNT
        interval: float = max(MAX_INTERVAL_IN_COSTS * self.cost, FIRST_STEP)
        if distance is not None:
            growth = NO_PROGRESS_GROWTH if distance > NO_PROGRESS_DISTANCE else max(distance, MIN_GROWTH)
            interval = min(interval, growth * self.step)
        return step - self.step >= interval
