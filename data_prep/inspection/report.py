"""Formats what `inspect` found as lines of text."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from data_prep.inspection.own_answers import OwnAnswers
from data_prep.inspection.survey import Survey, Tally
from data_prep.terminal import counted
from rlcore.coded_warning import CodedWarning
from rlcore.data.errors import brief
from rlcore.data.rows import Row
from rlcore.data.tokenize import ChatTokenizer
from rlcore.images.placeholders import BadPlaceholders
from rlcore.settings.schema.data import DataSettings

SHOWN_CHARACTERS = 4000
SHOWN_SOURCES = 20
_REPEATED_TOKEN = re.compile(r"(<[^<>\s]{1,40}>)\1{2,}")


def prompt(row: Row, chat_tokenizer: ChatTokenizer | None, settings: DataSettings) -> Iterator[str]:
    if chat_tokenizer:
        ((ids, placed),) = chat_tokenizer.encode_with_images([row])
        state = f"as the model gets it, {counted(len(ids), 'token')}"
        limit = settings.max_prompt_length
        if len(ids) > limit:
            state = f"{counted(len(ids), 'token')}, over the limit"
            if settings.truncation != "error" and not settings.filter_overlong_prompts:
                with suppress(BadPlaceholders):  # its images alone are over the limit
                    kept, placed = chat_tokenizer.kept_positions(len(ids), placed, limit, settings.truncation)
                    ids = [ids[position] for position in kept]
                    state = f"{state}, as cut to {limit:,}"
        text = chat_tokenizer.tokenizer.decode(ids, clean_up_tokenization_spaces=False)  # with its BOS
        if placed:
            text = _REPEATED_TOKEN.sub(lambda run: f"{run[1]}[{len(run[0]) // len(run[1]):,} times]", text)
    else:
        state = "as stored"
        stored = row.prompt
        text = stored if isinstance(stored, str) else "\n".join(f"[{m['role']}] {m['content']}" for m in stored)
    hidden = len(text) - SHOWN_CHARACTERS
    if hidden > 0:
        half = SHOWN_CHARACTERS // 2
        text = f"{text[:half]}\n[{counted(hidden, 'character')} not shown]\n{text[-half:]}"
    yield f"\n{row.place}, {state}:"
    yield "\n".join(f"  | {line}" for line in text.split("\n"))  # the bar keeps data from passing for the report
    yield f"  ground truth: {brief(row.ground_truth)}"


def images(survey: Survey) -> Iterator[str]:
    if not survey.images_in_row:
        return
    total = sum(number * rows for number, rows in survey.images_in_row.items())
    width, height = survey.largest_image
    yield f"\n{counted(total, 'image')} in {counted(survey.images_in_row.total(), 'row')}:"
    yield f"  at most {max(survey.images_in_row):,} in a row, and the largest has {width:,} x {height:,} pixels"
    counts = survey.image_counts
    if counts.images:
        yield f"  {counts.tokens / counts.images:,.0f} tokens each on average, and at most {counts.most_tokens:,}"


def sources(survey: Survey, answers: OwnAnswers) -> Iterator[str]:
    yield f"\n{counted(survey.sources.total(), 'row')}, by data source:"
    for source, rows in survey.sources.most_common(SHOWN_SOURCES):
        yield f"  {brief(source)}: {rows:,}, reward: {answers.reward_of(source) or 'none'}"
    if len(survey.sources) > SHOWN_SOURCES:
        yield f"  and {len(survey.sources) - SHOWN_SOURCES:,} more"
    if unscored := [source for source in survey.sources if not answers.reward_of(source)]:
        warning = CodedWarning("missing_reward", f"a run refuses data sources with no reward: {brief(unscored)}.")
        yield f"Warning: {warning}"
        yield "  Set reward.default=math, gsm8k, countdown, code or exact, or custom_reward_function.path."


def lengths(survey: Survey, settings: DataSettings) -> Iterator[str]:
    if not survey.lengths:
        yield "Prompt tokens: not counted. Give --model."
        return
    marks = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}
    values = np.percentile(survey.lengths, list(marks.values()), method="inverted_cdf")
    yield "Prompt tokens: " + ", ".join(f"{name} {int(value):,}" for name, value in zip(marks, values, strict=True))
    limit = f"data.max_prompt_length={settings.max_prompt_length}"
    fate = "stops at the first" if settings.truncation == "error" else f"cuts them ({settings.truncation})"
    remedy = f"A run {'drops them' if settings.filter_overlong_prompts else fate}."
    remedy += f" data.max_prompt_length={int(values[-1])} keeps them all whole."
    warning = CodedWarning("overlong_prompts", f"over {limit}. {remedy}")
    yield from _warn(survey.overlong, warning, f"Over {limit}: none")


def prompts(survey: Survey, has_held_out: bool) -> Iterator[str]:
    templated = CodedWarning(
        "double_chat_template",
        "with chat template markup in the prompt. A run would apply the model's template on top of it. "
        "Store the bare messages, or store the whole text as a plain string and set no data.system_prompt.",
    )
    repeats = CodedWarning("duplicate_prompts", "with the same prompt as an earlier row.")
    conflicts = CodedWarning(
        "conflicting_ground_truths", "with the same prompt as an earlier row, but a different ground truth."
    )
    overlap = CodedWarning("validation_overlap", "with a question that is also in the validation data.")
    yield from _warn(survey.templated, templated)
    yield from _warn(survey.repeats, repeats, "Duplicates: none")
    yield from _warn(survey.conflicts, conflicts)
    if has_held_out:
        yield from _warn(survey.overlap, overlap, "Overlap with validation: none")


def own_answers(survey: Survey, answers: OwnAnswers) -> Iterator[str]:
    invalid = CodedWarning("invalid_ground_truth", "with a ground truth that the reward cannot use.")
    missing = CodedWarning("missing_ground_truth", "with no ground truth, so a reward function gets None for it.")
    yield from _warn(survey.bad_truths, invalid)
    yield from _warn(survey.no_truths, missing)
    if not survey.sample:
        yield "Own answers: not checked."
        return
    forms: Counter[str] = Counter()
    failures = {"refused": Tally(), "untried": Tally()}
    for row in sorted(survey.sample, key=lambda row: row.place[:2]):
        outcome, detail = answers.try_row(row)
        if outcome == "accepted":
            forms[detail.format("ANSWER")] += 1
        else:
            failures[outcome].add(row, detail)
    drawn = f", drawn from {survey.gradable:,} (--check sets how many)" if len(survey.sample) < survey.gradable else ""
    checked = len(survey.sample) - failures["untried"].count
    yield f"Own answers: the reward accepts {forms.total():,} of {checked:,} checked{drawn}."
    yield from (f"  {rows:,} as " + form.replace("\n", "\\n") for form, rows in forms.most_common())
    rejected = CodedWarning("ground_truth_rejected", "where the reward does not accept the ground truth as an answer.")
    unchecked = CodedWarning("ground_truth_unchecked", "where the reward could not be tried on the ground truth.")
    yield from _warn(failures["refused"], rejected)
    yield from _warn(failures["untried"], unchecked)


def _warn(tally: Tally, warning: CodedWarning, otherwise: str | None = None) -> Iterator[str]:
    """Yields the warning and its examples if any row has the problem. The warning's text follows a count of rows."""
    if tally.count:
        yield f"Warning: {counted(tally.count, 'row')} {warning}"
        yield from (f"  {example}" for example in tally.examples)
    elif otherwise:
        yield otherwise
