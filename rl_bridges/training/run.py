"""Leads a trainer through a run: it evaluates and saves at intervals, and exports the best policy."""

import shutil
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorboardX import SummaryWriter
from tqdm import tqdm

from rl_bridges.exported_policy import ExportedPolicy
from rl_bridges.intervals import mean_interval, standard_error
from rl_bridges.training.display import draw_curve, title_of
from rl_bridges.training.folder import RunFolder
from rl_bridges.training.interrupts import StopRequest
from rl_bridges.training.judge import Judge
from rl_bridges.training.request import Request
from rl_bridges.training.trainer import Trainer

# The best policy is chosen on some episodes and reported on others, so that luck does not count.
_CHOOSING_SEED, _REPORTING_SEED = 10**9, 2 * 10**9
_FEWEST_INTERVALS = 10
_MOST_TIME_FOR_EVALUATION = 0.15


@dataclass
class Progress:
    settings: dict[str, Any]
    steps: int = 0
    seconds: float = 0.0
    training_return: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    highest: list[float] = field(default_factory=list)
    """It has the returns of the evaluation with the highest mean."""


class Run:
    def __init__(
        self, request: Request, folder: RunFolder, trainer: Trainer, judge: Judge, progress: Progress
    ) -> None:
        self._values, self._plan, self._folder = request.values, request.plan, folder
        self._trainer, self._judge, self.progress = trainer, judge, progress

    @property
    def share_done(self) -> float:
        steps, minutes = self._values["steps"], self._values["minutes"]
        return self.progress.steps / steps if steps else self.progress.seconds / (60 * minutes)

    def train(self, stop: StopRequest) -> None:
        """Evaluating and saving count as time of the run."""
        progress, began = self.progress, time.monotonic()
        self._random = float(self._judge.returns(None, _CHOOSING_SEED).mean())
        before = saved_at = progress.seconds
        saved_share, evaluating = self.share_done, 0.0
        with SummaryWriter(str(self._folder.logs), purge_step=progress.steps + 1) as logs, self._bar() as bar:
            is_judged = progress.history and progress.history[-1]["steps"] == progress.steps
            if progress.steps and not (is_judged and self._folder.best.exists()):  # it was killed first
                self._evaluate(logs)
            is_last = self.share_done >= 1
            while not is_last:
                self._iterate(logs)
                progress.seconds = before + time.monotonic() - began
                is_last = self.share_done >= 1 or stop.signal is not None
                is_due = progress.seconds - saved_at >= self._values["interval"]
                if is_last or is_due or self.share_done - saved_share >= 1 / _FEWEST_INTERVALS:
                    logs.flush()
                    self._save()
                    saved_at, saved_share, now = progress.seconds, self.share_done, time.monotonic()
                    if is_last or evaluating <= _MOST_TIME_FOR_EVALUATION * (now - began):
                        self._evaluate(logs)
                        evaluating += time.monotonic() - now
                    logs.flush()
                self._show(bar)

    def finish(self) -> None:
        """Exports the best policy, and reports what the export scores."""
        folder, judge, policies = self._folder, self._judge, {}
        best = folder.progress_in(folder.best)
        assert best
        print(f"Exporting the best policy, from step {best['steps']:,}.", flush=True)
        mask = self._plan.spaces.get("action_mask")
        for group, spec in zip(judge.groups, self._plan.specs.values(), strict=True):
            self._trainer.export(folder.best, group, path := folder.policy / (group or ""))
            policies[group] = ExportedPolicy(path, action_mask=mask if spec.mask_functions else None)
        against = " against random opponents" * judge.has_opponents
        print(f"Mean return on {self._values['eval_episodes']} new episodes{against}, with its 95% interval:")
        for name, own in ("greedy", policies), ("random", None):
            returns = judge.returns(own, _REPORTING_SEED)
            cut = f"; {judge.cut_episodes} episodes were cut at eval_max_steps" * bool(judge.cut_episodes)
            low, high = mean_interval(returns)
            print(f"  {name}  {returns.mean():.4g} ({low:.4g} to {high:.4g}){cut}")
        print(f"Policy: {folder.policy}\nCurve:  {folder.curve}")

    def _iterate(self, logs: SummaryWriter) -> None:
        progress, settings = self.progress, self._plan.settings
        rate = settings["learning_rate"] * (1 - self.share_done if self._plan.algorithm == "ppo" else 1)
        iteration = self._trainer.train(progress.steps, rate)
        progress.steps += iteration.steps
        scalars = {"learning_rate": rate, **iteration.metrics}
        if iteration.mean_return is not None:
            progress.training_return = scalars["return"] = iteration.mean_return
        for name, value in scalars.items():
            logs.add_scalar(f"training/{name}", value, progress.steps)

    def _save(self) -> None:
        with self._folder.replacing(self._folder.checkpoint, asdict(self.progress)) as draft:
            self._trainer.save(draft)

    def _evaluate(self, logs: SummaryWriter) -> None:
        folder, progress = self._folder, self.progress
        policies = {group: self._trainer.policy(folder.checkpoint, group) for group in self._judge.groups}
        returns = self._judge.returns(policies, _CHOOSING_SEED)
        mean = float(returns.mean())
        low, high = mean_interval(returns) if len(returns) > 1 else (mean, mean)
        point = {"steps": progress.steps, "mean": mean, "low": low, "high": high}
        progress.history.append(point | {"training": progress.training_return})
        gains = returns - (progress.highest if progress.highest and folder.best.exists() else returns)
        if gains.mean() >= 0:
            progress.highest = returns.tolist()
        # If the episodes cannot tell two policies apart, the one that has trained longer is the better bet.
        if gains.mean() >= 0 or (len(gains) > 1 and gains.mean() >= -standard_error(gains)):
            with folder.replacing(folder.best, asdict(progress)) as draft:
                shutil.copytree(folder.checkpoint, draft, dirs_exist_ok=True)
        folder.write_progress(asdict(progress))
        logs.add_scalar("evaluation/greedy", mean, progress.steps)
        logs.add_scalar("evaluation/random", self._random, progress.steps)
        shows_training = not self._judge.has_opponents
        draw_curve(folder.curve, title_of(self._values), progress.history, self._random, shows_training)

    def _bar(self) -> tqdm:
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        interval = 0.2 if sys.stderr.isatty() else 10  # a log file gets every line
        done = min(self.share_done, 1)
        return tqdm(
            total=1, initial=done, bar_format=layout, dynamic_ncols=True, mininterval=interval, miniters=0
        )

    def _show(self, bar: tqdm) -> None:
        progress = self.progress
        scores = {
            "greedy": progress.history[-1]["mean"] if progress.history else None,
            "random": self._random,
        }
        scores = scores if self._judge.has_opponents else {"training": progress.training_return} | scores
        shown = (f"{name} {value:.4g}" for name, value in scores.items() if value is not None)
        bar.set_postfix_str(", ".join([f"{progress.steps:,} steps", *shown]), refresh=False)
        bar.update(min(self.share_done, 1) - bar.n)
