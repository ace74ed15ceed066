import pytest

from rlcore.data.arithmetic import make_splits
from rlcore.data.order import rows_of_step
from rlcore.data.prompts import PromptSet
from rlcore.data.rows import make_row
from rlcore.data.tokenize import Codec
from rlcore.errors import UserError
from rlcore.settings.schema import DataSettings
from tests.support.models import BOS, CHAT_TEMPLATE, make_tokenizer
from tests.support.settings import write_rows


@pytest.fixture
def load(tmp_path):
    def load(rows, tokenizer=None, **settings):
        return PromptSet([write_rows(tmp_path, rows)], Codec(tokenizer or make_tokenizer()), DataSettings(**settings))

    return load


def plain(*texts):
    return [make_row("arithmetic", text, "1", chat=False) for text in texts]


@pytest.mark.parametrize(
    ("adds_bos", "template_has_bos", "chat"),
    [(True, True, True), (True, False, True), (True, False, False), (False, False, True), (False, False, False)],
)
def test_a_prompt_has_one_bos_if_the_tokenizer_adds_one(load, adds_bos, template_has_bos, chat):
    tokenizer = make_tokenizer(adds_bos, "{{ bos_token }}" * template_has_bos + CHAT_TEMPLATE)
    ids = load([make_row("x", "hi", "1", chat=chat)], tokenizer)[0].token_ids
    assert ids == [BOS] * adds_bos + make_tokenizer().encode("u:hi a:" if chat else "hi")


def test_without_a_chat_template_strings_load_and_messages_are_refused(load):
    tokenizer = make_tokenizer(chat_template=None)
    assert len(load(plain("hi"), tokenizer)) == 1
    with pytest.raises(UserError, match=r"no chat template.*plain strings"):
        load([make_row("x", "hi", "1")], tokenizer)


def test_an_overlong_prompt_is_refused_dropped_or_cut(load):
    rows = plain("0123", "0123456789")
    with pytest.raises(UserError, match=r"train.parquet, row 1 .* 10 tokens, and data.max_prompt_length is 4"):
        load(rows, max_prompt_length=4)
    kept = load(rows, max_prompt_length=4, filter_overlong_prompts=True)
    assert (len(kept), kept.dropped) == (1, 1)
    for side, text in {"left": "6789", "right": "0123", "middle": "0189"}.items():
        cut = load(rows, max_prompt_length=4, truncation=side)
        assert (make_tokenizer().decode(cut[1].token_ids), cut.truncated) == (text, 1)


def test_cutting_from_the_left_keeps_the_bos(load):
    tokenizer = make_tokenizer(adds_bos=True)
    cut = load(plain("0123456789"), tokenizer, max_prompt_length=4, truncation="left")
    assert tokenizer.decode(cut[0].token_ids) == "<s>789"


def test_the_reward_gets_plain_values(load):
    rows = [{"prompt": "1", "data_source": None, "reward_model": {"ground_truth": {"numbers": [1, 2]}}}]
    prompt = load(rows)[0]
    assert (prompt.data_source, prompt.ground_truth, prompt.extra_info) == ("", {"numbers": [1, 2]}, {})


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"prompts": "a", "data_source": "x"}], "no column 'prompt'. Did you mean prompts"),
        ([{"prompt": "a", "reward_model": {"ground_truth": "1"}}], "no column 'data_source'"),
        ([{"prompt": "a", "data_source": "x"}], "no column 'reward_model'"),
        ([{"prompt": "a", "data_source": "x", "reward_model": "1"}], "must hold records"),
        (plain("a", None), "row 1 .* is empty"),
        (plain("a", "!"), "row 1 .* has no tokens"),
        (plain('[{"role": "user", "content": "hi"}]'), "row 0 .* saved as text"),
        (plain(5), "row 0 .* must be a string"),
        (plain([{"role": "user"}]), "row 0 .* must be a string"),
        (plain("a" * 10_000_001), "over 10,000,000 characters"),
    ],
)
def test_bad_data_is_named(load, rows, words):
    with pytest.raises(UserError, match=words):
        load(rows)


def test_a_missing_or_foreign_file_is_named(tmp_path):
    write_rows(tmp_path, plain("a"))
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    for name, words in {"trian.parquet": "Did you mean .*train.parquet", "notes.csv": "as parquet"}.items():
        with pytest.raises(UserError, match=words):
            PromptSet([str(tmp_path / name)], Codec(make_tokenizer()), DataSettings())


def test_decoding_passes_over_ids_beyond_the_tokenizer():
    tokenizer = make_tokenizer()
    assert len(tokenizer) == 50
    assert Codec(tokenizer).decode([*tokenizer.encode("x"), 60, BOS, *tokenizer.encode("y")]) == "xy"


def test_each_epoch_is_a_new_seeded_order_without_its_short_batch():
    def epoch(number, seed):
        return [row for step in range(3) for row in rows_of_step(3 * number + step + 1, 14, 4, seed)]

    assert epoch(0, None) == epoch(1, None) == list(range(12))
    assert len(set(epoch(0, 5))) == 12
    assert epoch(1, 5) != epoch(0, 5) == epoch(0, 5) != epoch(0, 6)


def test_arithmetic_is_right_and_holds_its_test_questions_out():
    splits = {
        split: [(row["prompt"][0]["content"].split(". ")[0].split()[1:], row["reward_model"]) for row in rows]
        for split, rows in make_splits().items()
    }
    for (a, sign, b), answer in splits["train"] + splits["test"]:
        assert int(answer["ground_truth"]) == int(a) + int(f"{sign}{b}")
    train, test = ({tuple(sorted(terms)) for terms, _ in splits[split]} for split in ("train", "test"))
    assert len(test) == 128 and not train & test
