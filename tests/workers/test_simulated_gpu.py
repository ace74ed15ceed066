"""The CUDA path on a simulated GPU: where its tensors are, and how much memory they take beside the plan.

These are simulations, and no GPU runs. `make test` cuts the models down to a few layers of their real width.
"""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from benchmarks.counts.simulated import count_launches
from rlcore.algorithms.objective import ActorObjective
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.batching.batch import Batch
from rlcore.errors import UserError
from rlcore.types import ImageUse
from tests.support.modeling.shapes import save_config, save_zeros
from tests.support.simulated_gpu import runtime
from tests.support.simulated_gpu.images import IMAGE_TOKENS
from tests.support.simulated_gpu.process import SimulationFailed, simulator, unavailable_because
from tests.support.simulated_gpu.step import (
    Case,
    fullest_batches,
    generate,
    learn,
    prepared,
    simulate_steps,
    simulated_worker,
)
from workers.memory.device import GIB
from workers.memory.planning.sizes import Kept
from workers.roles.worker import inference_worker, training_worker

pytestmark = pytest.mark.skipif(bool(unavailable_because()), reason=str(unavailable_because()))

LENGTHS = ["data.max_prompt_length=1024", "data.max_response_length=2048", "rollout.n=8"]
REFERENCE = "actor.use_kl_loss=true"
LORA = "model.lora_rank=32"
CRITIC = "critic.model.path=PATH"
REWARD_MODEL = "reward.reward_model.model_path=CLASSIFIER"
# As CUDA reports an H100 and an RTX 4090.
GB_80, GB_24 = 79.1, 23.5


@pytest.fixture(scope="module")
def simulate():
    with simulator() as simulate:
        yield simulate


@pytest.fixture
def case_of(tmp_path):
    def case_of(name, gpus, gib, *overrides, layers=None, tower=None):
        changes = {"num_hidden_layers": layers} if layers else {}
        path = save_zeros(tmp_path / "model", name, tower=tower, **changes)
        given = [f"model.path={path}", *LENGTHS, *(text.replace("PATH", path) for text in overrides)]
        if REWARD_MODEL in given:
            classifier = AutoModelForSequenceClassification
            folder = save_zeros(tmp_path / "classifier", name, classifier, num_labels=1, pad_token_id=0, **changes)
            given += ["reward.reward_model.enable=true", REWARD_MODEL.replace("CLASSIFIER", folder)]
        return Case(given, gpus, gib)

    return case_of


def assert_within_the_plan(outcome, gib):
    plan = outcome.plan
    planned = {name: phase.total for name, phase in plan.phases.items()}
    print({name: (round(size / GIB, 1), round(outcome.peaks[name] / GIB, 1)) for name, size in planned.items()})
    print(
        f"planned {plan.peak / GIB:.1f}, simulated {outcome.peak / GIB:.1f}, {plan.updates}, {plan.layout}, {plan.host}"
    )
    assert outcome.out_of_memory_errors == 0
    assert outcome.peak <= plan.peak <= min(1.2 * outcome.peak, gib * GIB)
    assert {name: size for name, size in outcome.peaks.items() if size > planned[name]} == {}
    assert 0.99 * plan.host.offloaded <= outcome.pinned <= plan.host.offloaded


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "gpus", "gib", "overrides", "offloaded", "keeps_engine_weights"),
    [
        ("qwen3-1.7b", 1, GB_80, [REFERENCE], set(), True),
        slow("qwen3-1.7b", 1, GB_80, ["algorithm.adv_estimator=optimal_token_baseline"], set(), True),
        ("qwen2.5-7b", 8, 10, [], {"optimizer", "weights"}, False),
        slow("qwen2.5-7b", 1, 10, [LORA, REFERENCE], {"weights"}, False),
        ("qwen2.5-1.5b", 2, 10, [CRITIC, REWARD_MODEL, "rollout.top_p=0.9"], {"weights"}, False),
    ],
)
def test_two_layers_stay_within_the_plan(
    simulate, case_of, name, gpus, gib, overrides, offloaded, keeps_engine_weights
):
    outcome = simulate(simulate_steps, case_of(name, gpus, gib, *overrides, layers=2))
    assert_within_the_plan(outcome, gib)
    layout = outcome.plan.layout
    assert ({part.kind for part in layout.offloaded}, layout.keeps_engine_weights) == (offloaded, keeps_engine_weights)
    for operation in ("_flash_attention_backward", "fused_adamw", "triton._attend", "graph replay"):
        assert any(operation in name for name in outcome.operations), operation


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gpus", "gib", "overrides", "least_tokens"),
    [
        ("qwen3-1.7b", 1, GB_80, [REFERENCE], 3072),
        ("qwen2.5-1.5b", 8, GB_24, [REFERENCE], 3072),
        ("qwen3-4b", 8, GB_24, [], 4096),
        ("qwen2.5-7b", 8, GB_24, [], 3072),
        ("qwen2.5-7b", 1, GB_80, [], 3072),
        ("qwen2.5-7b", 8, GB_80, [], 6144),
        ("qwen2.5-7b", 1, GB_24, [LORA], 3072),
        ("qwen2.5-1.5b", 1, GB_80, [CRITIC, REFERENCE], 4096),
    ],
)
def test_whole_models_stay_within_the_plan(simulate, case_of, name, gpus, gib, overrides, least_tokens):
    outcome = simulate(simulate_steps, case_of(name, gpus, gib, *overrides))
    assert_within_the_plan(outcome, gib)
    assert outcome.plan.updates["actor"].token_budget >= least_tokens
    # The cache fills whatever generation leaves, so the overall peak alone would hide a wasteful plan for the update.
    assert outcome.plan.phases["update_actor"].total <= 1.2 * outcome.peaks["update_actor"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gpus", "overrides"),
    [
        ("llama-3.1-8b", 4, ["actor.fsdp_config.fsdp_size=2", "rollout.free_cache_engine=false"]),
        ("qwen3-30b-a3b", 8, []),
        ("gemma-2-2b", 1, [REFERENCE]),
        ("qwen3.5-9b", 8, []),
        ("qwen2.5-7b", 1, ["model.fp32_output_layer=true", "rollout.temperature=0.7", "actor.entropy_coeff=0.01"]),
        ("qwen2.5-1.5b", 2, ["actor.fsdp_config.dtype=float32", "rollout.dtype=float32", "rollout.enforce_eager=true"]),
        ("qwen3-1.7b", 2, [LORA, CRITIC, "critic.model.lora_rank=8", "rollout.n=32", "rollout.max_num_seqs=64"]),
        ("qwen3-4b", 1, ["data.max_response_length=15000", "model.enable_gradient_checkpointing=true"]),
    ],
)
def test_other_architectures_and_settings_stay_within_the_plan(simulate, case_of, name, gpus, overrides):
    outcome = simulate(simulate_steps, case_of(name, gpus, 44, *overrides, layers=4))
    assert outcome.out_of_memory_errors == 0 and outcome.peak <= outcome.plan.peak
    assert {name: size for name, size in outcome.peaks.items() if size > outcome.plan.phases[name].total} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "teacher", "gpus", "gib", "loss", "offloads_teacher"),
    [
        ("qwen2.5-0.5b", "qwen2.5-7b", 2, GB_24, ["loss_mode=k1", "use_policy_gradient=true"], False),
        ("qwen3-1.7b", "qwen3-4b", 1, GB_80, ["loss_mode=forward_kl_topk", "topk=1024"], False),
        ("qwen2.5-0.5b", "qwen2.5-7b", 2, GB_24, ["loss_mode=forward_kl_topk"], True),
    ],
)
def test_a_run_with_a_teacher_stays_within_the_plan(
    simulate, case_of, tmp_path, name, teacher, gpus, gib, loss, offloads_teacher
):
    """The teacher is whole, and the student has two layers."""
    path = save_zeros(tmp_path / "teacher", teacher)
    overrides = ["distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={path}"]
    overrides += [f"distillation.distillation_loss.{setting}" for setting in [*loss, "log_prob_min_clamp=-10"]]
    overrides += ["distillation.teacher_models.teacher_model.param_offload=true"] if offloads_teacher else []
    outcome = simulate(simulate_steps, case_of(name, gpus, gib, *overrides, layers=2))
    assert_within_the_plan(outcome, gib)
    assert outcome.plan.layout.offloads("teacher", "weights") == offloads_teacher
    assert outcome.plan.phases["teacher"].total <= 1.3 * outcome.peaks["teacher"]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "trained"])
@pytest.mark.parametrize(("name", "gpus", "gib"), [("qwen2.5-vl-7b", 8, GB_24), ("qwen2.5-vl-3b", 1, GB_24)])
def test_a_run_with_images_stays_within_the_plan(simulate, case_of, name, gpus, gib, frozen):
    """Each full-length prompt is nearly all one image."""
    tower = {"depth": 8, "window_size": 504}  # small windows take the same memory, and minutes more to simulate
    overrides = [REFERENCE, f"actor.freeze_vision_tower={frozen}", "actor.ppo_max_token_len_per_gpu=4096"]
    case = case_of(name, gpus, gib, *overrides, "rollout.max_num_batched_tokens=4096", layers=2, tower=tower)
    outcome = simulate(simulate_steps, replace(case, images=ImageUse(most_tokens=IMAGE_TOKENS, most_in_sequence=1)))
    assert_within_the_plan(outcome, gib)
    assert outcome.plan.phases["update_actor"].total <= 1.25 * outcome.peaks["update_actor"]
    assert ("aten.convolution_backward.default" in outcome.operations) != frozen


def start(case):
    with simulated_worker(case):
        pass


@pytest.mark.parametrize(
    ("name", "gib", "host_gib", "words"),
    [
        ("qwen2.5-7b", GB_24, 1024, "The run does not fit: the actor's update needs"),
        ("qwen2.5-72b", GB_80, 1024, "The run does not fit: the actor's update needs"),
        ("qwen2.5-7b", GB_80, 64, "of host memory on a node"),
    ],
)
def test_a_worker_refuses_a_run_before_it_looks_for_weights(simulate, tmp_path, name, gib, host_gib, words):
    with pytest.raises(UserError, match=words):
        simulate(start, Case([f"model.path={save_config(tmp_path, name)}", *LENGTHS], 1, gib, host_gib))


def train_alone(case):
    with simulated_worker(case, training_worker) as (worker, gpu, settings):
        for thoroughly in (False, True):
            learn(worker, settings, thoroughly)
            peaks, _ = worker.sender.send_weights({}, 1)
            worker.trainer.export(Path(settings.actor_rollout_ref.model.path) / "export")
        return worker.device.plan, peaks, gpu.highest + gpu.outside


def generate_alone(case):
    with simulated_worker(case, inference_worker) as (worker, gpu, settings):
        asyncio.run(worker.generator.start_generating(0))
        asyncio.run(generate(worker, settings))
        return worker.device.plan, asyncio.run(worker.generator.start_generating(0)).metrics, gpu.highest + gpu.outside


@pytest.mark.parametrize("role", [slow(train_alone), generate_alone])
def test_a_worker_that_only_trains_or_only_generates_stays_within_its_plan(simulate, case_of, role):
    plan, metrics, peak = simulate(role, case_of("qwen2.5-1.5b", 2, 10, REFERENCE, layers=2))
    assert peak <= plan.peak and metrics
    for name, measured in metrics.items():
        assert measured <= metrics[name.replace("peak_", "planned_")], name


def update_in_three_micro_batches(case):
    with simulated_worker(case, training_worker) as (worker, gpu, settings):
        objective = ActorObjective(settings.actor_rollout_ref.actor, POLICY_LOSSES["vanilla"], 1)
        plan = worker.device.plan
        for batch in (
            Batch.from_rows([[5]], [[6]], [0]),
            next(fullest_batches(settings, plan.updates["actor"].token_budget, 3)),
        ):
            gpu.operations.clear()
            worker.trainer.backward(prepared(batch, objective), objective)
            collectives = [gpu.operations[f"c10d._{name}_base_.default"] for name in ("allgather", "reduce_scatter")]
            worker.trainer.step(1e-6)
        return plan, gpu.highest + gpu.outside, collectives


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gib", "kept", "collectives"),
    [
        ("qwen2.5-1.5b", GB_24, Kept.WEIGHTS_AND_GRADIENT, [5, 5]),
        ("qwen2.5-7b", 40, Kept.WEIGHTS_AND_GRADIENT, [7, 7]),
        ("qwen2.5-7b", GB_24, Kept.WEIGHTS, [7, 21]),
    ],
)
def test_kept_weights_and_gradients_stay_within_the_plan(simulate, case_of, name, gib, kept, collectives):
    case = case_of(name, 8, gib, "actor.ppo_max_token_len_per_gpu=4096", layers=4)
    plan, peak, counted = simulate(update_in_three_micro_batches, case)
    print(f"planned {plan.phases['update_actor'].total / GIB:.1f}, simulated {peak / GIB:.1f}, {plan.updates}")
    assert (plan.updates["actor"].kept, counted) == (kept, collectives)
    assert peak <= plan.phases["update_actor"].total <= 1.2 * peak


def train_on_the_longest_sequence(case):
    """A whole worker, with its engine asleep and the optimizer's state in place."""
    with simulated_worker(case) as (worker, gpu, settings):
        objective = ActorObjective(settings.actor_rollout_ref.actor, POLICY_LOSSES["vanilla"], 1)
        data = settings.data
        asyncio.run(worker.generator.start_generating(0))
        asyncio.run(worker.generator.sleep())
        for prompt_length, response_length in [(1, 1), (data.max_prompt_length, data.max_response_length)]:
            batch = Batch.from_rows([[5] * prompt_length], [[6] * response_length], [0])
            worker.models.score(batch, "actor")
            assert not worker.trainer.backward(prepared(batch, objective), objective).out_of_memory
            worker.trainer.step(1e-6)
        metrics = asyncio.run(worker.generator.start_generating(1)).metrics
        return worker.device.plan, metrics, gpu.out_of_memory_errors


@pytest.mark.slow
def test_7b_trains_on_131072_tokens_on_eight_gpus_with_no_memory_setting(simulate, tmp_path):
    path = save_zeros(tmp_path, "qwen2.5-7b", max_position_embeddings=131072)
    lengths = ["data.max_prompt_length=1024", "data.max_response_length=130048", "rollout.n=8"]
    plan, metrics, errors = simulate(train_on_the_longest_sequence, Case([f"model.path={path}", *lengths], 8, GB_80))
    print(plan.sequence_parallel_sizes, plan.updates, plan.layout, metrics)
    assert errors == 0 and plan.sequence_parallel_sizes["actor"] > 1
    for phase in ("old_log_prob", "update_actor"):
        assert metrics[f"perf/peak_memory_gb/{phase}"] <= metrics[f"perf/planned_memory_gb/{phase}"] < GB_80


def generate_beside_an_intruder(case):
    with simulated_worker(case) as (worker, gpu, settings):
        asyncio.run(worker.generator.start_generating(0))
        gpu.outside = gpu.total - gpu.allocated - GIB // 8  # another program takes nearly all that is free
        asyncio.run(generate(worker, settings))
        return gpu.out_of_memory_errors


def test_generation_goes_on_when_another_program_takes_its_memory(simulate, case_of):
    assert simulate(generate_beside_an_intruder, case_of("qwen2.5-1.5b", 1, 12, layers=1)) > 0


def generate_around_a_sleep(case):
    with simulated_worker(case, inference_worker) as (worker, gpu, settings):
        replays = []
        for _ in range(2):
            gpu.operations.clear()
            asyncio.run(worker.generator.start_generating(0))
            asyncio.run(generate(worker, settings))
            replays.append(gpu.operations["graph replay"])
            asyncio.run(worker.generator.sleep())
        return replays, worker.generator.engine.notes, worker.device.plan.phases["gen"].total, gpu.highest + gpu.outside


@pytest.mark.slow
def test_a_hybrid_model_decodes_under_cuda_graphs_before_and_after_its_states_have_moved(simulate, case_of):
    sizes = ["data.max_prompt_length=64", "data.max_response_length=64", "rollout.max_num_batched_tokens=256"]
    replays, notes, planned, peak = simulate(generate_around_a_sleep, case_of("qwen3.5-9b", 1, GB_24, *sizes, layers=4))
    print(f"planned {planned / GIB:.1f}, simulated {peak / GIB:.1f}, {replays} replays")
    assert min(replays) > 0 and not notes
    assert peak <= planned <= 1.2 * peak


def test_the_host_never_waits_for_the_gpu_to_run_out_of_work(simulate, tmp_path):
    launches = simulate(count_launches, save_zeros(tmp_path, "qwen2.5-0.5b", num_hidden_layers=2))
    assert 1 < launches.steps_with_prefill < launches.steps
    assert (launches.synchronisations, launches.copy_kernels) == (0, 1)


def budgets_over_updates(case):
    """After each update: two with room to spare, one that runs out of memory, and two more with room."""
    with simulated_worker(case) as (worker, gpu, settings):
        objective = ActorObjective(settings.actor_rollout_ref.actor, POLICY_LOSSES["vanilla"], 1)
        budget, budgets = worker.trainer.trained["actor"].budget, []
        for update in range(5):
            batch = prepared(next(fullest_batches(settings, budget.size.token_budget, 2)), objective)
            if update == 2:
                # Another program leaves only what the smaller micro-batches took.
                outside, gpu.outside = gpu.outside, gpu.total - gpu.peak
                assert worker.trainer.backward(batch, objective).out_of_memory
                gpu.outside = outside
                worker.trainer.use_less_memory("actor", 3072)
            worker.trainer.backward(batch, objective)
            worker.trainer.step(1e-6)
            budgets.append(budget.size.token_budget)
        return worker.device.plan, budgets, gpu.highest + gpu.outside


@pytest.mark.slow
def test_a_budget_grows_into_what_the_plan_overstated_and_never_after_running_out(simulate, case_of):
    # The plan allows for 257 copies of a prompt's keys, and these batches have hardly any.
    plan, budgets, peak = simulate(budgets_over_updates, case_of("qwen3-1.7b", 2, GB_24, "rollout.n=256", layers=3))
    first, grown, *after_running_out = budgets
    assert plan.updates["actor"].token_budget == first < grown <= 2 * first
    assert after_running_out == [grown // 2] * 3 and peak <= plan.peak


def misuse(mistake):
    with runtime.install(GIB, 0, workers=2) as gpu:
        weights = torch.ones(1024, device="cuda")
        assert gpu.allocated == 4096
        if mistake == "a tensor on the CPU":
            weights + torch.ones(1024)
        if mistake == "a collective on the CPU":
            torch.distributed.all_reduce(torch.ones(4))
        if mistake == "too much":
            torch.empty(GIB, dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            (2 * weights).sum().item() if mistake == "a read in a graph" else 2 * weights
        weights.untyped_storage().resize_(0)
        if mistake == "a freed tensor":
            weights.sum()
        weights.untyped_storage().resize_(4096)
        graph.replay()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("a tensor on the CPU", "device"),
        ("a collective on the CPU", "was given a tensor on cpu"),
        ("too much", "out of memory"),
        ("a read in a graph", "synchronizing"),
        ("a freed tensor", "was freed"),
        ("a stale graph", "after its tensors had moved"),
    ],
)
def test_the_simulation_catches_what_a_gpu_would(simulate, mistake, words):
    with pytest.raises(SimulationFailed, match=words):
        simulate(misuse, mistake)
