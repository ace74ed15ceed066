"""Reports each step on the console, in the run folder and to the trackers."""

import logging
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from rlcore.algorithms.rejection import has_rejected_all
from rlcore.coded_warning import CodedWarning
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import first_line
from rlcore.rewards.failures import failure_share
from rlcore.settings.schema.trainer import TrainerSettings
from rlcore.types import Episode, Metrics
from trainer.checkpoints.run_folder import RunFolder
from trainer.health.curves import FAILURE_SHARE, HELD_OUT_KL, HELD_OUT_LOSS, mean_rewards
from trainer.health.failed_grades import beside_reward, percent
from trainer.health.finding import Finding, write_findings
from trainer.observability.answers import Answers
from trainer.observability.console import Console
from trainer.observability.samples import sample_record, with_grade
from trainer.observability.trackers import Sample
from trainer.observability.tracking import Tracking
from trainer.report.page import REPORT, write_report
from trainer.report.record import read_run
from trainer.wording import shorten

logger = logging.getLogger(__name__)

# How each metric is formatted in the console's line for a step, and in its line for a validation.
_STEP_LINE = {
    "train/loss": "loss {:.4f}",
    "train/grad_norm": "grad norm {:.3g}",
    "train/lr": "learning rate {:.3g}",
    "distillation/divergence": "divergence from the teacher {:.4f}",
    "response_length/mean": "length {:.1f}",
    "response_length/clip_ratio": "truncated {:.0%}",
    "tool_call_counts/mean": "tool calls {:.2f}",
    "tools/failure_frequency": "failed calls {:.0%}",
    "filter_groups/dropped_share": "groups dropped {:.0%}",
    "actor/entropy": "entropy {:.3f}",
    "actor/kl_loss": "KL {:.4f}",
    "actor/reward_kl_penalty": "KL in reward {:.4f}",
    "actor/grad_norm": "grad norm {:.3g}",
    "critic/vf_explained_var": "critic explained variance {:.2f}",
    "pipeline/lag_max": "lag up to {:.0f}",
    "timing_s/step": "{:.1f} s",
}
_VALIDATION_LINE = {
    "val-core/{source}/reward/mean@{n}": "reward {:.3f}",
    "val-aux/{source}/reward/stderr@{n}": " +- {:.3f}",
    "val-core/{source}/acc/mean@{n}": " | accuracy {:.1%}",
    "val-aux/{source}/wrong_format/mean@{n}": " | wrong format {:.1%}",
    "val-aux/{source}/cut_off/mean@{n}": " | truncated {:.1%}",
    "val-core/{source}/acc/pass@{n}": " | pass@{n} {:.1%}",
    "val-core/{source}/reward/pass@{n}": " | pass@{n} {:.1%}",
    "val-core/{source}/acc/maj@{n}/mean": " | majority {:.1%}",
    "val-core/{source}/reward/maj@{n}/mean": " | majority {:.3f}",
}
# For each trained model: the prefix of its metrics, its name, and its section of the settings.
_TRAINED_MODELS = [
    ("actor", "actor", "actor_rollout_ref.actor."),
    ("critic", "critic", "critic."),
    ("train", "model", ""),
]


class Recorder:
    def __init__(
        self,
        console: Console,
        folder: RunFolder,
        tracking: Tracking,
        chat_tokenizer: ChatTokenizer,
        settings: TrainerSettings,
        total_steps: int,
        validates: bool,
        streams: bool,
    ) -> None:
        """With `validates`, the run validates as it trains. With `streams`, samples record their weights' versions."""
        self.console = console
        self._folder = folder
        self._tracking = tracking
        self._chat_tokenizer = chat_tokenizer
        self._settings = settings
        self._streams = streams
        self._total_steps = total_steps
        self._validations: dict[int, Sequence[Episode]] = {}  # the first and the latest, by step
        self._answers = Answers(folder.path)
        self._validates = validates
        self.write_pass_rates: Callable[[Path], None] = lambda folder: None  # reinforcement learning sets it

    def record_samples(self, step: int, episodes: Sequence[Episode]) -> None:
        """Writes a step's training samples. A run with no validation also keeps a few of them for the report."""
        self._folder.write_samples("rollouts", step, self._records(step, episodes))
        if not self._validates:
            self._answers.note(step, _first_samples(episodes))

    def record_validation(self, step: int, episodes: Sequence[Episode]) -> None:
        """Writes a validation's samples. Call it before `record_metrics` for the same step."""
        self._folder.write_samples("validation", step, self._records(step, episodes))
        self._validations = dict(list(self._validations.items())[:1]) | {step: episodes}
        if self._validates or self._settings.val_only:
            self._answers.note(step, _first_samples(episodes))

    def record_metrics(self, step: int, metrics: Metrics, time_left: str = "") -> None:
        """Sends a step's metrics to metrics.jsonl, the trackers and the console, and warns of skipped work."""
        shown = self._choose_answers_to_log(self._validations.get(step, []))
        self._folder.metrics.append(step, metrics)
        self._tracking.log(step, metrics, self._tracker_table(step, shown))
        if "console" in self._settings.logger:
            for line in self._console_lines(step, metrics, time_left):
                self.console.say(line)
            for answer in shown:
                self._show_prompt_and_answers({step: answer})
        if ungraded := metrics.get("reward/ungraded_samples"):
            logger.warning(
                CodedWarning(
                    "source_ungraded",
                    f"step {step} did not train on {ungraded} samples, since every grade of their data source failed.",
                )
            )
        if metrics.get("training/masked_share") == 1:
            logger.warning(
                CodedWarning(
                    "all_masked",
                    f"every sample of step {step} was truncated and masked, so nothing was learned. "
                    "Raise data.max_response_length, or set algorithm.cut_off.mask=false.",
                )
            )
        if has_rejected_all(metrics):
            logger.warning(
                CodedWarning(
                    "all_rejected",
                    f"rollout correction rejected every token of step {step}, so nothing was learned. "
                    "Widen algorithm.rollout_correction.rollout_rs_threshold.",
                )
            )
        if metrics.get("reward/unscored_share") == 1:
            logger.warning(
                CodedWarning(
                    "no_reward_applies",
                    f"every reward function returned None for every sample of step {step}, so nothing was learned.",
                )
            )
        for prefix, role, section in _TRAINED_MODELS:
            if skipped := metrics.get(f"{prefix}/skipped_updates"):
                logger.warning(
                    CodedWarning(
                        "update_skipped",
                        f"{skipped} of the {role}'s updates in step {step} had a gradient that is not finite, and were "
                        f"skipped. If this continues, lower {section}optim.lr or compute in float32.",
                    )
                )

    def record_findings(self, findings: Sequence[Finding], new: Sequence[Finding]) -> None:
        """Writes all `findings` to findings.jsonl, and sends the `new` ones among them to the trackers."""
        write_findings(self._folder.path, findings)
        for finding in new:
            self._tracking.log_finding(finding.step, finding.kind, finding.describe())

    def write_report(self, ending: str = "") -> bool:
        """Writes report.html and returns whether that worked. A failure is only a warning, so it cannot end the run."""
        try:
            self._answers.write()
            self.write_pass_rates(self._folder.path)
            write_report([read_run(self._folder.path, ending=ending)], self._folder.path / REPORT)
        except Exception as error:
            traceback.print_exc(file=self.console.log)
            logger.warning(CodedWarning("report_not_written", f"{REPORT} was not written: {first_line(error)}"))
            return False
        return True

    def show_answers(self) -> None:
        """Prints the answers to the first few prompts, from the first and the last validation."""
        if not self._settings.show_answers or not self._validations:
            return
        answers_by_step = {step: _first_samples(answers) for step, answers in self._validations.items()}
        for versions in list(zip(*answers_by_step.values(), strict=True))[: self._settings.show_answers]:
            self._show_prompt_and_answers(dict(zip(answers_by_step, versions, strict=True)))
        means = []
        for step, episodes in self._validations.items():
            mean = fmean(episode.grade.score for episode in episodes)
            means.append(f"{mean:.3f}{beside_reward(failure_share(episodes))} at step {step}")
        self.console.say(f"\nHeld-out reward: {', '.join(means)}.")

    def _console_lines(self, step: int, metrics: Metrics, time_left: str) -> Iterator[str]:
        """Yields the step's line, and then a line for each data source that was validated."""
        label = f"step {step:>{len(str(self._total_steps))}}/{self._total_steps} | " if self._total_steps else ""
        cells = [template.format(metrics[name]) for name, template in _STEP_LINE.items() if name in metrics]
        if share := metrics.get(FAILURE_SHARE):
            cells.insert(0, f"failed grades {percent(share)}")
        if "critic/score/mean" in metrics:
            cells.insert(0, f"reward {metrics['critic/score/mean']:.3f}")
        if cells:
            yield label + " | ".join(filter(None, [*cells, time_left]))
        for name, words in {HELD_OUT_LOSS: "loss", HELD_OUT_KL: "KL from the teacher"}.items():
            if name in metrics:
                yield f"{label}held-out {words} {metrics[name]:.4f}"
        for source, n in mean_rewards(metrics):
            templates = {name.format(source=source, n=n): template for name, template in _VALIDATION_LINE.items()}
            core = f"val-core/{source}"
            aux = f"val-aux/{source}"
            acc_is_score = metrics.get(f"{core}/acc/mean@{n}") == metrics[f"{core}/reward/mean@{n}"]
            if acc_is_score and f"{aux}/wrong_format/mean@{n}" not in metrics:  # so it may not be a percentage
                templates = {name: template for name, template in templates.items() if name != f"{core}/acc/mean@{n}"}
            cells = [template.format(metrics[name], n=n) for name, template in templates.items() if name in metrics]
            if errors := metrics[f"{aux}/reward/errors"]:
                cells.append(f" | failed grades {errors} ({percent(metrics[f'{aux}/reward/error_share'])})")
            yield f"{label}held-out {source}: {''.join(cells)}"

    def _choose_answers_to_log(self, validation: Sequence[Episode]) -> list[Episode]:
        """Picks `log_val_generations` answers at random, to the same prompts in every validation."""
        answers = _first_samples(validation)
        return random.Random(self._settings.seed).sample(answers, min(self._settings.log_val_generations, len(answers)))

    def _show_prompt_and_answers(self, versions: dict[int, Episode]) -> None:
        prompt = next(iter(versions.values())).task
        self.console.say(f"\n{shorten(prompt.question)}  (expected: {shorten(str(prompt.ground_truth))})")
        for step, answer in versions.items():
            truncated = " [truncated]" if answer.truncated else ""
            failed = " [grade failed]" if answer.grade.error else ""
            self.console.say(
                f"  step {step:<4} reward {answer.grade.score:<4.3g} {shorten(answer.text)}{truncated}{failed}"
            )

    def _tracker_table(self, step: int, answers: Sequence[Episode]) -> list[Sample]:
        # Ground truths become strings, since a tracker's column must have one type.
        return [record | {"gts": str(record["gts"])} for record in self._records(step, answers)]

    def _records(self, step: int, episodes: Sequence[Episode]) -> Iterator[dict[str, Any]]:
        """The lines of a samples file: one for each training row."""
        decode = cache(self._chat_tokenizer.decode)
        for number, episode in enumerate(episodes):
            for row in episode.rows:
                record = sample_record(episode, row, decode) | {"step": step, "episode": number}
                if self._streams:
                    record["weight_versions"] = row.weight_versions
                yield with_grade(record, episode.grade)


def _first_samples(episodes: Sequence[Episode]) -> list[Episode]:
    """The first episode of each group."""
    return [next(group) for _, group in groupby(episodes, key=lambda episode: episode.group)]
