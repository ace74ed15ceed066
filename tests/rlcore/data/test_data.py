import random
import string

import pyarrow.parquet as pq
import pytest
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from rlcore.data import prompts
from rlcore.data.built_in.arithmetic import make_splits
from rlcore.data.files import find_files
from rlcore.data.order import row_at
from rlcore.data.prompts import PromptSet
from rlcore.data.records import make_row
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from rlcore.settings.schema.data import DataSettings
from tests.support.modeling.models import BOS, CHAT_TEMPLATE, make_tokenizer
from tests.support.settings import write_rows
from tests.support.shared import shared_data


def open_prompts(files, tokenizer=None, max_samples=-1, seed=None, **settings):
    settings = DataSettings(**settings)
    chat_tokenizer = ChatTokenizer(tokenizer or make_tokenizer(), settings)
    return PromptSet(find_files(map(str, files)), chat_tokenizer, settings, max_samples=max_samples, seed=seed)


@pytest.fixture
def load(tmp_path):
    def load(rows, tokenizer=None, **settings):
        return open_prompts([write_rows(tmp_path, rows)], tokenizer, **settings)

    return load


def plain(*texts):
    return [make_row("arithmetic", text, "1", chat=False) for text in texts]


def texts(loaded):
    tokenizer = make_tokenizer()
    return [tokenizer.decode(prompt.prompt_ids) for prompt in loaded]


def is_plain(value):
    if type(value) in (dict, list):
        return all(map(is_plain, value.values() if type(value) is dict else value))
    return type(value) in (str, int, float, bool, type(None))


@pytest.mark.parametrize(
    ("adds_bos", "template_has_bos", "chat"),
    [(True, True, True), (True, False, True), (True, False, False), (False, False, True), (False, False, False)],
)
def test_a_prompt_has_one_bos_if_the_tokenizer_adds_one(load, adds_bos, template_has_bos, chat):
    tokenizer = make_tokenizer(adds_bos, "{{ bos_token }}" * template_has_bos + CHAT_TEMPLATE)
    ids = load([make_row("x", "hi", "1", chat=chat)], tokenizer)[0].prompt_ids
    assert ids == [BOS] * adds_bos + make_tokenizer().encode("u:hi a:" if chat else "hi")


def test_without_a_chat_template_strings_load_and_messages_are_refused(load):
    tokenizer = make_tokenizer(chat_template=None)
    assert len(load(plain("hi"), tokenizer)) == 1
    with pytest.raises(UserError, match=r"(?s)no chat template.*plain strings"):
        load([make_row("x", "hi", "1")], tokenizer)


def test_a_system_prompt_goes_to_each_prompt_that_has_none(load):
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]
    loaded = load([*plain(own), make_row("x", "hi", "1")], system_prompt="new")
    assert (texts(loaded), loaded.own_system_prompts) == (["s:own u:hi a:", "s:new u:hi a:"], 1)
    assert texts(load(plain("hi"), system_prompt="new")) == ["s:new u:hi a:"]
    untemplated = load(plain("hi"), make_tokenizer(chat_template=None), system_prompt="new")
    assert (texts(untemplated), untemplated.plain_strings) == (["newhi"], 1)  # this tokenizer has no line end


def test_the_question_is_the_last_user_message(load):
    chat = [{"role": role, "content": str(n)} for n, role in enumerate(["user", "assistant", "user", "tool"])]
    assert (load(plain(chat))[0].question, load(plain("hi"))[0].question) == ("2", "hi")


THINKING = CHAT_TEMPLATE + "{% if enable_thinking is false %}<nothink{% endif %}"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "u:hi a:"),
        ({"enable_thinking": True}, "u:hi a:"),
        ({"enable_thinking": False}, "u:hi a:<nothink"),
        ({"add_generation_prompt": False}, "u:hi "),
        ({"chat_template": "{{ messages[0].content }}?"}, "hi?"),
    ],
)
def test_the_chat_template_gets_its_options(load, options, text):
    tokenizer = make_tokenizer(chat_template=THINKING)
    assert texts(load([make_row("x", "hi", "1")], tokenizer, apply_chat_template_kwargs=options)) == [text]


@pytest.mark.parametrize(("template", "is_used"), [(THINKING, True), (CHAT_TEMPLATE, False), (None, False)])
def test_an_option_that_the_template_ignores_is_found(template, is_used):
    settings = DataSettings(apply_chat_template_kwargs={"enable_thinking": False})
    unused = ChatTokenizer(make_tokenizer(chat_template=template), settings).unused_template_options()
    assert unused == ([] if is_used else ["enable_thinking"])


def test_a_prompt_that_the_template_refuses_is_named_however_late_it_comes(load, monkeypatch):
    monkeypatch.setattr(prompts, "ALWAYS_TOKENISED", 1)
    template = "{% if messages[0].role != 'user' %}{{ raise_exception('users first') }}{% endif %}" + CHAT_TEMPLATE
    rows = plain(*([{"role": role, "content": "hi"}] for role in ("user", "user", "system")))
    with pytest.raises(UserError, match=r"row 2 .* refused by the chat template: users first"):
        load(rows, make_tokenizer(chat_template=template))


def test_max_samples_takes_a_seeded_choice_or_the_first(load):
    def chosen(count, seed):
        return [int(text) for text in texts(load(plain(*map(str, range(100))), max_samples=count, seed=seed))]

    assert chosen(10, None) == list(range(10))
    assert chosen(10, None) != chosen(10, 0) == chosen(10, 0) != chosen(10, 1)
    assert len(set(chosen(90, 0))) == 90
    assert chosen(-1, 0) == chosen(101, 0) == list(range(100))


def test_max_samples_are_taken_before_overlong_prompts_are_dropped(load):
    rows = plain("1", "22222", "3", "44444")
    assert texts(load(rows, max_samples=1, max_prompt_length=4)) == ["1"]
    loaded = load(rows, max_samples=3, max_prompt_length=4, filter_overlong_prompts=True)
    assert (texts(loaded), loaded.dropped, loaded.rows_in_files) == (["1", "3"], 1, 4)


def test_an_overlong_prompt_is_refused_dropped_or_cut(load):
    rows = plain("0123", "0123456789")
    with pytest.raises(UserError, match=r"train.parquet, row 1 .* 10 tokens, and data.max_prompt_length is 4"):
        load(rows, max_prompt_length=4)
    kept = load(rows, max_prompt_length=4, filter_overlong_prompts=True)
    assert (len(kept), kept.dropped) == (1, 1)
    for side, text in {"left": "6789", "right": "0123", "middle": "0189"}.items():
        cut = load(rows, max_prompt_length=4, truncation=side)
        assert (make_tokenizer().decode(cut[1].prompt_ids), cut.truncated) == (text, 1)


@pytest.mark.parametrize(("side", "text"), [("left", "<s>6789"), ("right", "<s>0123"), ("middle", "<s>0789")])
def test_cutting_keeps_the_bos(load, side, text):
    tokenizer = make_tokenizer(adds_bos=True)
    for limit, kept in {5: text, 1: "<s>"}.items():
        cut = load(plain("0123456789"), tokenizer, max_prompt_length=limit, truncation=side)
        assert tokenizer.decode(cut[0].prompt_ids) == kept


@pytest.mark.parametrize("kind", [ByteLevelBPETokenizer, SentencePieceBPETokenizer])
@pytest.mark.parametrize("template", [None, CHAT_TEMPLATE, CHAT_TEMPLATE * 3], ids=["plain", "chat", "repeating"])
@pytest.mark.parametrize("seed", range(3))
def test_the_length_bound_drops_the_rows_that_tokenising_would(load, monkeypatch, kind, template, seed):
    monkeypatch.setattr(prompts, "ALWAYS_TOKENISED", 16)
    rng = random.Random(seed)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 9))) for _ in range(40)]
    oddities = ["", "\n\n", "1,250", "caf\u00e9", "\u6570\u5b66", "\U0001f600", "\\frac{1}{2}", "x" * 30]

    def text():
        return " ".join([rng.choice(words), *rng.choices(words * 4 + oddities, k=rng.randrange(25))])

    def chat():
        roles = rng.choice([["user"], ["system", "user"], ["user", "assistant", "user"]])
        return [{"role": role, "content": text()} for role in roles]

    backend = kind()
    backend.train_from_iterator([text() for _ in range(200)], vocab_size=500, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, chat_template=template)
    made = [chat() if template else text() for _ in range(300)]
    rendered = tokenizer.apply_chat_template(made, add_generation_prompt=True, tokenize=False) if template else made
    every = [backend.encode(prompt).ids for prompt in rendered]
    limit = sorted(map(len, every))[rng.randrange(100, 250)]

    loaded = load(plain(*made), tokenizer, max_prompt_length=limit, filter_overlong_prompts=True)
    assert [prompt.prompt_ids for prompt in loaded] == [ids for ids in every if len(ids) <= limit]
    assert loaded.dropped == sum(len(ids) > limit for ids in every) > 0


def test_later_rows_are_tokenised_at_loading_only_if_they_may_be_overlong(load, monkeypatch):
    monkeypatch.setattr(prompts, "ALWAYS_TOKENISED", 2)
    encode, seen = ChatTokenizer.encode, set()
    monkeypatch.setattr(
        ChatTokenizer, "encode", lambda self, rows: seen.update(r.place.row for r in rows) or encode(self, rows)
    )
    with pytest.raises(UserError, match=r"row 50 .* 21 tokens"):
        load(plain(*["short"] * 50, "x" * 21), max_prompt_length=20)
    assert seen == {0, 1, 50}


def test_files_of_different_shapes_load_together_as_plain_values(tmp_path):
    truths = {"a": "025", "b": {"numbers": [1, 2], "target": 3}, "c": ["9.6\n"], "d": 142.0}
    for name, truth in truths.items():
        row = make_row({"a": "sums", "b": "", "c": None, "d": "amc"}[name], "hi", truth, tags=[name])
        write_rows(tmp_path, [{key: row[key] for key in row if (name, key) != ("d", "extra_info")}] * 40, name)
    loaded = open_prompts([tmp_path])
    values = [[prompt.data_source, prompt.ground_truth, prompt.extra_info] for prompt in loaded]
    extras = [{"tags": ["a"]}, {"tags": ["b"]}, {"tags": ["c"]}, {}]
    kinds = zip(["sums", "b", "c", "amc"], truths.values(), extras, strict=True)
    assert values == [list(kind) for kind in kinds for _ in range(40)] and is_plain(values)
    assert loaded.data_sources == {"sums": 40, "b": 40, "c": 40, "amc": 40}

    write_rows(tmp_path, plain(*["hi"] * 300, None), "e")
    with pytest.raises(UserError, match=r"e.parquet, row 300 .* is empty"):
        open_prompts([tmp_path])


def test_files_as_verl_users_saved_them_load_together_as_plain_values(tmp_path):
    folder = shared_data("parquet")
    loaded = open_prompts([folder], max_prompt_length=8192)
    values = [[prompt.data_source, prompt.ground_truth, prompt.extra_info] for prompt in loaded]
    assert len(values) == 2856 and is_plain(values)
    assert values == [
        [row["data_source"] or file.stem, row["reward_model"]["ground_truth"], row.get("extra_info", {})]
        for file in sorted(folder.glob("*.parquet"))
        for row in pq.read_table(file).to_pylist()
    ]
    with pytest.raises(UserError, match=r"mine.parquet, row 1 .* is empty"):
        open_prompts([folder, write_rows(tmp_path, plain("hi", ""), "mine")])


def test_the_check_sees_every_row_chosen_or_not(tmp_path):
    seen, settings = [], DataSettings()
    PromptSet(
        [write_rows(tmp_path, plain("a", "b"))], ChatTokenizer(make_tokenizer(), settings), settings, seen.append, 1
    )
    assert [(row.place.row, row.prompt) for row in seen] == [(0, "a"), (1, "b")]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"prompts": "a", "data_source": "x"}], "no column 'prompt'. Did you mean prompts"),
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
    (tmp_path / "notes.txt").write_text("a,b\n1,2\n")
    for name, words in {"trian.parquet": "Did you mean .*train.parquet", "notes.txt": "as parquet"}.items():
        with pytest.raises(UserError, match=words):
            open_prompts([tmp_path / name])


def test_decoding_passes_over_ids_beyond_the_tokenizer():
    tokenizer = make_tokenizer()
    assert len(tokenizer) == 50
    assert (
        ChatTokenizer(tokenizer, DataSettings()).decode([*tokenizer.encode("x"), 60, BOS, *tokenizer.encode("y")])
        == "xy"
    )


def test_each_epoch_is_a_new_seeded_order_without_its_short_batch():
    def epoch(number, seed):
        return [row_at(12 * number + place, 14, 4, seed) for place in range(12)]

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
