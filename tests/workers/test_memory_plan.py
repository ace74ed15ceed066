"""The planner's choices on public models' shapes. test_simulated_gpu.py checks its sizes against real passes."""

import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlcore.settings.schema.roles import WeightsSettings
from rlcore.types import ImageUse
from tests.support.modeling.shapes import save_config
from tests.support.modeling.vision_models import VISION_ARCHITECTURES, is_text, make_vision_model
from tests.support.settings import settings_of
from workers.memory.budget import MeasuredPass, TokenBudget
from workers.memory.device import GIB, safety_margin
from workers.memory.planning.empty_models import empty_policy
from workers.memory.planning.hardware import Hardware
from workers.memory.planning.host import cgroup_limits
from workers.memory.planning.needs import Needs, Shapes
from workers.memory.planning.planner import plan_memory
from workers.memory.planning.shapes import ModelShape
from workers.memory.planning.sizes import Kept, UpdateSize, size_update
from workers.memory.planning.wording import overruled_settings
from workers.model.loading import open_model
from workers.roles.hosted import Roles

REFERENCE = "actor.use_kl_loss=true"
NO_OFFLOAD = ["actor.fsdp_config.param_offload=false", "actor.fsdp_config.optimizer_offload=false"]


@pytest.fixture(scope="module")
def needs_of(tmp_path_factory):
    @cache
    def read_shapes(name, lora_rank):
        path = save_config(tmp_path_factory.mktemp("config"), name)
        given = [f"model.path={path}", f"critic.model.path={path}", f"model.lora_rank={lora_rank}"]
        return path, Shapes.read(Roles.of(settings_of(*given), 1), trains=True)

    def needs_of(name, gpus, gib, *overrides, lora_rank=0, longest=3072, host_gib=None):
        path, shapes = read_shapes(name, lora_rank)
        given = [f"model.path={path}", f"model.lora_rank={lora_rank}", "rollout.n=8", *overrides]
        roles = Roles.of(settings_of(*(text.replace("PATH", path) for text in given)), longest)
        total, host = int(gib * GIB), host_gib and host_gib * GIB
        hardware = Hardware("cuda", gpus, gpus, 0, total, total - GIB, native_bfloat16=True, host=host)
        return Needs.of(roles, shapes, hardware, trains=True, generates=True)

    return needs_of


def offloaded(plan):
    return {f"{part.role} {part.kind}" for part in plan.layout.offloaded}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("qwen2.5-7b", 7_615_616_512), ("qwen2.5-1.5b", 1_543_714_304), ("qwen3-4b", 4_022_468_096)],
)
def test_the_config_gives_the_published_parameter_count(needs_of, name, parameters):
    memory = needs_of(name, 8, 80).models["actor"].memory
    assert memory.shape.parameters.total == parameters
    assert 8 * (memory.weights + memory.gradient + memory.optimizer) == 16 * parameters


def test_adapters_are_counted_and_a_mixture_counts_the_experts_that_a_token_uses(needs_of):
    per_layer = 32 * (2 * (3584 + 3584) + 2 * (3584 + 512) + 3 * (3584 + 18944))
    assert needs_of("qwen2.5-7b", 1, 24, lora_rank=32).policy.parameters.trained == 28 * per_layer
    mixture = needs_of("qwen3-30b-a3b", 8, 80).policy
    assert (mixture.experts_per_token, mixture.mlp_width) == (8, 8 * 768)


@pytest.mark.parametrize(
    ("name", "gpus", "gib", "overrides", "expected", "keeps_engine_weights"),
    [
        ("qwen3-1.7b", 1, 80, [REFERENCE], set(), True),
        ("qwen3-1.7b", 1, 80, [REFERENCE, "rollout.gpu_memory_utilization=0.63"], {"reference weights"}, True),
        ("qwen3-1.7b", 1, 80, [REFERENCE, "rollout.gpu_memory_utilization=0.74"], {"actor optimizer"}, True),
        ("qwen3-1.7b", 1, 80, [REFERENCE, "rollout.gpu_memory_utilization=0.99"], set(), True),
        ("qwen2.5-7b", 8, 80, [], set(), False),
        ("qwen2.5-7b", 1, 80, [], {"actor optimizer"}, False),
        ("qwen2.5-7b", 8, 24, [], {"actor weights", "actor optimizer"}, False),
    ],
)
def test_only_what_must_leave_the_gpu_does(needs_of, name, gpus, gib, overrides, expected, keeps_engine_weights):
    plan = plan_memory(needs_of(name, gpus, gib, *overrides))
    assert (plan.refusal, offloaded(plan), plan.layout.keeps_engine_weights) == (None, expected, keeps_engine_weights)


@pytest.mark.parametrize(
    ("name", "gpus", "gib", "overrides", "kept"),
    [
        ("qwen2.5-1.5b", 8, 80, [], Kept.WEIGHTS_AND_GRADIENT),
        ("qwen2.5-7b", 8, 140, [], Kept.WEIGHTS),
        ("qwen2.5-7b", 8, 80, [], Kept.NOTHING),
        ("qwen2.5-1.5b", 8, 80, ["actor.fsdp_config.reshard_after_forward=true"], Kept.NOTHING),
        ("qwen2.5-1.5b", 1, 80, [], Kept.NOTHING),
    ],
)
def test_weights_and_gradient_are_kept_where_that_costs_no_speed(needs_of, name, gpus, gib, overrides, kept):
    plan = plan_memory(needs_of(name, gpus, gib, *overrides))
    lean = plan_memory(needs_of(name, gpus, gib, "actor.fsdp_config.reshard_after_forward=true"))
    size, lean_size = plan.updates["actor"], lean.updates["actor"]
    assert size.kept == kept and size.recomputed_layers == lean_size.recomputed_layers
    assert size.token_budget >= min(lean_size.token_budget, 8192) and offloaded(plan) == offloaded(lean)


def test_running_out_of_memory_first_gives_up_what_is_kept():
    budget = TokenBudget(UpdateSize(4096, 0, Kept.WEIGHTS), limit=4096, layers=2, longest_sequence=3000)
    assert budget.shrink(longest_row=2000) and budget.size == UpdateSize(4096, 0, Kept.NOTHING)


def test_sequences_are_split_only_if_they_fit_no_other_way_and_as_little_as_fits(needs_of):
    def plan_of(longest, *overrides):
        return plan_memory(needs_of("qwen2.5-7b", 8, 79.1, REFERENCE, *overrides, longest=longest))

    assert plan_of(32768).sequence_parallel_sizes == {"actor": 1, "reference": 1}
    plan = plan_of(131072)
    size = plan.sequence_parallel_sizes["actor"]
    assert not plan.refusal and size > 1 and plan.sequence_parallel_sizes["reference"] == 1
    assert plan_of(131072, f"actor.ulysses_sequence_parallel_size={size // 2}").refusal
    too_long = plan_of(2**20)  # 8 does not divide the 28 heads
    assert too_long.refusal and too_long.sequence_parallel_sizes["actor"] == 4


@pytest.mark.parametrize(
    ("gpus", "overrides", "sizes"),
    [
        (8, ["actor.ulysses_sequence_parallel_size=2"], (2, 2)),
        (8, ["actor.ulysses_sequence_parallel_size=1", "actor.fsdp_config.ulysses_sequence_parallel_size=4"], (4, 4)),
        (8, ["actor.ulysses_sequence_parallel_size=2", "actor.fsdp_config.ulysses_sequence_parallel_size=1"], (2, 2)),
        (8, ["actor.ulysses_sequence_parallel_size=2", "ref.ulysses_sequence_parallel_size=1"], (2, 1)),
        (1, ["actor.ulysses_sequence_parallel_size=2"], (1, 1)),
    ],
)
def test_verls_keys_set_the_sequence_parallel_sizes(needs_of, gpus, overrides, sizes):
    needs = needs_of("qwen2.5-1.5b", gpus, 80, REFERENCE, *overrides)
    plan = plan_memory(needs)
    assert tuple(plan.sequence_parallel_sizes.values()) == sizes
    assert bool(list(overruled_settings(plan, needs))) == (gpus == 1)


def test_the_peak_is_the_largest_phase_and_not_their_sum(needs_of):
    plan = plan_memory(needs_of("qwen2.5-7b", 1, 24, lora_rank=32))
    engine, trainer = plan.phases["gen"], plan.phases["update_actor"]
    assert engine.engine > 14 * GIB > engine.weights and trainer.weights > 14 * GIB > trainer.engine
    assert plan.peak == max(phase.total for phase in plan.phases.values()) < 24 * GIB


def test_the_users_offload_is_obeyed_and_named_when_it_cannot_be(needs_of):
    asked = [setting.replace("false", "true") for setting in NO_OFFLOAD]
    assert offloaded(plan_memory(needs_of("qwen3-1.7b", 1, 140, *asked))) == {"actor weights", "actor optimizer"}
    refusal = plan_memory(needs_of("qwen2.5-7b", 1, 80, *NO_OFFLOAD)).refusal
    assert "the actor's update needs at least 12" in refusal
    assert "Unset actor_rollout_ref.actor.fsdp_config.param_offload, " in refusal


def test_a_cache_is_kept_only_if_the_update_fits_beside_it(needs_of):
    roomy, tight = (needs_of("qwen2.5-7b", 8, gib, "rollout.free_cache_engine=false") for gib in (80, 24))
    kept = plan_memory(roomy)
    assert kept.layout.keeps_cache and kept.phases["update_actor"].cache == kept.layout.cache > 10 * GIB
    assert not plan_memory(tight).layout.keeps_cache
    assert "in spite of free_cache_engine=false" in next(overruled_settings(plan_memory(tight), tight))


def test_settings_that_would_run_out_of_memory_give_way_with_a_note(needs_of):
    given = ["actor.ppo_max_token_len_per_gpu=90000", "rollout.log_prob_max_token_len_per_gpu=900000"]
    needs = needs_of("qwen2.5-7b", 8, 24, *given, "model.enable_gradient_checkpointing=false")
    plan = plan_memory(needs)
    assert not plan.refusal and plan.peak < 24 * GIB and len(list(overruled_settings(plan, needs))) == 3
    needs = needs_of("qwen2.5-7b", 8, 80, "actor.ppo_max_token_len_per_gpu=24000")
    plan = plan_memory(needs)
    assert plan.updates["actor"].token_budget == 24000 and not list(overruled_settings(plan, needs))


def test_the_host_decides_how_a_checkpoint_is_saved_and_may_refuse_the_run(needs_of):
    large, medium, small = (plan_memory(needs_of("qwen2.5-7b", 1, 80, host_gib=gib)) for gib in (256, 128, 64))
    assert (large.refusal, large.host.saves_in_pieces) == (None, False)
    assert (medium.refusal, medium.host.saves_in_pieces) == (None, True)
    assert medium.host.checkpoint_copy == 12 * 7_615_616_512
    assert "of host memory on a node, and has 64.0 GiB: 57.0 GiB for offloaded tensors" in small.refusal


def test_a_small_host_gets_less_offload_before_it_is_refused(needs_of):
    large, small = (plan_memory(needs_of("qwen2.5-7b", 8, 24, host_gib=gib)) for gib in (256, 110))
    assert not small.refusal and offloaded(small) < offloaded(large) and small.layout.cache < large.layout.cache


def test_no_accepted_plan_is_over_its_gpu_or_host_and_more_memory_never_refuses_it(needs_of):
    rng = random.Random(0)
    options = [
        *(REFERENCE, "critic.model.path=PATH", "rollout.name=vllm", "rollout.free_cache_engine=false", *NO_OFFLOAD),
        *("rollout.top_p=0.9", "actor.fsdp_config.fsdp_size=1", "actor.ppo_max_token_len_per_gpu=20000"),
        *("model.enable_gradient_checkpointing=false", "rollout.gpu_memory_utilization=0.6"),
    ]
    accepted = 0
    for _ in range(80):
        model = rng.choice(["qwen2.5-1.5b", "qwen3-4b", "qwen2.5-7b"]), rng.choice([1, 2, 8]), rng.uniform(12, 100)
        sizes = {"longest": rng.choice([512, 3072, 20000]), "host_gib": rng.choice([64, 512])}
        needs = needs_of(*model, *rng.sample(options, rng.randint(0, 4)), **sizes)
        plan, hardware = plan_memory(needs), needs.hardware
        if plan.refusal:
            continue
        accepted += 1
        assert plan.peak <= hardware.total - safety_margin(hardware.total) // 2
        assert plan.host.least <= hardware.host and plan.layout.cache >= needs.engine.least_cache
        assert all(part.offload in (None, part in plan.layout.offloaded) for part in needs.parts())
        larger = replace(hardware, total=hardware.total + 8 * GIB, free=hardware.free + 8 * GIB)
        assert not plan_memory(replace(needs, hardware=larger)).refusal
    assert 25 < accepted < 75


@pytest.mark.parametrize(
    ("spare_gib", "longest", "budget", "recompute", "want"),
    [
        (175, 1536, None, None, UpdateSize(16384, 0)),
        (25, 1536, None, None, UpdateSize(8192, 0)),
        (3, 1536, None, None, UpdateSize(4096, 19)),
        (25, 32000, None, None, UpdateSize(16384, 18)),
        (25, 1536, 16384, None, UpdateSize(16384, 12)),
        (1, 32000, None, None, UpdateSize(3072, 24)),
        (3, 1536, None, True, UpdateSize(10240, 24)),
        (25, 1536, None, False, UpdateSize(8192, 0)),
        (25, 1536, 100, False, UpdateSize(100, 0)),
    ],
)
def test_automatic_sizes_recompute_only_the_layers_that_they_must(spare_gib, longest, budget, recompute, want):
    def fits(tokens, recomputed):
        return tokens * (max(24 - recomputed, 2) * 2**17 + recomputed * 2**11) <= spare_gib * GIB

    given = {"longest_sequence": longest, "budget": budget, "recompute": recompute}
    assert size_update(fits, layers=24, device_type="cuda", **given) == want


def test_a_cpu_keeps_the_users_sizes_whatever_the_estimate():
    given = {"longest_sequence": 1536, "budget": 5000, "recompute": False}
    assert size_update(lambda *_: False, layers=24, device_type="cpu", **given) == UpdateSize(5000, 0)


def test_a_budget_grows_from_a_long_enough_pass_and_never_after_running_out():
    budget = TokenBudget(UpdateSize(4096, 0), limit=7168, layers=2, longest_sequence=3000)
    assert budget.affordable(MeasuredPass(2999, resident=100, peak=101), room=1000) == 0
    assert budget.affordable(MeasuredPass(4096, resident=100, peak=101), room=1000) == 8192
    assert budget.affordable(MeasuredPass(4096, resident=100, peak=600), room=1000) == 6144
    budget.grow_to(8192)
    assert budget.size.token_budget == 7168 and not budget.may_grow
    sizes = []
    while budget.shrink(longest_row=2000):
        budget.grow_to(8192)
        sizes.append(budget.size)
    assert sizes == [UpdateSize(3584, 0), UpdateSize(2000, 0), UpdateSize(2000, 2)] and not budget.may_grow


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job_7/step_0\n", {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/memory.max": "4096"}),
        ("0::/\n", {"memory.max": "4096"}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_a_containers_or_a_jobs_memory_limit_is_found(tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text if name == "membership" else f"{text}\n")
    assert list(cgroup_limits(tmp_path / "membership", tmp_path)) == [4096]


@pytest.mark.parametrize(("architecture", "any_copied"), [("qwen3", False), ("qwen3_moe", True), ("gpt_oss", False)])
def test_the_weights_that_loading_copies_are_known_from_the_config(tmp_path, architecture, any_copied):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 8}
    experts = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = AutoConfig.for_model(architecture, **sizes, **experts, num_attention_heads=8, num_key_value_heads=8)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    settings = WeightsSettings(path=str(tmp_path))
    model = open_model(settings)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    copied = sum(p.nbytes for p in model.parameters() if not any(p.data_ptr() in part for part in mapped))
    assert ModelShape.of(empty_policy(settings)).converted_bytes == copied and bool(copied) == any_copied


def test_a_host_that_cannot_hold_every_workers_copy_of_the_experts_refuses_the_run(needs_of):
    experts = 2 * 48 * 128 * 3 * 2048 * 768
    roomy, small = (plan_memory(needs_of("qwen3-30b-a3b", 8, 140, host_gib=gib)) for gib in (1024, 256))
    assert not roomy.refusal and roomy.host.loading >= 8 * experts
    assert "to load the model" in small.refusal


def test_a_size_that_differs_between_layers_counts_at_its_largest(tmp_path):
    AutoConfig.for_model("gemma4_text").save_pretrained(tmp_path)
    assert ModelShape.of(empty_policy(WeightsSettings(path=str(tmp_path)))).key_dim == 512


TOWER_7B = 8_292_166_656 - 7_615_616_512  # Qwen2.5-VL-7B's published size, less Qwen2.5-7B's


def needs_with_images(path, images, *overrides, longest=3072):
    settings = settings_of(f"model.path={path}", *(text.replace("PATH", path) for text in overrides))
    roles = Roles.of(settings, longest, images)
    hardware = Hardware("cuda", 8, 8, 0, 80 * GIB, 79 * GIB, native_bfloat16=True, host=None)
    return Needs.of(roles, Shapes.read(roles, trains=True), hardware, trains=True, generates=True)


@pytest.mark.parametrize(
    ("images", "overrides", "actor_bytes", "critic_bytes"),
    [
        (ImageUse(), [], 16, 16),
        (ImageUse(), ["actor.freeze_vision_tower=true"], 2, 2),
        (ImageUse(in_training_data=False), [], 2, 2),
        (ImageUse(), ["model.lora_rank=8"], 2, 16),
    ],
)
def test_images_add_a_tower_to_every_model(tmp_path, images, overrides, actor_bytes, critic_bytes):
    path = save_config(tmp_path, "qwen2.5-vl-7b", num_hidden_layers=2)
    overrides = [*overrides, REFERENCE, "critic.model.path=PATH", "distillation.enabled=true"]
    overrides += ["distillation.teacher_models.teacher_model.model_path=PATH"]
    text, vision = (needs_with_images(path, each, *overrides) for each in (None, images))

    def at_rest(needs, role):
        memory = needs.models[role].memory
        return 8 * (memory.weights + memory.gradient + memory.optimizer)

    for role in vision.models:
        each = {"actor": actor_bytes, "critic": critic_bytes}.get(role, 2)
        assert at_rest(vision, role) - at_rest(text, role) == pytest.approx(each * TOWER_7B, abs=64), role
    assert vision.engine.weights - text.engine.weights == 2 * TOWER_7B
    assert plan_memory(vision).host.processes - plan_memory(text).host.processes == 8 * 2 * GIB


@pytest.mark.parametrize("architecture", VISION_ARCHITECTURES)
def test_a_towers_shape_is_read_from_any_family(architecture):
    model = make_vision_model(architecture)
    tower = ModelShape.of(model).tower
    assert tower.parameters == sum(p.numel() for name, p in model.named_parameters() if not is_text(name))
    assert (tower.layers, tower.hidden, tower.mlp_width, tower.patches) == (3, 32, 128, 4)
    assert tower.patch_values == 3 * 2 * 2 * (1 if architecture == "idefics3" else 2)
    assert tower.outputs == (2 if architecture == "qwen3_vl" else 1)


def test_a_long_response_is_not_taken_for_images(tmp_path):
    path = save_config(tmp_path, "qwen2.5-vl-7b", num_hidden_layers=2)
    known = needs_with_images(path, ImageUse(most_tokens=1000, most_in_sequence=3), longest=30000).models["actor"]
    assert [known.memory.placeholders(budget) for budget in (1024, 8192)] == [3000, 8192]
    assert known.split(4).memory.placeholders(8192) == 8192 + 2 * 1000
    assert needs_with_images(path, ImageUse(), longest=30000).models["actor"].memory.placeholders(1024) == 30000


def test_the_host_must_hold_the_kept_sets_of_top_k(needs_of):
    step = ["data.train_batch_size=1024", "data.max_response_length=2048", "rollout.top_k=1000"]
    refused = plan_memory(needs_of("qwen2.5-1.5b", 1, 80, *step, host_gib=128))
    assert refused.host.kept_sets == 4 * (1024 * 8 * 2048) * 1000 * 4 and "top_k" in refused.refusal
    for remedy in ("rollout.top_p=0.9", "rollout.replay_sampling=false", "rollout.top_k=20"):
        assert not plan_memory(needs_of("qwen2.5-1.5b", 1, 80, *step, remedy, host_gib=128)).refusal
