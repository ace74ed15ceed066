"""The driver's side of the reward model: its tokenizer and template, and its part in the reward."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlcore.batching.batch import Batch
from rlcore.errors import UserError, first_line
from rlcore.pretrained import locate, open_config, open_tokenizer
from rlcore.rewards.grades import failed
from rlcore.settings.schema.reward import RewardModelSettings, RewardSettings
from rlcore.settings.schema.roles import ModelSettings
from rlcore.types import Episode, Grade
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.engines import Engines

_KEY = "reward.reward_model.model_path"


class RewardReader:
    """Tokenises conversations with the reward model's own tokenizer and chat template."""

    def __init__(self, settings: RewardModelSettings) -> None:
        """Opens the config and the tokenizer, and no weights."""
        model = locate(ModelSettings(path=settings.model_path, trust_remote_code=settings.trust_remote_code), _KEY)
        config = open_config(model, _KEY)
        if any(
            name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
            for name in config.architectures or ()
        ):
            raise UserError(f"{_KEY}={model.path} is a language model. It must be a sequence classifier.")
        self._tokenizer = open_tokenizer(model, _KEY)
        self._tokenizer.truncation_side = "left"  # keeps the response, which is what is scored
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**30
        self._limit = settings.max_length or min(positions, self._tokenizer.model_max_length)

    def encode(self, conversations: Sequence[list[dict[str, Any]]]) -> list[list[int]]:
        """Returns each conversation's token ids. Without a chat template, the messages are joined with newlines."""
        tokenizer = self._tokenizer
        has_template = bool(self._tokenizer.chat_template)
        if not has_template:
            texts = ["\n".join(message["content"] for message in messages) for messages in conversations]
        else:
            try:
                texts = tokenizer.apply_chat_template(list(conversations), tokenize=False)
            except Exception as error:  # a template is a program, and can raise anything
                raise UserError(f"The reward model's chat template refuses a prompt: {first_line(error)}") from error
        return list(
            tokenizer(texts, add_special_tokens=not has_template, truncation=True, max_length=self._limit).input_ids
        )

    def is_full(self, token_ids: list[int]) -> bool:
        """Whether the ids reach the length limit, and so were probably truncated."""
        return len(token_ids) >= self._limit


class RewardModel:
    def __init__(self, engines: Engines, reader: RewardReader, settings: RewardSettings, timed: Stopwatch) -> None:
        self._engines = engines
        self._reader = reader
        self._timed = timed
        self._weight = settings.weights.get("reward_model", 1.0)
        self._is_only_reward = not settings.function_weights

    def add_scores(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Returns the episodes with the reward model's weighted score included in their grades."""
        with self._timed("reward_model"):
            rows = self._reader.encode(
                [[*episode.task.messages, {"role": "assistant", "content": _answer(episode)}] for episode in episodes]
            )
            order = sorted(range(len(rows)), key=lambda row: len(rows[row]))  # so that little is padded
            batch = Batch.from_rows([rows[row] for row in order], [[]] * len(order), order)
            scores = dict(zip(order, self._engines.reward_model_scores(batch).tolist(), strict=True))
        return [
            replace(episode, grade=self._with_score(episode, scores[row], self._reader.is_full(rows[row])))
            for row, episode in enumerate(episodes)
        ]

    def _with_score(self, episode: Episode, score: float, truncated: bool) -> Grade:
        grade = episode.grade
        if episode.has_failed:
            return grade
        if not math.isfinite(score):
            return failed(f"the reward model gave {score}")
        parts = grade.parts | {"reward_model": score, "reward_model_truncated": float(truncated)}
        agent = episode.agent
        if self._is_only_reward and not (agent and agent.gave_score):
            # The reward function's result is only logged, so its failure is ignored.
            from_environment = (agent and agent.environment_reward) or 0.0
            wrong = {"acc": 0.0} if grade.error else {}
            return replace(
                grade, score=self._weight * score + from_environment, parts=parts | wrong, error=None, applies=True
            )
        return replace(grade, score=grade.score + self._weight * score, parts=parts, applies=True)


def _answer(episode: Episode) -> str:
    """Of a conversation, the model's last message. Its tools' results are not the model's to be credited with."""
    if episode.agent and episode.agent.messages:
        return str(episode.agent.messages[-1]["content"])
    return episode.text
