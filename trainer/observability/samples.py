"""The lines of a samples file."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rlcore.types import Episode, Grade, TrainingRow

Record = dict[str, Any]


def sample_record(episode: Episode, row: TrainingRow, decode: Callable[[Sequence[int]], str]) -> Record:
    """Describes one row of an episode, without the grade. Every row repeats what belongs to its episode."""
    images = [{"sha256": image.digest, "start": image.start, "end": image.end} for image in row.images]
    return {
        "input": decode(tuple(row.prompt_ids)),
        "output": episode.text,
        "gts": episode.task.ground_truth,
        "data_source": episode.task.data_source,
        "group": episode.group,
        "index": episode.task.index,
        "num_turns": episode.num_turns,
        "messages": conversation_of(episode),
        "prompt_ids": row.prompt_ids,
        "response_ids": row.response_ids,
        "response_mask": list(map(int, row.loss_mask)),
        "logprobs": row.logprobs,
        "finish_reason": episode.finish_reason,
        **({"images": images} if images else {}),
    }


def with_grade(record: Record, grade: Grade) -> Record:
    """Adds the score, and the numbers and strings that the reward has returned."""
    record = record | {"score": grade.score if grade.applies and not math.isnan(grade.score) else None}
    if grade.answer is not None:
        record["pred"] = grade.answer
    if grade.error:
        record["grader_error"] = grade.error
    # A reward's field gets a prefix if its name is already taken.
    fields = {
        f"reward_{name}" if name in record else name: value for name, value in (grade.parts | grade.texts).items()
    }
    return fields | record


def conversation_of(episode: Episode) -> list[dict[str, Any]]:
    """A verl agent loop works on tokens, so all its turns stand as one message."""
    if episode.agent and episode.agent.messages:
        return episode.agent.messages
    return [*episode.task.messages, {"role": "assistant", "content": episode.text}]
