"""Tells of each step, on the console and in the run folder."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from rlcore.data.tokenize import Codec
from rlcore.types import Metrics, Trajectory
from trainer.console import Console
from trainer.run_folder import RunFolder

_STEP_LINE = {
    "critic/score/mean": "reward {:.3f}",
    "response_length/mean": "length {:.1f}",
    "response_length/clip_ratio": "cut off {:.0%}",
    "actor/entropy": "entropy {:.3f}",
    "actor/kl_loss": "KL {:.4f}",
    "actor/grad_norm": "grad norm {:.3g}",
    "timing_s/step": "{:.1f} s",
}


class Recorder:
    def __init__(self, console: Console, folder: RunFolder, codec: Codec, total_steps: int, lines: bool) -> None:
        """Without `lines`, a step's figures go only to the run folder."""
        self.console, self._folder, self._codec = console, folder, codec
        self._total_steps, self._lines = total_steps, lines

    def record_samples(self, step: int, trajectories: Sequence[Trajectory]) -> None:
        self._folder.write_samples(step, self._records(step, trajectories))

    def record_metrics(self, step: int, metrics: Metrics, time_left: str = "") -> None:
        self._folder.write_metrics(step, metrics)
        label = f"step {step:>{len(str(self._total_steps))}}/{self._total_steps}"
        figures = [form.format(metrics[name]) for name, form in _STEP_LINE.items() if name in metrics]
        scores = [
            f"{name.removeprefix('val-core/').rpartition('/reward/')[0]} {value:.3f}"
            for name, value in metrics.items()
            if name.startswith("val-core/")
        ]
        if self._lines and figures:
            self.console.say(" | ".join([label, *figures, time_left]))
        if self._lines and scores:
            self.console.say(f"{label} | held-out reward: {', '.join(scores)}")
        if skipped := metrics.get("actor/skipped_updates"):
            self.console.warn(
                f"{skipped} update(s) of step {step} had a gradient that is not finite, and were skipped. "
                "If this goes on, lower actor_rollout_ref.actor.optim.lr or compute in float32."
            )

    def show_answers(self, answers: Mapping[int, Sequence[Trajectory]], prompts: int) -> None:
        """The first prompts' answers at each step of `answers`, side by side."""
        if not prompts or not answers:
            return
        for versions in list(zip(*answers.values(), strict=True))[:prompts]:
            prompt = versions[0].prompt
            self.console.say(f"\n{_shorten(prompt.question)}  (expected: {_shorten(str(prompt.ground_truth))})")
            for step, answer in zip(answers, versions, strict=True):
                cut = " [cut off]" if answer.completion.finish_reason == "length" else ""
                self.console.say(f"  step {step:<4} reward {answer.grade.score:<4.3g} {_shorten(answer.text)}{cut}")
        means = (f"{fmean(t.grade.score for t in graded):.3f} at step {step}" for step, graded in answers.items())
        self.console.say(f"\nHeld-out reward: {', '.join(means)}.")

    def _records(self, step: int, trajectories: Sequence[Trajectory]) -> Iterator[dict[str, Any]]:
        decode = cache(self._codec.decode)
        for t in trajectories:
            yield t.grade.parts | {
                "input": decode(tuple(t.prompt.token_ids)),
                "output": t.text,
                "gts": t.prompt.ground_truth,
                "score": t.grade.score,
                "step": step,
                "group": t.group,
                "prompt_ids": t.prompt.token_ids,
                "response_ids": t.completion.token_ids,
                "logprobs": t.completion.logprobs,
                "finish_reason": t.completion.finish_reason,
                **({"grader_error": t.grade.error} if t.grade.error else {}),
            }


def _shorten(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 200 else f"{line[:200]} ..."
