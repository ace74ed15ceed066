"""The tags with which a model marks its thinking, its answer and its use of tools."""

import re

THINK = "<think>"
END_THINK = "</think>"
ANSWER = "<answer>"
END_ANSWER = "</answer>"

# Each table maps an opening tag to its closing tag.
THINKING = {THINK: END_THINK, "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
TOOL_CALLS = {"<tool_call>": "</tool_call>", "<tool_calls>": "</tool_calls>"}
TOOL_OUTPUTS = {
    "<tool_response>": "</tool_response>",
    "<tool_result>": "</tool_result>",
    "<tool_output>": "</tool_output>",
    "[TOOL_RESULTS]": "[/TOOL_RESULTS]",
}
CLOSING_TAGS = {ANSWER: END_ANSWER, **THINKING, **TOOL_CALLS, **TOOL_OUTPUTS}

ANY_TAG = re.compile("|".join(re.escape(tag) for pair in CLOSING_TAGS.items() for tag in pair))
