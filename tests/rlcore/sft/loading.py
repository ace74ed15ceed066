"""Loads rows as a supervised run does, and shows the result as text."""

from functools import cache
from itertools import groupby
from pathlib import Path

from rlcore.data.tokenize import ChatTokenizer
from rlcore.sft.encoding import DemonstrationEncoder
from rlcore.sft.examples import ExampleSet
from tests.support.modeling.chat_templates import family_tokenizer
from tests.trainer.sft.launches import sft_launch, write_jsonl

tokenizer_of = cache(family_tokenizer)


@cache
def _settings(overrides):
    return sft_launch(*overrides).settings


def load(source, tokenizer, *overrides, rows=None):
    """`source` is a data file, or a folder in which to write `rows`."""
    settings = _settings(overrides)
    file = write_jsonl(Path(source) / "rows.jsonl", rows) if rows else str(source)
    chat_tokenizer = ChatTokenizer(tokenizer, settings.data, settings.actor_rollout_ref.model)
    encoder = DemonstrationEncoder(chat_tokenizer, {tokenizer.eos_token_id})
    return ExampleSet([file], chat_tokenizer, encoder, settings.data, settings.sft)


def turns(example):
    """For each run of trained tokens: the ids that the model has read before it, and its own ids."""
    found = []
    for row in example:
        read = list(row.prompt_ids)
        for is_trained, pairs in groupby(zip(row.loss_mask, row.response_ids, strict=True), lambda pair: pair[0]):
            ids = [token for _, token in pairs]
            if is_trained:
                found.append((read, ids))
            read = read + ids
    return found


def texts(example, tokenizer):
    return [(tokenizer.decode(read), tokenizer.decode(written)) for read, written in turns(example)]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
