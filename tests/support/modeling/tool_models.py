"""A tiny model that samples tool calls, good and bad, among a few words."""

import torch

from tests.support.modeling.chat_templates import family_tokenizer
from tests.support.modeling.models import make_model, save_model

# Each is one token. The first has other spacing than any template writes.
GOOD_CALL = '<tool_call>{"name":"multiply","arguments":{"a":6,"b":7}}</tool_call>'
UNKNOWN_CALL = '<tool_call>{"name": "divide", "arguments": {}}</tool_call>'
BROKEN_CALL = '<tool_call>{"name": </tool_call>'


def save_tool_model(folder, template="compact", **config):
    tokenizer = family_tokenizer(template)
    tokenizer.add_tokens([GOOD_CALL, UNKNOWN_CALL, BROKEN_CALL])
    likely = {GOOD_CALL: 0.0, UNKNOWN_CALL: -1.5, BROKEN_CALL: -1.5, "<|im_end|>": 1.0, "4": -1, "2": -1}
    sizes = {"vocab_size": 384, "max_position_embeddings": 2048, "eos_token_id": tokenizer.eos_token_id}
    model = make_model("qwen2", **sizes | config)
    with torch.no_grad():  # one dimension of the hidden state is nearly constant, and serves as a bias
        width = model.config.hidden_size
        model.model.embed_tokens.weight[:, 0] = 10 * width**0.5
        model.model.norm.weight[0] = 1
        model.lm_head.weight[:, 0] = -30 / width**0.5
        for token, logit in likely.items():
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(token), 0] = logit / width**0.5
    return save_model(folder, model, tokenizer)
