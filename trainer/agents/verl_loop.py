"""Runs one of a user's verl agent loops as an agent."""

from dataclasses import dataclass, replace

from rlcore.data.tokenize import ChatTokenizer
from rlcore.rewards.grades import grade_from
from rlcore.tools.agent_loops import VerlAgentLoop
from rlcore.tools.loop_rows import LoopOutputError
from rlcore.types import TrainingRow
from trainer.agents.attempt import Attempt


@dataclass(frozen=True)
class VerlLoopAgent:
    loop: VerlAgentLoop
    vocabulary_size: int
    longest_sequence: int
    chat_tokenizer: ChatTokenizer

    async def __call__(self, attempt: Attempt) -> None:
        sampling = attempt.policy.sampling
        result = await self.loop.run(
            task=replace(attempt.task, messages=attempt.prompt),
            sampling_params={
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k,
                "repetition_penalty": sampling.repetition_penalty,
            },
            generate=attempt.from_any_loop(attempt.policy.generate),
            max_response_length=sampling.max_tokens,
        )
        rows = [self._trainable(row) for row in result.rows]
        attempt.loop_result = replace(result, rows=rows, truncated=result.truncated or rows[-1] != result.rows[-1])
        attempt.reward_info = result.extra_fields
        if result.score is not None:
            attempt.grade = grade_from(result.score)

    def _trainable(self, row: TrainingRow) -> TrainingRow:
        """Checks the tokens that no engine has read, and cuts off those past the longest sequence, which are masked."""
        room = self.longest_sequence - len(row.prompt_ids)
        if room < 1:
            raise LoopOutputError(
                f"prompt_ids has {len(row.prompt_ids):,} tokens, and a whole sequence may have "
                f"{self.longest_sequence:,}. Shorten it, or raise data.max_prompt_length."
            )
        if not row.response_ids:
            raise LoopOutputError("response_ids is empty. Return the tokens that follow the prompt.")
        placeholders = self.chat_tokenizer.placeholders  # other rows may have images
        for token in (*row.prompt_ids, *row.response_ids):
            if not 0 <= token < self.vocabulary_size:
                raise LoopOutputError(
                    f"The output has the token id {token}, and the model's are from 0 to {self.vocabulary_size - 1:,}. "
                    "Leave tokens out of training with response_mask."
                )
            if placeholders and token in placeholders.processor.placeholder_ids:
                raise LoopOutputError(f"The output has the token id {token}, which may stand only for an image.")
        return row.head(room)
