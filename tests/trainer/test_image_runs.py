"""Whole runs on images: training, supervised fine-tuning, evaluation and generation."""

import base64
import hashlib
import io
import json
import re

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import trainer.evaluation.validator
from rlcore.data.records import make_row
from rlcore.errors import UserError
from tests.data_prep.files import save
from tests.support.checkpoints import assert_same_run, figures
from tests.support.engines import SIZES, on
from tests.support.modeling.image_models import data_url, picture, plain_prompt, save_image_model
from tests.support.modeling.models import open_plain
from tests.support.modeling.vision_models import IMAGE, TILED_ARCHITECTURES, VIDEO, is_text, stored_tensors
from tests.support.settings import write_rows
from tests.trainer.evaluation.conftest import NOISY, commands  # noqa: F401
from tests.trainer.sft.conftest import fine_tune  # noqa: F401
from tests.trainer.test_engines import run_on  # noqa: F401
from tests.trainer.update.test_distillation_runs import taught_by
from trainer.evaluation.output import read_lines
from trainer.export import export_checkpoint, open_checkpoint
from trainer.report.page import write_report
from trainer.report.record import read_run

pytestmark = pytest.mark.slow

FILES = [[picture(0)], [picture(1)], [], [picture(2, 400, 300), picture(3, 8, 20)]]
ROWS = [make_row("arithmetic", "<image>" * len(files) + "n=", "1") | {"images": files} for files in FILES]
LENGTHS = ["data.max_prompt_length=64", "data.max_response_length=6"]
SEES_IMAGES = """
def compute_score(completions, **columns):
    return [float(sum(image.width for image in images)) for images in columns["images"]]
"""


def plain_logprobs(path, files, response_ids, banned=(IMAGE, VIDEO)):
    prompt = plain_prompt(path, f"u:{'<image>' * len(files)}n= a:", files)
    logits = open_plain(path)(**prompt.forward_arguments(response_ids)).logits[0, len(prompt.ids) - 1 : -1].detach()
    logits[:, list(banned)] = -torch.inf
    return logits.log_softmax(-1)[range(len(response_ids)), response_ids].tolist()


def assert_sampled_with_their_images(lines, path, banned=(IMAGE, VIDEO)):
    assert {line["index"] for line in lines} == set(range(len(FILES)))
    for line in lines:
        files = FILES[line["index"]]
        assert [each["sha256"] for each in line.get("images", [])] == [hashlib.sha256(f).hexdigest() for f in files]
        assert line["logprobs"] == pytest.approx(plain_logprobs(path, files, line["response_ids"], banned), abs=1e-3)


def test_a_run_samples_on_its_images_resumes_exactly_and_stores_none(run, tmp_path):
    model = save_image_model(tmp_path / "model", "qwen2_5_vl")
    settings = [f"model.path={model}", *LENGTHS, "data.train_batch_size=4", "rollout.n=2", "actor.optim.lr=0.01"]
    settings += [f"data.val_files={write_rows(tmp_path, ROWS, 'test')}", "trainer.test_freq=1", "trainer.save_freq=1"]
    settings += ["algorithm.adv_estimator=remax"]
    unbroken = run(*settings, "trainer.total_training_steps=2", rows=ROWS, name="unbroken")
    assert_sampled_with_their_images(list(read_lines(unbroken / "rollouts/1.jsonl")), model)
    before, after = stored_tensors(model), stored_tensors(unbroken / "final")
    assert not all(torch.equal(before[name], after[name]) for name in before if not is_text(name))

    run(*settings, rows=ROWS)
    longer = [*settings, "trainer.total_training_steps=2"]
    with pytest.raises(UserError, match="freeze_vision_tower=False"):
        run(*longer, "actor.freeze_vision_tower=true", rows=ROWS)
    with pytest.raises(UserError, match="other data"):
        run(*longer, rows=[ROWS[1], *ROWS[1:]])
    assert_same_run(run(*longer, rows=ROWS), unbroken)

    pieces = [piece for files in FILES for file in files for piece in (file[60:90], base64.b64encode(file[60:90]))]
    stored = [path.read_bytes() for path in unbroken.rglob("*") if path.is_file()]
    assert not any(piece in content for piece in pieces for content in stored)
    write_report([read_run(unbroken)], tmp_path / "report.html")
    shown = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', (tmp_path / "report.html").read_text())
    sizes = [Image.open(io.BytesIO(base64.b64decode(text))).size for text in shown]
    assert sizes == [(12, 8), (12, 8), (192, 144), (8, 20)]


@pytest.mark.parametrize(
    ("architecture", "setting", "rows", "trains_tower"),
    [
        ("idefics3", "rollout.top_p=0.8", ROWS, True),
        ("qwen2_5_vl", "actor.freeze_vision_tower=true", ROWS, False),
        ("qwen3_vl", "model.lora_rank=4", ROWS, False),
        ("qwen3_5", "data.train_batch_size=3", None, False),  # it is trained on text
    ],
)
def test_a_checkpoint_is_a_model_for_images(run, commands, tmp_path, architecture, setting, rows, trains_tower):  # noqa: F811
    model = save_image_model(tmp_path / "model", architecture)
    settings = ["data.max_prompt_length=128", "data.max_response_length=6", "data.train_batch_size=4", "rollout.n=2"]
    folder = run(f"model.path={model}", *settings, setting, "actor.optim.lr=0.01", "trainer.save_freq=1", rows=rows)
    checkpoint, export = folder / "global_step_1", tmp_path / "export"
    export_checkpoint(open_checkpoint(checkpoint), export)
    before, after = stored_tensors(model), stored_tensors(export)
    assert before.keys() == after.keys()
    assert trains_tower == any(not torch.equal(before[name], after[name]) for name in before if not is_text(name))

    banned = (IMAGE,) if architecture in TILED_ARCHITECTURES else (IMAGE, VIDEO)
    commands.evaluate(checkpoint, write_rows(tmp_path, ROWS, "pictures"), NOISY)
    assert_sampled_with_their_images(list(read_lines(tmp_path / "out/samples.jsonl")), export, banned)
    second = run(f"model.path={checkpoint}", *settings, rows=ROWS, name="second")
    assert_sampled_with_their_images(list(read_lines(second / "rollouts/1.jsonl")), export, banned)


def test_a_resume_refuses_a_starting_model_with_another_tower(run, tmp_path):
    model = save_image_model(tmp_path / "model", "qwen3_vl")
    settings = [f"model.path={model}", *LENGTHS, "trainer.save_freq=1", "actor.freeze_vision_tower=true"]
    run(*settings, rows=ROWS)
    run(*settings, rows=ROWS)
    assert not run.calls  # it has finished, and the driver's fingerprints are those that the workers gave
    changed = {name: tensor if is_text(name) else tensor + 1 for name, tensor in stored_tensors(model).items()}
    save_file(changed, tmp_path / "changed.safetensors", metadata={"format": "pt"})
    (tmp_path / "changed.safetensors").replace(tmp_path / "model/model.safetensors")
    for steps in (1, 2):
        with pytest.raises(UserError, match="another vision tower"):
            run(*settings, f"trainer.total_training_steps={steps}", rows=ROWS)


def test_a_validation_in_parts_equals_a_whole_one_and_its_teacher_sees_the_images(run, tmp_path, monkeypatch):
    model, teacher = (save_image_model(tmp_path / name, name) for name in ("qwen3_vl", "qwen3_5"))
    settings = [f"model.path={model}", *LENGTHS, *taught_by(teacher), "trainer.test_freq=1"]
    settings += [f"data.val_files={write_rows(tmp_path, ROWS, 'test')}"]
    whole = figures(run(*settings, rows=ROWS, name="whole"))
    limits = {"_IMAGE_BYTES_AT_ONCE": 1, "_FEWEST_PROMPTS_AT_ONCE": 2, "_PROMPTS_THAT_KEEP_FILES": 1}
    for name, value in limits.items():
        monkeypatch.setattr(trainer.evaluation.validator, name, value)
    assert whole[0]["val/distillation_kl"] > 0
    assert figures(run(*settings, rows=ROWS))[0] == pytest.approx(whole[0], abs=1e-4)


def test_sft_starts_from_the_plain_models_loss_and_lowers_it(fine_tune, tmp_path):  # noqa: F811
    model = save_image_model(tmp_path / "model", "idefics3")
    rows = [
        {"prompt": row["prompt"], "completion": str(number), "images": list(map(data_url, row["images"]))}
        for number, row in enumerate(ROWS)
    ]
    first, *_, last = figures(fine_tune(f"model.path={model}", "trainer.total_epochs=3", rows=rows))
    digit_0, eos = 29, 2
    want = [p for n, files in enumerate(FILES) for p in plain_logprobs(model, files, [digit_0 + n, eos], banned=())]
    assert first["train/loss"] == pytest.approx(-sum(want) / len(want), abs=1e-4)
    assert last["train/loss"] < first["train/loss"]


def test_evaluation_generation_and_grading_again(commands, tmp_path):  # noqa: F811
    model = save_image_model(tmp_path / "model", "qwen3_vl")
    (tmp_path / "data").mkdir()
    names = [[f"{row}-{number}.png" for number in range(len(files))] for row, files in enumerate(FILES)]
    for name, file in zip(sum(names, []), sum(FILES, []), strict=True):  # noqa: RUF017
        (tmp_path / "data" / name).write_bytes(file)
    data = save(tmp_path / "data/rows.jsonl", [row | {"images": own} for row, own in zip(ROWS, names, strict=True)])
    (tmp_path / "sees.py").write_text(SEES_IMAGES)
    sees, settings = "custom_reward_function.path=sees.py", [*LENGTHS, "rollout.dtype=float32"]

    commands.evaluate(model, data, *settings, sees)
    lines = list(read_lines(tmp_path / "out/samples.jsonl"))
    assert_sampled_with_their_images(lines, model)
    assert [line["score"] for line in lines] == [12, 12, 0, 408]
    commands.evaluate("--responses", "out", NOISY, output="again", workers=0)
    assert [line.get("images") for line in read_lines(tmp_path / "again/samples.jsonl")] == [
        line.get("images") for line in lines
    ]
    with pytest.raises(UserError, match="column 'images', which are not saved"):
        commands.evaluate("--responses", "out", sees, output="lost", workers=0)

    generated = commands.generate(model, data, *settings, "rollout.val_kwargs.temperature=0")
    assert [json.loads(text)["responses"] for text in generated.read_text().splitlines()] == [
        [line["output"]] for line in lines
    ]
    commands.evaluate("--responses", generated, sees, output="generated", workers=0)
    assert [line["score"] for line in read_lines(tmp_path / "generated/samples.jsonl")] == [12, 12, 0, 408]


@pytest.mark.parametrize("engine", [on("vllm")])
def test_vllm_and_the_trainer_agree_while_the_tower_is_trained(run_on, tmp_path, engine):  # noqa: F811
    model = save_image_model(tmp_path / "model", "qwen2_5_vl", **SIZES)
    settings = [f"model.path={model}", *LENGTHS, "data.train_batch_size=4", "rollout.n=2", "rollout.temperature=1"]
    folder = run_on(engine, *settings, "actor.entropy_coeff=0.1", "trainer.total_training_steps=3", rows=ROWS)
    assert_sampled_with_their_images(list(read_lines(folder / "rollouts/1.jsonl")), model)
    gaps = [line["training/rollout_logprobs_diff_mean"] for line in read_lines(folder / "metrics.jsonl")]
    assert len(gaps) == 3 and max(gaps) < 1e-3
    before, after = stored_tensors(model), stored_tensors(folder / "final")
    assert not all(torch.equal(before[name], after[name]) for name in before if not is_text(name))
