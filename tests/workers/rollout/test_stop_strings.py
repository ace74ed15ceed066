"""The stop matcher against decoding every start of the response in full, and what surrounds it."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rlcore.data.responses import ResponseReader
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from rlcore.settings.schema.data import DataSettings
from rlcore.settings.schema.roles import ModelSettings
from rlcore.types import SamplingParams
from tests.support.engines import byte_tokenizer, up_to_a_stop_string
from tests.support.episodes import single_turn
from tests.support.modeling.models import make_tokenizer
from tests.support.settings import settings_of
from trainer.rollout.spec import training_spec, validation_spec
from workers.rollout.stop_strings import StopMatchers

SPACE = "\u2581"


def sentencepiece_tokenizer():
    """As Llama 2's: the text's first space is dropped, and a rare character is one token for each byte."""
    pieces = ["<s>", SPACE, f"{SPACE}a", f"{SPACE}b", "a", "b", ".", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def any_bytes(rng):
    return rng.choices(range(128), k=30)


def whole_characters(rng):
    units = [[token] for token in range(7)] + [[7 + byte for byte in each.encode()] for each in "\n\u20ac\U0001f600"]
    return [token for unit in rng.choices(units, k=20) for token in unit]


def matchers_of(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return StopMatchers(ModelSettings(path="no/such/model", tokenizer_path=str(folder)))


@pytest.mark.parametrize(("make", "draw"), [(byte_tokenizer, any_bytes), (sentencepiece_tokenizer, whole_characters)])
def test_the_match_is_at_the_first_token_whose_whole_text_has_the_string(tmp_path, make, draw):
    tokenizer, rng = make(), random.Random(0)
    matchers, matches = matchers_of(tokenizer, tmp_path), 0
    for _ in range(400):
        tokens = draw(rng)
        text = tokenizer.decode([token for token in rng.choice([tokens, draw(rng)]) if token < len(tokenizer)])
        start = rng.randrange(len(text))
        stop = (text[start : start + rng.randint(1, 9)], "never")
        matcher = matchers.for_request(SamplingParams(99, stop=stop))
        cut = rng.randrange(len(tokens))
        matcher.read(tokens[:cut])
        found = tokens[: matcher.length] if matcher.read(tokens[cut:]) else None
        assert found == up_to_a_stop_string(tokenizer, tokens, stop), stop
        matches += bool(found)
    assert 200 < matches < 400


def test_a_string_is_found_in_a_long_run_of_tokens_that_all_end_inside_a_character(tmp_path):
    tokenizer = byte_tokenizer()
    half, other_half, letter_and_half = 4, 5, 13
    tokens = [*[half] * 50, other_half, letter_and_half]
    assert tokenizer.decode(tokens).endswith("\ufffd\u00e9a\ufffd")
    matchers = matchers_of(tokenizer, tmp_path)
    matcher = matchers.for_request(SamplingParams(99, stop=("\u00e9a",)))
    assert matcher.read([*tokens, half]) and matcher.length == len(tokens)


def test_the_tokenizer_is_opened_only_for_stop_strings(tmp_path):
    matchers = StopMatchers(ModelSettings(path=str(tmp_path)))
    assert matchers.for_request(SamplingParams(1)) is None
    with pytest.raises(UserError, match="Cannot open"):
        matchers.for_request(SamplingParams(1, stop=("a",)))


@pytest.mark.parametrize("stop", [("",), ("a" * 1001,), ("a",) * 65, (7,)])
def test_bad_stop_strings_are_refused_before_they_reach_an_engine(stop):
    with pytest.raises(UserError, match=r"^stop has .* Give"):
        SamplingParams(1, stop=stop)


def test_the_setting_reaches_training_and_validation():
    settings = settings_of("rollout.stop=[ab,c]")
    for spec in (training_spec, validation_spec):
        assert spec(settings, frozenset(), rollout_function=None).sampling.stop == ("ab", "c")


def test_a_reward_reads_the_token_that_completes_a_stop_string_and_not_a_stop_token():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["</answer>"])
    stop_ids = frozenset(tokenizer.convert_tokens_to_ids(["#", "</answer>"]))
    reader = ResponseReader(ChatTokenizer(tokenizer, DataSettings()), stop_ids)
    read = [reader.read(single_turn(token_ids=tokenizer.encode(text))) for text in ("12.", "12#", "12</answer>")]
    assert [response.text for response in read] == ["12.", "12", "12</answer>"]
    assert not any(response.cut_off for response in read)
