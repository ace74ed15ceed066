import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from rlcore.errors import UserError
from tests.support.modeling.models import PAD, make_tokenizer, save_model
from tests.support.settings import sums, write_rows
from tests.support.workers import read_lines, samples

TEMPLATE = "<s>{% for m in messages %}{{ m.role }}={{ m.content }}</s>{% endfor %}"


@pytest.fixture
def judge(tmp_path, model_path):
    """Saves a classifier. Returns the settings that use it, and a plain function that scores a sample."""

    def judge(kind="decoder", limit=None):
        torch.manual_seed(1)
        if kind == "encoder":
            sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
            config = BertConfig(vocab_size=64, num_labels=2, initializer_range=0.5, **sizes)
            model = AutoModelForSequenceClassification.from_config(config).eval()
        else:
            padding = None if kind == "no padding" else PAD
            model = AutoModelForSequenceClassification.from_pretrained(model_path(), num_labels=1)
            model.config.pad_token_id = padding
        tokenizer = make_tokenizer(adds_bos=True, chat_template=None if kind == "encoder" else TEMPLATE)
        path = save_model(tmp_path / "judge", model, tokenizer)

        def score(sample):
            question = sample["input"].removeprefix("u:").removesuffix(" a:")
            text = f"<s>user={question}</s>assistant={sample['output']}</s>"
            ids = tokenizer.encode(
                f"<s>{question}\n{sample['output']}" if kind == "encoder" else text, add_special_tokens=False
            )
            return model(torch.tensor([ids[-(limit or 999) :]])).logits[0, -1].item()

        options = f"enable: true, model_path: {path}, dtype: float32, forward_max_token_len_per_gpu: 100"
        return [f"reward.reward_model={{{options}}}", f"reward_model.max_length={limit or 'null'}"], score

    return judge


@pytest.mark.parametrize(
    ("kind", "limit"), [("decoder", None), ("decoder", 20), ("no padding", None), ("encoder", None)]
)
def test_a_reward_model_alone_needs_no_function(run, judge, kind, limit):
    settings, score = judge(kind, limit)
    rows = [row | {"data_source": "chat"} for row in sums(6, chat=True)]
    folder = run(*settings, "custom_reward_function.path=null", rows=rows, workers=2)
    dump = samples(folder)
    assert [sample["score"] for sample in dump] == pytest.approx(list(map(score, dump)), abs=1e-5)
    assert len({sample["score"] for sample in dump}) > 6
    assert any(sample["reward_model_truncated"] for sample in dump) == bool(limit)


def test_it_is_summed_with_a_function_in_validation_too(run, judge, tmp_path):
    settings, score = judge()
    run(
        *settings,
        "reward.weights={reward_model: 0.5, accuracy: 2}",
        "trainer.val_only=true",
        f"data.val_files={write_rows(tmp_path, sums(3, chat=True), 'test')}",
        f"trainer.validation_data_dir={tmp_path}/answers",
        reward="def compute_score(ground_truth, **_): return int(ground_truth)",
    )
    answers = read_lines(tmp_path / "answers/0.jsonl")
    want = [0.5 * score(answer) + 2 * number for number, answer in enumerate(answers)]
    assert [answer["score"] for answer in answers] == pytest.approx(want, abs=1e-5) and len(want) == 3


def test_a_language_model_is_no_reward_model(run, model_path):
    with pytest.raises(UserError, match="must be a sequence classifier"):
        run("reward_model.enable=true", f"reward_model.model.path={model_path()}")


def test_it_is_added_to_an_agents_score_and_does_not_rescue_a_failed_episode(run, judge, tmp_path):
    settings, score = judge()
    (tmp_path / "agent.py").write_text(
        "async def run(task, client):\n"
        "    await client.chat(task['prompt'], max_tokens=4)\n"
        "    return 10 / int(task['ground_truth'])\n"
    )
    folder = run(*settings, f"rollout.agent.path={tmp_path}/agent.py", "data.shuffle=false", rows=sums(3, chat=True))
    for sample in samples(folder):
        if int(sample["gts"]):
            answer = sample | {"output": sample["messages"][-1]["content"]}
            assert sample["score"] == pytest.approx(10 / int(sample["gts"]) + score(answer), abs=1e-5)
        else:
            assert "ZeroDivisionError" in sample["grader_error"] and sample["score"] == 0
