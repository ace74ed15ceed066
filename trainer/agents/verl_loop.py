"""Runs one of a user's verl agent loops as an agent."""

from dataclasses import dataclass, replace

from rlcore.rewards.grades import grade_from
from rlcore.tools.agent_loops import VerlAgentLoop
from trainer.agents.attempt import Attempt


@dataclass(frozen=True)
class VerlLoopAgent:
    loop: VerlAgentLoop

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
        attempt.loop_result = result
        attempt.reward_info = result.extra_fields
        if result.score is not None:
            attempt.grade = grade_from(result.score)
