"""An episode whose model says what the test tells it to."""

from rlcore.chat.conversation import Conversation
from rlcore.turns import Turn, training_rows
from rlcore.types import Completion
from tests.support.modeling.chat_templates import TOOLS


def user(content):
    return {"role": "user", "content": content}


def result(reply, content="42", index=0):
    return {"role": "tool", "tool_call_id": reply.message["tool_calls"][index]["id"], "content": content}


class Scripted:
    def __init__(self, chat_format, tools=TOOLS, **options):
        self.tokenizer = chat_format.chat_tokenizer.tokenizer
        self.conversation = Conversation(chat_format, **options)
        self.tools = tools
        self.turns = []

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def spelled(self, text):
        """The same text with a token for each byte, which is not how the tokenizer would encode it."""
        added = self.tokenizer.added_tokens_decoder
        pieces = [[i] if i in added else list(self.tokenizer.convert_ids_to_tokens(i)) for i in self.ids(text)]
        return [p if isinstance(p, int) else self.tokenizer.convert_tokens_to_ids(p) for piece in pieces for p in piece]

    def say(self, messages, sampled, finish="stop", stop=()):
        sampled = self.spelled(sampled) if isinstance(sampled, str) else sampled
        prompt_ids = self.conversation.prompt_ids(messages, self.tools)
        self.turns.append(Turn(prompt_ids, Completion(0, sampled, [0.0] * len(sampled), [0] * len(sampled), finish)))
        return self.conversation.add_reply(messages, self.tools, prompt_ids, sampled, finish, stop)

    def context(self, messages):
        """The text of the next prompt. It counts as a turn, so that `rows` says whether it continues one."""
        self.say(messages, "?", "length")
        return self.tokenizer.decode(self.turns[-1].prompt_ids)

    def template(self, messages, prompt=True, **options):
        return self.tokenizer.apply_chat_template(
            messages, tools=self.tools, tokenize=False, add_generation_prompt=prompt, **options
        )

    @property
    def rows(self):
        return len(training_rows(self.turns))
