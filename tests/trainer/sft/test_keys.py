"""verl's SFT keys, the plan's warnings, and the command line."""

import re
import subprocess
import sys

import pytest

from rlcore.errors import UserError
from tests.trainer.sft.launches import conversations, sft_launch, write_jsonl
from trainer.methods.supervised import SupervisedFineTuning
from trainer.plan.supervised import describe_supervised_plan
from workers.cluster.devices import Devices

# The keys of verl's `fsdp_sft_trainer`, and of its `sft_trainer`.
OLD = """data.train_files=train.parquet data.val_files=test.parquet data.train_batch_size=64 data.micro_batch_size=4
    data.micro_batch_size_per_gpu=4 data.prompt_key=extra_info data.response_key=extra_info
    data.prompt_dict_keys=[question] data.response_dict_keys=[answer] data.multiturn.enable=false
    data.multiturn.messages_key=chat data.multiturn.tools_key=schemas data.multiturn.enable_thinking_key=thinks
    data.max_length=512 data.truncation=right data.balance_dp_token=false data.chat_template=T data.use_shm=false
    data.custom_cls.path=null data.custom_cls.name=null model.partial_pretrain=org/model model.strategy=fsdp2
    model.fsdp_config.model_dtype=fp32 model.fsdp_config.wrap_policy.min_num_params=0 model.fsdp_config.cpu_offload=true
    model.fsdp_config.offload_params=true model.external_lib=null model.enable_gradient_checkpointing=true
    model.trust_remote_code=false model.lora_rank=32 model.lora_alpha=16 model.target_modules=all-linear
    model.use_liger=true optim.lr=1e-4 optim.betas=[0.9,0.98] optim.weight_decay=0.1 optim.warmup_steps_ratio=0.2
    optim.clip_grad=2.0 optim.lr_scheduler=cosine ulysses_sequence_parallel_size=2 use_remove_padding=true
    trainer.default_hdfs_dir=null trainer.resume_path=null trainer.total_epochs=3 trainer.logger=console trainer.seed=7
    trainer.max_ckpt_to_keep=2 trainer.checkpoint.save_contents=[model,optimizer] trainer.n_gpus_per_node=2"""
NEW = """data.train_files=train.parquet data.val_files=test.parquet data.train_batch_size=64 data.use_dynamic_bsz=true
    data.micro_batch_size_per_gpu=4 data.max_token_len_per_gpu=2048 data.pad_mode=no_padding data.messages_key=chat
    data.tools_key=schemas data.enable_thinking_key=thinks data.enable_thinking_default=none data.max_length=512
    data.truncation=right data.ignore_input_ids_mismatch=true data.num_workers=8 data.train_max_samples=-1
    model.path=org/model model.custom_chat_template=T model.use_remove_padding=true model.lora_rank=32
    model.lora_alpha=16 engine.strategy=fsdp engine.fsdp_size=-1 engine.ulysses_sequence_parallel_size=2
    engine.param_offload=true engine.optimizer_offload=true engine.reshard_after_forward=true
    engine.forward_prefetch=false engine.model_dtype=fp32 engine.use_orig_params=false engine.use_torch_compile=false
    engine.entropy_checkpointing=false engine.forward_only=false engine.wrap_policy.min_num_params=0 optim.lr=1e-4
    optim.betas=[0.9,0.98] optim.weight_decay=0.1 optim.lr_warmup_steps_ratio=0.2 optim.clip_grad=2.0
    optim.warmup_style=cosine optim.min_lr_ratio=0.1 checkpoint.save_contents=[model,optimizer,extra]
    trainer.test_freq=after_each_epoch trainer.save_freq=after_each_epoch trainer.total_epochs=3 trainer.seed=7
    trainer.logger=[console,file] trainer.max_ckpt_to_keep=2 trainer.resume_mode=disable trainer.device=cuda
    engine.offload_policy=false"""


def codes(text):
    return re.findall(r"\[([a-z_]+)\]$", text, re.MULTILINE)


@pytest.mark.parametrize("keys", [OLD, NEW], ids=["old", "new"])
def test_verls_keys_act_or_are_reported(keys):
    launch = sft_launch(*keys.split())
    settings = launch.settings
    sft, model, actor = settings.sft, settings.actor_rollout_ref.model, settings.actor_rollout_ref.actor
    optim, trainer = actor.optim, settings.trainer
    assert (model.path, model.custom_chat_template, model.lora_rank, model.lora_alpha) == ("org/model", "T", 32, 16)
    assert (sft.messages_key, sft.tools_key, sft.enable_thinking_key) == ("chat", "schemas", "thinks")
    assert (settings.data.train_batch_size, sft.max_length, settings.data.truncation) == (64, 512, "right")
    assert (optim.lr, *optim.betas, optim.weight_decay, actor.grad_clip) == (1e-4, 0.9, 0.98, 0.1, 2.0)
    assert (optim.lr_scheduler_type, optim.lr_warmup_steps_ratio) == ("cosine", 0.2)
    assert actor.fsdp_config.param_offload and actor.fsdp_config.optimizer_offload
    assert (trainer.total_epochs, trainer.seed, trainer.max_actor_ckpt_to_keep) == (3, 7, 2)
    assert "data.micro_batch_size_per_gpu" in launch.no_effect
    assert settings.sequence_parallel_sizes == {"actor": 2} and not any("ulysses" in key for key in launch.no_effect)
    assert not {"optim.lr", "data.max_length", "data.prompt_key", "data.max_token_len_per_gpu"} & set(launch.no_effect)
    assert codes(describe_supervised_plan(launch)) == []


@pytest.mark.parametrize(
    ("key", "expected"),
    [("model.path", (1e-5, 0.999, "constant", 0)), ("model.partial_pretrain", (1e-5, 0.95, "cosine", 0.1))],
)
def test_a_launch_gets_the_defaults_of_the_trainer_that_it_was_written_for(key, expected):
    settings = sft_launch(f"{key}=org/model").settings
    optim = settings.actor_rollout_ref.actor.optim
    assert (optim.lr, optim.betas[1], optim.lr_scheduler_type, optim.lr_warmup_steps_ratio) == expected
    assert (settings.data.train_batch_size, settings.sft.max_length, settings.trainer.total_epochs) == (256, 1024, 4)


def test_keys_of_reinforcement_learning_are_reported():
    keys = {
        "actor_rollout_ref.rollout.temperature": 0.5,
        "data.max_prompt_length": 9,
        "algorithm.adv_estimator": "rloo",
    }
    assert set(sft_launch(*(f"{key}={value}" for key, value in keys.items())).no_effect) == set(keys)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.weight_decy=1", "Did you mean optim.weight_decay"),
        ("data.max_length=1", "data.max_length=1"),
        ("data.custom_cls.path=mine.py", "data.custom_cls.path=mine.py is not supported"),
        ("engine.strategy=megatron", "engine.strategy=megatron is not supported"),
    ],
)
def test_an_error_names_the_key_as_it_was_written(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        sft_launch(override)


@pytest.fixture
def plan(tmp_path, model_path):
    def plan(rows, *overrides):
        file = write_jsonl(tmp_path / "train.jsonl", rows)
        launch = sft_launch(
            f"model.path={model_path()}", f"data.train_files={file}", "data.train_batch_size=1", *overrides
        )
        return SupervisedFineTuning(launch.settings).plan(launch, Devices("cpu", 1, 1))

    return plan


LONG_QUESTION = {"question": "1" * 40, "answer": "2"}
TRUNCATING = ["data.max_length=30", "data.truncation=right"]
QUESTION, ANSWER = conversations(1)[0]["messages"]


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"text": "1+1=2"}, [], []),
        (LONG_QUESTION, TRUNCATING, ["nothing_to_train"]),
        ({"messages": [QUESTION, ANSWER | {"reasoning_content": "easy"}]}, [], ["text_not_rendered"]),
        ({"prompt": "1+1=", "completion": "2"}, [], ["no_chat_template_applied"]),
        (
            {"messages": [{"role": "system", "content": "own"}, QUESTION, ANSWER]},
            ["data.system_prompt=add"],
            ["system_prompt_skipped"],
        ),
        ({"text": "1"}, ["data.val_files=${data.train_files}"], ["validation_overlap"]),
        ({"text": "1"}, ["data.apply_chat_template_kwargs.enable_thinking=false"], ["unused_template_kwargs"]),
        ({"text": "1"}, ["data.enable_thinking_default=false"], ["unused_template_kwargs"]),
    ],
)
def test_the_plan_warns_about_the_data(plan, row, overrides, expected):
    assert codes(plan([*conversations(1), row], *overrides)) == expected


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([LONG_QUESTION], TRUNCATING, "nothing to train on in 1"),
        (conversations(2), ["data.train_batch_size=3"], "has 2 rows"),
        ([{"text": "1" * 300}], [], "256 positions"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused_before_the_workers_start(plan, rows, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(rows, *overrides)


def test_a_token_that_the_model_has_no_embedding_for_is_refused(plan, model_path):
    with pytest.raises(UserError, match="'ab', whose id is 49, but the model has only 49 embeddings"):
        plan([{"text": "cab"}], f"model.path={model_path(vocab_size=49)}")


@pytest.mark.slow
def test_a_dry_run_takes_verls_config_groups_and_imports_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "trainer.sft", "trainer.dry_run=true"]
    groups = ["engine=fsdp", "optim=fsdp", "model=hf_model"]
    done = subprocess.run([*command, *groups, *NEW.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "org/model" in done.stdout, done.stdout + done.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported and not imported & {"torch", "transformers", "ray"}
    assert list(tmp_path.iterdir()) == []
    refused = subprocess.run([*command, "engine=megatron"], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 2 and "engine=megatron is not supported" in refused.stderr


@pytest.mark.slow
def test_the_command_trains_a_model(launcher):
    write_jsonl(launcher.folder / "chats.jsonl", conversations(4))
    keys = "model.partial_pretrain=tiny data.train_files=chats.jsonl data.train_batch_size=4 trainer.device=cpu"
    command = [sys.executable, "-m", "trainer.sft", *keys.split(), "trainer.default_local_dir=run"]
    assert codes(launcher.finish(launcher.spawn(*command))) == []
    assert len((launcher.folder / "run/metrics.jsonl").read_text().splitlines()) == 4
    assert (launcher.folder / "run/final/model.safetensors").exists()
    launcher.assert_no_process_is_left()
