"""The names of the tool call formats. A dry run checks them here, with no tokenizer."""

from rlcore.errors import UserError, suggest

FORMAT_KEY = "actor_rollout_ref.rollout.multi_turn.format"
BUILT_IN_FORMATS = ("hermes", "qwen3_coder", "llama3", "gpt-oss")
TOKENIZER_FORMATS = ("glm", "seed", "minimax", "kimi", "deepseek_v4", "gemma4")  # read by a `response_template`


def check_format_name(name: str | None) -> None:
    known = (*BUILT_IN_FORMATS, *TOKENIZER_FORMATS)
    if name is not None and name not in known:
        raise UserError(
            f"{FORMAT_KEY} is {name!r}, which is not a tool call format.{suggest(name, known)}\n"
            f"Leave it unset to follow the chat template, or choose one of {', '.join(known)}."
        )
