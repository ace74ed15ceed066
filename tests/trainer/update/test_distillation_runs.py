"""Whole runs with a teacher, and what is refused before one starts."""

import json
import sys
from statistics import fmean

import pytest
import torch
from torch.distributed.tensor import DTensor

from data_prep import gsm8k
from rlcore.errors import UserError
from tests.support.checkpoints import assert_same_run, figures
from tests.support.inputs import inputs_of
from tests.support.modeling import plain
from tests.support.modeling.models import EOS, make_model, make_tokenizer, open_plain, save_model, scripted_model
from tests.support.modeling.shapes import save_config
from tests.support.settings import settings_of, sums, write_rows
from tests.support.shared import shared_data
from tests.support.workers import ReusableWorker, read_lines, samples
from tests.trainer.checkpoints.test_checkpoints import as_if_killed_after
from tests.trainer.setup.test_launches import arguments, dry_run
from trainer.estimation.estimate import estimate
from trainer.estimation.gpus import find_gpu
from trainer.estimation.report import to_json, to_text

TEACHERS, LOSS = "distillation.teacher_models", "distillation.distillation_loss"
ALONE = [f"{LOSS}.use_task_rewards=false", f"{LOSS}.loss_mode=forward_kl_topk"]
KL = "val/distillation_kl"
VERL_LAUNCH = "launches/verl_examples/on_policy_distillation_trainer_qwen3_8b_fsdp.args"


def taught_by(path, name="teacher_model"):
    return ["distillation.enabled=true", f"{TEACHERS}.{name}.model_path={path}"]


@pytest.fixture
def teacher(model_path):
    return model_path("qwen2", seed=1)


@pytest.fixture
def held_out(tmp_path):
    return [f"data.val_files={write_rows(tmp_path, sums(3), 'test')}", "trainer.test_freq=2"]


@torch.no_grad()
def plain_kl(teacher, student, answers):
    """KL(teacher || student) over the whole vocabulary, as a mean over the tokens of `answers`."""
    models, values = (open_plain(teacher), open_plain(student)), []
    for answer in answers:
        theirs, ours = (plain.log_distribution(each, answer["prompt_ids"], answer["response_ids"]) for each in models)
        values += (theirs.exp() * (theirs - ours)).sum(1).tolist()
    return fmean(values)


def teacher_shards(worker):
    parameters = list(worker.models.sharded["teacher"].model.parameters())
    assert all(isinstance(each, DTensor) and not each.requires_grad for each in parameters)
    return sum(each.to_local().numel() for each in parameters) / sum(each.numel() for each in parameters)


@pytest.mark.slow
def test_a_sharded_teacher_lowers_the_held_out_kl_and_a_resume_is_the_unbroken_run(run, teacher, held_out, group_of):
    settings = [*taught_by(teacher), *ALONE, f"{LOSS}.topk=100", *held_out, "actor.optim.lr=0.01"]
    settings += ["trainer.total_training_steps=4", "trainer.save_freq=2", "trainer.validation_data_dir=null"]
    unbroken = run(*settings, workers=2)
    assert group_of(2).call(ReusableWorker.run, teacher_shards) == [0.5, 0.5]
    first, *_, last = read_lines(unbroken / "metrics.jsonl")
    assert last[KL] < 0.8 * first[KL] and "timing_s/teacher" in last and "critic/advantages/mean" not in last
    assert not any("teacher" in path.name for path in unbroken.glob("global_step_4/**/*"))
    assert_same_run(run(*settings, workers=2, name=as_if_killed_after(unbroken, 2, "resumed")), unbroken)


@pytest.mark.slow
def test_rows_need_no_reward_and_best_then_has_the_lowest_kl(run, teacher, tmp_path):
    rows = [{"prompt": row["prompt"]} for row in sums(6)]
    settings = [f"data.val_files={write_rows(tmp_path, rows[:3], 'test')}", "trainer.test_freq=1"]
    settings += [f"trainer.validation_data_dir={tmp_path}/answers", "custom_reward_function.path=null"]
    folder = run(*taught_by(teacher), *ALONE, f"{LOSS}.topk=64", *settings, "actor.optim.lr=0.01", rows=rows)
    kls = [line[KL] for line in read_lines(folder / "metrics.jsonl")]
    assert kls[1] == pytest.approx(plain_kl(teacher, folder / "final", read_lines(tmp_path / "answers/1.jsonl")), 1e-3)
    score = json.loads((folder / "best/score.json").read_text())
    assert (score["measure"], score["step"]) == ("KL", kls.index(min(kls)))
    assert "Held-out KL from the teacher" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_a_run_folder_and_a_checkpoint_teach_as_their_model_does(run, model_path):
    source = run("actor.optim.lr=0.02", "trainer.save_freq=1", name="source")
    loss = [*ALONE, f"{LOSS}.topk=64"]
    for name, path in {"folder": source, "checkpoint": source / "global_step_1"}.items():
        folder = run(*taught_by(path), *loss, name=name)
        want = plain_kl(source / "final", model_path(), samples(folder))
        assert want > 0.01 and figures(folder)[0]["distillation/loss"] == pytest.approx(want, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [["loss_mode=k1", "use_policy_gradient=true"], ["loss_mode=forward_kl_topk"]])
def test_a_student_learns_to_stop_where_a_teacher_with_another_stop_token_does(run, tmp_path, loss):
    path = scripted_model(tmp_path / "teacher", dict.fromkeys(range(64), 7))
    (tmp_path / "teacher/generation_config.json").write_text('{"eos_token_id": 7}')
    settings = [f"{LOSS}.{setting}" for setting in ["use_task_rewards=false", *loss]]
    folder = run(*taught_by(path), *settings, "actor.optim.lr=0.02", "trainer.total_training_steps=25", "rollout.n=16")
    assert fmean(len(sample["response_ids"]) for sample in samples(folder, 1)) > 8
    assert fmean(sample["response_ids"] == [EOS] for sample in samples(folder, 25)) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        "pipeline.max_lag=1",
        "pipeline.partial_rollouts=true",
        f"model.lora_rank=4 actor.use_kl_loss=true {TEACHERS}.teacher_model.param_offload=true",
        "algorithm.adv_estimator=gae critic.model.path=TEACHER actor.ppo_mini_batch_size=1",
        "actor.fsdp_config.dtype=bfloat16 rollout.dtype=bfloat16 model.fp32_output_layer=true",
    ],
)
def test_distillation_lowers_the_kl_beside_other_features(run, teacher, held_out, group_of, more):
    settings = [f"{LOSS}.loss_mode=forward_kl_topk", f"{LOSS}.distillation_loss_coef=10", "actor.optim.lr=0.01"]
    settings += ["trainer.total_training_steps=6", *more.replace("=TEACHER", f"={teacher}").split()]
    engines = [group_of(1, number=1)] if "max_lag" in more else []
    first, *_, last = read_lines(run(*taught_by(teacher), *held_out, *settings, engines=engines) / "metrics.jsonl")
    assert last[KL] < 0.9 * first[KL] and "critic/advantages/mean" in last


@pytest.mark.slow
def test_a_column_chooses_each_rows_teacher_and_a_change_to_it_is_noticed(run, teacher, model_path):
    """The other teacher is the student itself, whose rows add nothing to the first step's loss."""
    settings = [*taught_by(teacher, "a"), *taught_by(model_path(), "b"), f"{TEACHERS}.a.key=1", f"{TEACHERS}.b.key=2"]
    settings += [*ALONE, f"{LOSS}.topk=64", "distillation.teacher_key=level", "trainer.save_freq=1"]
    folder = run(*settings, rows=[row | {"level": level} for row, level in zip(sums(3), (2, 1, 2), strict=True)])
    answers = samples(folder)
    taught = [answer for answer in answers if answer["index"] == 1]
    share = sum(len(each["response_ids"]) for each in taught) / sum(len(each["response_ids"]) for each in answers)
    want = share * plain_kl(teacher, model_path(), taught)
    assert figures(folder)[0]["distillation/loss"] == pytest.approx(want, rel=1e-3)
    with pytest.raises(UserError, match="the teachers' column 'level'"):
        run(*settings, rows=[row | {"level": 1} for row in sums(3)])


def open_with(model_path, tmp_path, *overrides):
    data = [f"data.train_files={write_rows(tmp_path, sums(3))}", "data.train_batch_size=3"]
    lengths = ["data.max_prompt_length=16", "data.max_response_length=16", "algorithm.adv_estimator=grpo"]
    return inputs_of(settings_of(f"model.path={model_path()}", *data, *lengths, "rollout.n=2", *overrides))


def test_a_teacher_with_another_vocabulary_is_refused_and_one_with_further_tokens_is_not(model_path, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    path = save_model(tmp_path / "teacher", tokenizer=tokenizer)
    (found,) = open_with(model_path, tmp_path, *taught_by(path)).roles.teachers
    assert not found.student_stop_ids
    with pytest.raises(UserError, match=r"another vocabulary.*<think>.*is missing"):
        open_with(model_path, tmp_path, f"model.path={path}", *taught_by(model_path()))

    file = tmp_path / "teacher/tokenizer.json"
    content = json.loads(file.read_text())
    content["model"]["vocab"] |= {"c": 6, "d": 5}
    file.write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"teacher_model.model_path=.*another vocabulary.*id 5 .* has the id 6"):
        open_with(model_path, tmp_path, *taught_by(path))


def test_the_column_data_source_chooses_the_teacher_though_another_chooses_the_reward(model_path, tmp_path):
    rows = [row | {"data_source": "x", "task": "arithmetic"} for row in sums(3)]
    given = [*taught_by(model_path(), "a"), *taught_by(model_path(), "b"), f"{TEACHERS}.b.key=y"]
    given += [f"data.train_files={write_rows(tmp_path, rows, 'tasks')}", "data.reward_fn_key=task"]
    assert len(open_with(model_path, tmp_path, *given, f"{TEACHERS}.a.key=x").training) == 3
    with pytest.raises(UserError, match="data_source is 'x', and no teacher has"):
        open_with(model_path, tmp_path, *given, f"{TEACHERS}.a.key=arithmetic")


def test_a_stop_token_that_the_teacher_cannot_give_is_left_out(model_path, tmp_path):
    path = save_model(tmp_path / "teacher", make_model(eos_token_id=[7, 50256]))
    (found,) = open_with(model_path, tmp_path, *taught_by(path)).roles.teachers
    assert (found.student_stop_ids, found.own_stop_ids) == ((EOS,), (EOS, 7))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"{TEACHERS}.a.model_path=null", "set distillation.teacher_models.teacher_model.model_path"),
        (f"{TEACHERS}.a.model_path=/no/such/model", "no such folder.*\n.*teacher_models.a.model_path"),
        (f"{TEACHERS}.a.model_path=SHORT", "The teacher has 20 positions"),
        (f"{LOSS}.loss_mode=k1", "ignores the teacher"),
        (f"{TEACHERS}.b.model_path=SHORT", "give each a different"),
        (f"{TEACHERS}.a.key=x {TEACHERS}.b.key=y {TEACHERS}.b.model_path=MODEL", "'arithmetic', and no teacher has"),
        (" ".join(f"{TEACHERS}.t{n}.model_path=MODEL" for n in range(8)), "9 teachers"),
        (f"{LOSS}.use_task_rewards=false algorithm.filter_groups.enable=true", "by their rewards"),
        (f"{LOSS}.use_task_rewards=false algorithm.use_pf_ppo=true", "by their rewards"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(model_path, tmp_path, overrides, words):
    given = overrides.replace("SHORT", model_path(max_position_embeddings=20)).replace("MODEL", model_path())
    with pytest.raises(UserError, match=words):
        open_with(model_path, tmp_path, *taught_by(model_path(), "a"), *given.split())


def test_the_estimate_has_each_teachers_share_of_a_gpu(tmp_path):
    path = save_config(tmp_path / "teacher", "qwen2.5-7b")
    given = [f"model.path={save_config(tmp_path / 'student', 'qwen2.5-0.5b')}", "algorithm.adv_estimator=grpo"]
    given += ["rollout.n=2", "trainer.n_gpus_per_node=4"]
    without = estimate(settings_of(*given), find_gpu("H100"))
    given += [*taught_by(path, "math"), *taught_by(path, "code"), f"{TEACHERS}.math.key=m", f"{TEACHERS}.code.key=c"]
    result = estimate(settings_of(*given, f"{TEACHERS}.code.param_offload=true"), find_gpu("H100"))
    phases, plain_phases = (each.fit.training.plan.phases for each in (result, without))
    share = 2 * 7.616e9 / 4
    assert phases["update_actor"].weights - plain_phases["update_actor"].weights == pytest.approx(share, rel=1e-3)
    assert phases["teacher_code"].weights - phases["teacher_math"].weights == pytest.approx(share, rel=1e-3)
    assert json.loads(to_json(result))["offloaded"] == [f"{TEACHERS}.code.param_offload"]
    assert "Teacher math" in to_text(result) and result.step_seconds[0] > without.step_seconds[0]


@pytest.mark.parametrize(("gpu", "is_offloaded"), [("H200", False), ("44", True)])
def test_the_plan_offloads_a_teacher_only_if_the_run_needs_the_room(tmp_path, gpu, is_offloaded):
    given = [f"model.path={save_config(tmp_path / 'student', 'qwen2.5-7b')}", "trainer.n_gpus_per_node=8"]
    given += [*taught_by(save_config(tmp_path / "teacher", "qwen2.5-72b")), *ALONE]
    result = json.loads(to_json(estimate(settings_of(*given), find_gpu(gpu))))
    assert result["fits"] and (f"{TEACHERS}.teacher_model.param_offload" in result["offloaded"]) == is_offloaded


@pytest.mark.slow
def test_verls_launch_passes_the_dry_run_and_trains(launcher, model_path, teacher, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    assert "Qwen/Qwen3-32B" in dry_run(launcher, *arguments(VERL_LAUNCH))
    source = ["--local_dataset_path", str(shared_data("gsm8k")), "--local_dir", str(tmp_path / "data/gsm8k")]
    monkeypatch.setattr(sys, "argv", ["gsm8k", *source])
    gsm8k.main()
    launcher.environment["WANDB_MODE"] = "offline"
    launcher.settings = arguments(VERL_LAUNCH)
    paths = [f"model.path={model_path()}", f"{TEACHERS}.teacher_model.model_path={teacher}"]
    paths += ["data.train_files=data/gsm8k/train.parquet", "data.val_files=data/gsm8k/test.parquet"]
    sizes = ["data.train_batch_size=4", "actor.ppo_mini_batch_size=4", "data.max_prompt_length=240"]
    sizes += ["data.max_response_length=16", "data.val_max_samples=8", "trainer.total_training_steps=2"]
    engine = ["rollout.name=native", "rollout.tensor_model_parallel_size=1", "trainer.n_gpus_per_node=2"]
    print(launcher.run(*paths, *sizes, *engine, "trainer.default_local_dir=run", "trainer.device=cpu"))
    first, last = read_lines(tmp_path / "run/metrics.jsonl")
    assert first["distillation/loss"] > 0 and first["actor/grad_norm"] > 0 and last[KL] > 0
    launcher.assert_no_process_is_left()
