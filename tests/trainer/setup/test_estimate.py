"""`python -m trainer.estimate`, on folders that hold a config.json and nothing else."""

import json
import subprocess
import sys

import pytest
from transformers import AutoConfig

from rlcore.errors import UserError
from tests.support.modeling.shapes import save_config
from tests.support.settings import settings_of, spell_out
from trainer.estimation.estimate import estimate
from trainer.estimation.fit import Fitter
from trainer.estimation.gpus import GPUS, find_gpu
from trainer.estimation.report import to_json, to_text

LENGTHS = ["data.max_prompt_length=1024", "data.max_response_length=2048", "rollout.n=8"]
# A response limit below the buffer would be refused.
LONG_WITH_A_BUFFER = [
    "data.max_response_length=30000",
    "reward.overlong_buffer.enable=true",
    "reward.overlong_buffer.len=20000",
]
LONGEST_CONTEXT = [
    "trainer.n_gpus_per_node=8",
    "data.max_response_length=130048",
    "model.override_config.max_position_embeddings=131072",
]
UNSPLIT = "actor.ulysses_sequence_parallel_size=1"


@pytest.fixture
def arguments(tmp_path):
    return lambda name, *overrides: [f"model.path={save_config(tmp_path / name, name)}", *LENGTHS, *overrides]


def as_json(gpu, overrides):
    return json.loads(to_json(estimate(settings_of(*overrides), find_gpu(gpu))))


@pytest.mark.parametrize(("gpu", "status"), [("24", 2), pytest.param("H100", 0, marks=pytest.mark.slow)])
def test_the_command_prints_json_alone_and_its_status_says_whether_the_run_fits(arguments, tmp_path, gpu, status):
    given = ["--config-name", "grpo", *spell_out(arguments("qwen2.5-7b")), "--json", "--gpu", gpu]
    done = subprocess.run([sys.executable, "-m", "trainer.estimate", *given], cwd=tmp_path, capture_output=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["fits"]) == (status, status == 0), done.stderr
    assert (result["peak_gib"] < result["gpu_gib"]) == result["fits"]
    assert result["host_gib"] > 57 and result["micro_batch_tokens"] >= 1024
    assert [path.name for path in tmp_path.iterdir()] == ["qwen2.5-7b"]


@pytest.mark.parametrize(
    ("name", "gpus", "gpu", "overrides", "least_tokens"),
    [
        ("qwen3-1.7b", 1, "H100", ["actor.use_kl_loss=true"], 3072),
        ("qwen2.5-1.5b", 8, "4090", ["actor.use_kl_loss=true"], 3072),
        ("qwen3-4b", 8, "4090", [], 4096),
        ("qwen2.5-7b", 8, "4090", [], 3072),
        ("qwen2.5-7b", 1, "A100", [], 3072),
        ("qwen2.5-7b", 8, "H100", [], 6144),
        ("qwen2.5-7b", 1, "4090", ["model.lora_rank=32"], 3072),
    ],
)
def test_common_runs_fit_with_no_memory_setting(arguments, name, gpus, gpu, overrides, least_tokens):
    result = as_json(gpu, arguments(name, f"trainer.n_gpus_per_node={gpus}", *overrides))
    assert result["fits"] and result["micro_batch_tokens"] >= least_tokens
    assert result["peak_gib"] == max(result["phases_gib"].values()) < result["gpu_gib"]
    assert 0 < result["estimated_step_seconds"][0] < result["estimated_step_seconds"][1]


def test_7b_fits_on_131072_tokens_by_splitting_its_sequences(arguments):
    given = arguments("qwen2.5-7b", *LONGEST_CONTEXT)
    found = estimate(settings_of(*given), find_gpu("H100"))
    result = json.loads(to_json(found))
    assert result["fits"] and result["sequence_parallel_sizes"]["actor"] > 1 and "Ulysses" in to_text(found)


@pytest.mark.slow
def test_a_sequence_parallel_size_of_1_is_obeyed_and_named_if_it_does_not_fit(arguments):
    key = "actor_rollout_ref.actor.ulysses_sequence_parallel_size"
    given = arguments("qwen2.5-7b", *LONGEST_CONTEXT, f"{key}=1")
    result = as_json("H100", given)
    assert not result["fits"] and result["changes_that_fit"][0] == [f"{key}=null"]


@pytest.mark.parametrize(
    ("name", "gpu", "overrides", "first"),
    [
        ("qwen2.5-7b", "24", [], "trainer.n_gpus_per_node=4"),
        ("qwen2.5-72b", "80", [], "tensor_model_parallel_size"),
        ("qwen2.5-7b", "80", ["actor.fsdp_config.optimizer_offload=false"], "optimizer_offload=null"),
        ("qwen2.5-7b", "4090", ["trainer.n_gpus_per_node=8", "rollout.gpu_memory_utilization=0.6"], "utilization=null"),
        ("qwen2.5-7b", "4090", ["trainer.n_gpus_per_node=4", UNSPLIT, *LONG_WITH_A_BUFFER], "--gpu"),
        pytest.param(
            "qwen2.5-7b", "4090", ["trainer.n_gpus_per_node=4", *LONG_WITH_A_BUFFER], "=8", marks=pytest.mark.slow
        ),
    ],
)
def test_every_change_that_is_offered_fits(arguments, name, gpu, overrides, first):
    given = arguments(name, *overrides)
    result = as_json(gpu, given)
    assert not result["fits"] and result["reason"].startswith("The run does not fit") and result["cache_gib"] > 0
    assert any(first in argument for argument in result["changes_that_fit"][0])
    for change in result["changes_that_fit"]:
        other_gpu = change[-1] if "--gpu" in change else gpu
        assert as_json(other_gpu, [*given, *(argument for argument in change if "=" in argument)])["fits"], change


def test_the_text_has_every_phase_and_calls_the_time_an_estimate(arguments):
    given = arguments(
        "qwen2.5-0.5b", "actor.use_kl_loss=true", "trainer.save_freq=10", "trainer.total_training_steps=25"
    )
    path = given[0].partition("=")[2]
    given += [f"critic.model.path={path}", "reward.reward_model.enable=true", f"reward.reward_model.model_path={path}"]
    text = to_text(estimate(settings_of(*given), find_gpu("48")))
    for words in ("Generation", "Weight sync", "Reference", "Reward model", "Critic's update", "Host memory"):
        assert f"\n  {words}" in text
    assert "an estimate, not a measurement" in text and "at the speed of the L40S" in text
    assert f"4 checkpoints of {2 * 12 * 494e6 / 2**30:.1f} GiB" in text  # three regular ones and a recovery one


def test_a_pipeline_has_a_plan_for_each_side_and_a_validation_has_no_update(arguments):
    given = arguments("qwen3-1.7b", "trainer.n_gpus_per_node=4", "actor_rollout_ref.hybrid_engine=false")
    pipelined = estimate(settings_of(*given), find_gpu("H100"))
    trainer, engine = (group.plan for group in pipelined.fit.groups)
    assert "gen" not in trainer.phases and set(engine.phases) == {"gen", "update_weights"}
    assert "GiB on an engine's GPU" in to_text(pipelined)
    alone = as_json("24", arguments("qwen2.5-7b", "trainer.val_only=true", "data.val_files=x"))
    assert alone["fits"] and alone["micro_batch_tokens"] is None and alone["host_gib"] < 10
    resumed = ["trainer.resume_mode=resume_path", "trainer.resume_from_path=x"]
    assert (
        as_json("24", arguments("qwen2.5-7b", "trainer.val_only=true", "data.val_files=x", *resumed))["host_gib"] > 28
    )


def test_more_gpus_and_faster_ones_shorten_the_step(arguments):
    one, eight, slower = (
        as_json(gpu, arguments("qwen3-1.7b", f"trainer.n_gpus_per_node={gpus}"))["estimated_step_seconds"][1]
        for gpu, gpus in [("H100", 1), ("H100", 8), ("A100", 1)]
    )
    # Eight GPUs may be over eight times as fast, since shards leave more room for the cache.
    assert one / 12 < eight < one / 4 and slower > 1.5 * one


@pytest.mark.parametrize(
    ("given", "name"),
    [
        *((gpu.name.lower(), gpu.name) for gpu in GPUS),
        ("NVIDIA H100 80GB HBM3", "H100-80GB"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("rtx4090", "RTX-4090"),
        ("4090", "RTX-4090"),
        ("Tesla T4", "T4"),
        ("a100_40", "A100-40GB"),
        ("80GB", "80 GiB GPU"),
        ("23.5", "23.5 GiB GPU"),
    ],
)
def test_gpus_are_known_by_name_or_size(given, name):
    assert find_gpu(given).name == name


@pytest.mark.parametrize("given", ["H1000", "", "0", "-24", "nan", "81920", "8xH100"])
def test_another_gpu_is_refused_with_the_choices(given):
    with pytest.raises(UserError, match="GiB"):
        find_gpu(given)


def test_a_vision_tower_adds_nothing_to_a_run_on_text(arguments, tmp_path):
    text_only = arguments("qwen2.5-1.5b")
    text_config = json.loads((tmp_path / "qwen2.5-1.5b/config.json").read_text())
    del text_config["model_type"]
    AutoConfig.for_model("qwen2_5_vl", text_config=text_config, tie_word_embeddings=True).save_pretrained(
        tmp_path / "vl"
    )
    assert as_json("H100", [*text_only, f"model.path={tmp_path / 'vl'}", "data.image_key=null"]) == as_json(
        "H100", text_only
    )


def test_a_model_that_takes_images_is_assumed_to_get_them(arguments):
    given = arguments("qwen2.5-vl-7b", "trainer.n_gpus_per_node=8")
    result = estimate(settings_of(*given), find_gpu("H100"))
    trained = json.loads(to_json(result))
    frozen = as_json("H100", [*given, "actor.freeze_vision_tower=true"])
    text = as_json("H100", [*given, "data.image_key=null"])
    assert trained["fits"] and trained["assumes_images"] and "data.image_key=null" in to_text(result)
    assert trained["disk_gib"] > frozen["disk_gib"] > text["disk_gib"]
    assert not as_json("H100", [*given, "rollout.name=sglang"])["assumes_images"]


@pytest.mark.slow
def test_freezing_the_vision_tower_is_offered_where_it_is_enough(arguments):
    given = arguments("qwen2.5-vl-3b")
    both = [settings_of(*given, f"actor.freeze_vision_tower={freezes}") for freezes in (False, True)]
    trained, frozen = (Fitter(settings).fit(settings, find_gpu("24")).peak / 2**30 for settings in both)
    result = as_json(f"{(trained + frozen) / 2 / 0.95:.1f}", given)  # a plan leaves a twentieth free
    assert ["actor_rollout_ref.actor.freeze_vision_tower=true"] in result["changes_that_fit"]
