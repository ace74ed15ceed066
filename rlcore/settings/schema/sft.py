"""Settings under `sft`. `trainer.sft` also takes them under `data`, where verl has them."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from rlcore.settings.schema.kinds import Section, Whole, one_or_more

_NONE_IS_UNSET = BeforeValidator(lambda value: None if value in ("none", "None") else value)  # as verl's YAML spells it


class SftSettings(Section):
    enable: bool = False
    """[Fine-tune](sft.md) on the data's own answers, in place of reinforcement learning. `trainer.sft` sets it."""
    messages_key: str = "messages"
    """The column that holds a whole conversation."""
    tools_key: str = "tools"
    """The column that holds the schemas of a conversation's tools."""
    enable_thinking_key: str = "enable_thinking"
    """The column that gives a row's `enable_thinking` to the chat template."""
    enable_thinking_default: Annotated[bool | None, _NONE_IS_UNSET] = None
    """`enable_thinking` for a row that has none. Unset: the template's own default."""
    prompt_key: str | None = None
    """The column of questions, each of which becomes a user message. Unset: `question`."""
    response_key: str | None = None
    """The column of answers to those questions. Unset: `answer`."""
    prompt_dict_keys: Annotated[list[str], one_or_more] = []
    """If the column of questions holds records: the fields that lead to the text."""
    response_dict_keys: Annotated[list[str], one_or_more] = []
    """If the column of answers holds records: the fields that lead to the text."""
    text_key: str = "text"
    """The column that holds a plain text, all of which is trained on."""
    max_length: Annotated[Whole, Field(ge=2)] = 1024
    """The most tokens of a sequence. `data.truncation` says what happens to a longer one."""
    validate_each_epoch: bool = False
    """Validate after each epoch. `trainer.test_freq=after_each_epoch` sets it."""
    save_each_epoch: bool = False
    """Write a checkpoint after each epoch. `trainer.save_freq=after_each_epoch` sets it."""
