"""Asks the reward whether it accepts a row's own answer."""

import io
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, Literal, NoReturn

from rlcore.data.errors import brief
from rlcore.data.rows import Row, require_ground_truth_column
from rlcore.errors import UserError
from rlcore.rewards.built_in import countdown
from rlcore.rewards.built_in.graders import GRADERS, Grader, grader_name
from rlcore.rewards.built_in.verdict import BadGroundTruth, accepted_answers
from rlcore.rewards.scorer import Scorer
from rlcore.settings.schema import Settings
from rlcore.types import Grade, Response

USUAL_FORMS = [
    *dict.fromkeys(grader.form for grader in GRADERS.values() if not grader.runs_code),
    "<think>\nI work it out.\n</think>\n<answer>{}</answer>",
    "<think>\nI work it out.\n</think>\n<answer>\\boxed{{{}}}</answer>",
    "<think>\nI work it out.\n</think>\n\\boxed{{{}}}",
]
WRONG_ANSWER = "987654321"
MOST_NUMBERS = 5  # one more, and the search for a Countdown solution can take a minute

Finding = tuple[Literal["accepted", "refused", "untried"], str]  # with the form that was accepted, or the reason


class OwnAnswers:
    def __init__(self, settings: Settings, columns: Collection[str]) -> None:
        """`columns` names the data's columns, which a user's reward may take as arguments."""
        self._reward = settings.reward
        self.custom_path = settings.custom_reward_function.path
        self._forms = list(USUAL_FORMS)
        with _quiet():
            self._scorer = Scorer(settings.custom_reward_function, settings.reward, settings.trainer.plugins, columns)

    def reward_of(self, data_source: str) -> str | None:
        return self.custom_path or grader_name(data_source, self._reward)

    def bad_ground_truth(self, row: Row) -> str | None:
        """Returns why a built-in reward cannot use the row, or None. It is fast enough to run on every row."""
        model_scores_alone = self._reward.reward_model.enable and not self._reward.function_weights
        if row.ground_truth is None and model_scores_alone:
            return None
        if grader := self._built_in(row):
            require_ground_truth_column(row, str(self.reward_of(row.data_source)))
            try:
                grader.check(row.ground_truth)
            except BadGroundTruth as error:
                return str(error)
        return None

    def try_row(self, row: Row) -> Finding:
        """Grades the row's own ground truth as a response. The row's data source must have a reward."""
        grader = self._built_in(row)
        if grader and grader.runs_code:
            return "untried", "the ground truth holds tests, and is not itself an answer"
        try:
            numbers, _ = countdown.puzzle(row.ground_truth)
        except BadGroundTruth:
            with suppress(BadGroundTruth):
                return self._try_answer(row, accepted_answers(row.ground_truth)[0])
            return "untried", f"the ground truth {brief(row.ground_truth)} is not itself an answer"
        if len(numbers) > MOST_NUMBERS:
            return "untried", f"the puzzle has over {MOST_NUMBERS} numbers, too many to search"
        if solution := countdown.solve(row.ground_truth):
            return self._try_answer(row, solution)
        return "refused", f"the puzzle {brief(row.ground_truth)} has no solution"

    def _built_in(self, row: Row) -> Grader | None:
        return None if self.custom_path else GRADERS.get(str(self.reward_of(row.data_source)))

    def _try_answer(self, row: Row, answer: str) -> Finding:
        grader = self._built_in(row)
        if not grader:
            return self._try_forms(row, answer)
        form = grader.form
        response = form.format(answer)
        grade = self._grade(row, response)
        if grade.accuracy:
            return "accepted", form
        return "refused", f"for {brief(response)}, {grade.error or 'it gave no credit'}"

    def _try_forms(self, row: Row, answer: str) -> Finding:
        """Tries the answer in each usual form. A custom reward accepts it if it scores higher than a wrong answer."""
        errors = []
        for form in self._forms:
            right, wrong = (self._grade(row, form.format(text)) for text in (answer, WRONG_ANSWER))
            if right.error:
                errors.append(right.error)
            elif right.accuracy > wrong.accuracy:
                self._forms.sort(key=form.__ne__)  # the next row most likely takes the same form
                return "accepted", form
        failure = f", and on {len(errors)} of them {errors[0]}" if errors else ""
        return "refused", f"{brief(answer)} scores no more than a wrong answer in {len(self._forms)} forms{failure}"

    def _grade(self, row: Row, text: str) -> Grade:
        seconds = self._reward.timeout_seconds
        images = tuple(image.unplaced for image in row.images)
        response = Response(text, row.data_source, row.ground_truth, row.extra_info, columns=row.columns, images=images)
        with _quiet(), _deadline(seconds):
            (grade,) = self._scorer.grade([response])
        if _Overdue.__name__ in (grade.error or ""):  # every further row could take as long
            raise UserError(
                f"{row.place}: the reward ran past reward.timeout_seconds={seconds:g} on {brief(text)}.\n"
                "Raise the limit, or leave the reward alone with --check 0."
            )
        return grade


class _Overdue(BaseException):
    """The reward timed out. This is not an `Exception`, so the reward's own `except Exception` cannot catch it."""


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def overdue(*_: Any) -> NoReturn:
        raise _Overdue

    earlier = signal.signal(signal.SIGALRM, overdue)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


@contextmanager
def _quiet() -> Iterator[None]:
    """Rewards print samples, which hold text from the data."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield
