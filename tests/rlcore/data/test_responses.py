"""What a reward is given for an engine's token ids."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlcore.data.responses import ResponseReader
from rlcore.data.tokenize import ChatTokenizer
from rlcore.rewards.scorer import Scorer
from rlcore.settings.schema.data import DataSettings
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Task
from tests.support.episodes import single_turn

TAGS = ["<think>", "</think>", "<answer>", "</answer>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"]
QUESTION = "<|im_start|>user\nWhat is 2 + 3?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(params=["special", "added", "spelled out"])
def tokenizer(request):
    """One token a byte. The tags are special tokens, ordinary added tokens, or several bytes each."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<pad>")
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    if request.param != "spelled out":
        tokenizer.add_tokens(TAGS, special_tokens=request.param == "special")
    return tokenizer


def read(tokenizer, prompt, text, more_ids=()):
    task = Task(tokenizer.encode(prompt), "lighteval/MATH", "5", {})
    episode = single_turn(task=task, token_ids=[*more_ids, *tokenizer.encode(text)])
    return ResponseReader(ChatTokenizer(tokenizer, DataSettings())).read(episode)


def parts(response):
    settings = RewardSettings(weights={"accuracy": 1, "format": 1, "tag": 1})
    (grade,) = Scorer(CustomRewardSettings(), settings).grade([response])
    return [grade.parts[name] for name in ("accuracy", "format", "tag")]


def test_tags_reach_the_reward_and_other_special_tokens_do_not(tokenizer):
    text = "<think> caf\u00e9 </think>[TOOL_CALLS]<tool_call>f</tool_call> <answer>5</answer>"
    assert read(tokenizer, QUESTION, f"<pad>{text}<|im_start|><|im_end|>", more_ids=[9999]).text == text


@pytest.mark.parametrize("tokenizer", ["special", "added"], indirect=True)
def test_a_tag_that_is_the_stop_token_stays(tokenizer):
    assert read(tokenizer, QUESTION, "<answer>5</answer>").text == "<answer>5</answer>"


@pytest.mark.parametrize(
    ("prompt", "starts_in_thinking"),
    [
        (QUESTION, False),
        (QUESTION + "<think>\n", True),
        (QUESTION + "<think>\nOkay, so", True),
        (QUESTION + "<think>\n\n</think>\n\n", False),
        (QUESTION + "<think>\nIt is easy.<answer>", False),
        (QUESTION.replace("?", "? Begin with <think>"), False),
        (QUESTION + "<think>\nUnfinished<|im_end|>\n" + QUESTION, False),
        ("Use <think> </think> tags.\nUser: 2 + 3?\nAssistant: Let me solve this.\n<think>", True),
        ("Begin with a <think> tag.\nUser: 2 + 3?\nAssistant:", False),
    ],
)
def test_whether_the_prompt_opens_the_thinking(tokenizer, prompt, starts_in_thinking):
    assert read(tokenizer, prompt, "a<|im_end|>").starts_in_thinking == starts_in_thinking


@pytest.mark.parametrize(("in_prompt", "in_response"), [("<think>\n", ""), ("", "<think>\n")])
def test_a_well_formed_answer_earns_the_layout_rewards_whoever_opens_the_thinking(tokenizer, in_prompt, in_response):
    prompt = QUESTION + in_prompt
    assert parts(read(tokenizer, prompt, in_response + "2 + 3\n</think>\n<answer>5</answer><|im_end|>")) == [1, 1, 1]
    assert parts(read(tokenizer, prompt, in_response + "\\boxed{5}<|im_end|>")) == [0, 0, 0.25]
