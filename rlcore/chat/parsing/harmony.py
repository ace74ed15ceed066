"""gpt-oss's format, Harmony. A turn is several messages, each with a header that names a channel or a tool."""

import re

from rlcore.chat.parsing.calls import MAX_CALLS, BadCall, Call, Parsed, Tools, join_content, make_call

NEXT_MESSAGE = "<|start|>assistant"
_END = re.compile(r"<\|(?:end|call|return)\|>")
_RECIPIENT = re.compile(r"(?<!\w)to=(?:functions\.)?([^\s<]*)")
_CHANNEL = re.compile(r"<\|channel\|>\s*+(\w*)")


def parse_harmony(text: str, tools: Tools) -> Parsed:
    """The tool may be named before the channel, as the template does, or after it, as the model usually does."""
    reasoning = []
    pieces = []
    calls: list[Call] = []
    problems = []
    for message in _END.split(text, maxsplit=MAX_CALLS):
        message = message.removeprefix(NEXT_MESSAGE)
        header, has_body, body = message.partition("<|message|>")
        channel = _CHANNEL.search(header)
        recipient = _RECIPIENT.search(header) if has_body or channel else None
        if recipient and tools:
            try:
                if calls:
                    raise BadCall("a turn can have one call alone")
                if not has_body:
                    raise BadCall("it has no arguments")
                calls.append(make_call(recipient[1], body))
            except BadCall as error:
                problems.append(str(error))
                pieces.append(message)
        elif recipient or not has_body:
            pieces.append(message)
        elif channel and channel[1] == "analysis":
            reasoning.append(body)
        else:
            pieces.append(body)
    pieces = [piece for piece in pieces if piece]
    return Parsed(
        content=pieces[0] if len(pieces) == 1 else join_content(pieces),
        reasoning="\n".join(reasoning) if reasoning else None,
        calls=calls,
        problems=problems,
    )
