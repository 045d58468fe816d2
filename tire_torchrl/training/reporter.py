"""Report a run's progress at the configured intervals: metrics rows, evaluations, videos and the progress bar."""

from pathlib import Path

from tensordict import TensorDictBase
from torch import nn
from tqdm import tqdm

from tire_torchrl.evaluation.evaluate import compute_evaluation_metrics
from tire_torchrl.evaluation.saved_agent import SavedAgent, get_agent_spec
from tire_torchrl.evaluation.video import record_video
from tire_torchrl.storage.checkpoints import AGENT_KEY, AGENT_SPEC_KEY, PROGRESS_KEY
from tire_torchrl.training.frozen_evaluation import FrozenEvaluator
from tire_torchrl.training.info_metrics import InfoMetrics
from tire_torchrl.training.logger import Logger
from tire_torchrl.training.results import RunResults, compute_bonus_metrics
from tire_torchrl.training.reward_pipeline import RewardPipeline


class Reporter:
    """Sends a row to `logger` every `log_every` steps, and with each evaluation or video of `agent`."""

    def __init__(
        self,
        results: RunResults,
        logger: Logger,
        agent: nn.Module,
        reward_pipeline: RewardPipeline,
        evaluator: FrozenEvaluator,
    ) -> None:
        self.evaluator = evaluator
        self.results = results
        self.config = results.config
        self.progress = results.progress
        self.logger = logger
        self.agent = agent
        self.reward_pipeline = reward_pipeline
        self.info_metrics = InfoMetrics(self.config.log_info)
        self.bar = tqdm(
            total=self.config.steps, initial=self.progress.step, unit=" steps", unit_scale=True, smoothing=0.1
        )

    def report_batch(self, batch: TensorDictBase, recipe_metrics: dict[str, float], is_last_batch: bool) -> None:
        is_last_batch = is_last_batch or self.progress.step >= self.config.steps
        frozen_seconds = self.evaluator.evaluate_if_due(batch, is_last_batch)
        self.results.record_milestones()
        self.info_metrics.update(batch)
        is_video_due = self._is_interval_elapsed(self.config.video_every)
        interval = self.config.evaluate_every
        is_evaluation_due = self.progress.step >= interval and self._is_interval_elapsed(interval)
        is_row_due = frozen_seconds is not None or self._is_interval_elapsed(self.config.log_every)
        if is_video_due or is_evaluation_due or is_row_due:
            row = {"step": self.progress.step, **self.results.get_current_metrics(), **recipe_metrics}
            row["frozen/seconds"] = frozen_seconds
            row["reward_per_step"] = self.results.stats.reward_per_step.item()
            row |= compute_bonus_metrics(self.reward_pipeline, batch)
            row |= self.info_metrics.pop_means()
            if is_evaluation_due:
                self.progress.evaluation = compute_evaluation_metrics(self._snapshot_agent())
                row |= self.progress.evaluation
            self.logger.log(row, self._record_video() if is_video_due else None)
            self.progress.logged_step = self.progress.step
            postfix = {"return": row["return"], "training success": row["training/success_rate"]}
            self.bar.set_postfix({name: value for name, value in postfix.items() if value is not None}, refresh=False)
        self.bar.update(min(batch.numel(), self.config.steps - self.bar.n))

    def _is_interval_elapsed(self, interval: int) -> bool:
        step, logged_step = self.progress.step, self.progress.logged_step
        return interval > 0 and (step // interval > logged_step // interval or self.results.is_finished())

    def _record_video(self) -> Path:
        path = self.logger.directory.path / "videos" / f"step-{self.progress.step:012d}.gif"
        path.parent.mkdir(exist_ok=True)
        record_video(self._snapshot_agent(), path, 1)
        return path

    def _snapshot_agent(self) -> SavedAgent:
        checkpoint = {AGENT_KEY: self.agent.state_dict(), AGENT_SPEC_KEY: get_agent_spec(self.agent)}
        return SavedAgent(self.logger.directory.path, checkpoint | {PROGRESS_KEY: vars(self.progress)})
