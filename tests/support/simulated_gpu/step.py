"""Takes a real worker through a run's calls on the simulated GPU, with the batches that need the most memory."""

import asyncio
import copy
import random
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import workers.fsdp.build
import workers.fsdp.export
import workers.memory.planning.hardware
import workers.roles.trainer
import workers.roles.worker
import workers.rollout.native.build
from rlcore.algorithms.distillation import Divergence, HeldOutKL
from rlcore.algorithms.objective import ActorObjective, CriticObjective
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.batching.batch import Batch
from rlcore.batching.kept_sets import KeptSets
from rlcore.roofline import Rates
from rlcore.settings.names import TOKEN_BASELINES
from rlcore.types import MOST_KEPT_IDS, ImageUse, Request, SamplingParams
from tests.support.settings import settings_of
from tests.support.simulated_gpu import runtime
from tests.support.simulated_gpu.device import CUDA
from tests.support.simulated_gpu.images import batch_with_images, read_grids_on_the_host, with_image
from trainer.estimation.gpus import CONTEXT_BYTES
from workers.cluster.devices import Devices
from workers.cluster.host import WorkerContext
from workers.memory.device import GIB
from workers.memory.planning.plan import MemoryPlan
from workers.model.architecture import inspect_architecture
from workers.model.vision import language_model_class
from workers.roles.hosted import Roles
from workers.roles.models import SCORING_PHASES
from workers.roles.worker import hybrid_worker

_RANDOM = random.Random(0)
STOP_IDS = (2,)  # the student's. Every teacher has another, which takes the most code and memory


@dataclass(frozen=True)
class Case:
    overrides: list[str]
    gpus: int
    gib: float
    host_gib: float = 1024
    images: ImageUse | None = None


@dataclass(frozen=True)
class Outcome:
    """Sizes are in bytes, and include what is outside torch's allocator."""

    plan: MemoryPlan
    peaks: dict[str, int]  # by phase
    peak: int  # start-up included
    pinned: int  # by all the ranks
    out_of_memory_errors: int
    operations: dict[str, int]


class _SameThread(Executor):
    """The simulation is a mode of the thread that entered it."""

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def simulated_worker(case, build_worker=hybrid_worker):
    """Yields the worker, the GPU and the settings."""
    settings = settings_of(*case.overrides)
    roles = Roles.of(settings, settings.data.max_prompt_length + settings.data.max_response_length, case.images)
    teachers = [replace(teacher, student_stop_ids=STOP_IDS, own_stop_ids=(3,)) for teacher in roles.teachers]
    roles = replace(roles, teachers=tuple(teachers))
    gpu = runtime.install(int(case.gib * GIB), CONTEXT_BYTES, case.gpus)
    replace_measurements(case.host_gib)
    if case.images:
        read_grids_on_the_host()
    with gpu:
        yield build_worker(WorkerContext(0, Devices("cuda", 1, case.gpus), CUDA, _SameThread()), roles), gpu, settings


def replace_measurements(host_gib):
    """Those that need values, time or the real host. Writing a model of zeros would only fill the disk."""
    for module in (workers.roles.worker, workers.fsdp.build, workers.rollout.native.build):
        module.inspect_architecture = _inspect_a_narrow_twin
    workers.roles.trainer.measure_rates = lambda *_: Rates(flops=1e15, bandwidth=1e12)
    workers.memory.planning.hardware.host_memory_for_run = lambda _: int(host_gib * GIB)
    workers.fsdp.export.save_model = lambda *_: None


def simulate_steps(case):
    """Two steps, since the second is the first to begin with the optimizer's state."""
    with simulated_worker(case) as (worker, gpu, settings):
        peaks = {}

        def note(status):
            for name, value in status.metrics.items():
                if name.startswith("perf/peak_memory_gb/"):
                    phase = name.rpartition("/")[2]
                    peaks[phase] = max(peaks.get(phase, 0), int(value * GIB))

        note(asyncio.run(worker.generator.start_generating(0)))
        for step in (1, 2):
            asyncio.run(generate(worker, settings))
            if step == 2:  # as a validation's best model and a checkpoint are, with the engine awake
                worker.trainer.export(Path(settings.actor_rollout_ref.model.path) / "export")
                worker.trainer.stage_checkpoint()
            asyncio.run(worker.generator.sleep())
            learn(worker, settings, thoroughly=step == 2)
            note(asyncio.run(worker.generator.start_generating(step)))
        return outcome(worker, gpu, peaks)


def outcome(worker, gpu, peaks):
    return Outcome(
        plan=worker.device.plan,
        peaks=peaks,
        peak=gpu.highest + gpu.outside,
        pinned=gpu.pinned * torch.distributed.get_world_size(),
        out_of_memory_errors=gpu.out_of_memory_errors,
        operations=dict(gpu.operations),
    )


async def generate(worker, settings):
    """Full prefills, the longest sequence as it is prefilled after a preemption, and a full batch of rows."""
    rollout, data = settings.actor_rollout_ref.rollout, settings.data
    sampling = SamplingParams(2, rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k)
    long_prompts = rollout.max_num_batched_tokens // data.max_prompt_length
    prompts = [_tokens(data.max_prompt_length) for _ in range(long_prompts)]
    prompts.append(_tokens(data.max_prompt_length + data.max_response_length - 2))
    prompts += [_tokens(8)] * rollout.max_num_seqs
    contents = map(with_image, prompts) if worker.device.roles.images else ((prompt, ()) for prompt in prompts)
    requests = [Request(number, ids, sampling, number, images=images) for number, (ids, images) in enumerate(contents)]
    completions = [completion async for some in worker.generator.generate(requests) for completion in some]
    assert [len(completion.token_ids) for completion in completions] == [2] * len(requests)


def learn(worker, settings, thoroughly):
    """Without `thoroughly`, on two tokens."""
    plan, actor, limit = worker.device.plan, settings.actor_rollout_ref.actor, settings.data.max_response_length

    def fullest(budget, micro_batches):
        batches = fullest_batches(settings, budget, micro_batches)
        return map(batch_with_images, batches) if worker.device.roles.images else batches

    for name, phase in SCORING_PHASES.items():
        if thoroughly and phase in plan.scoring_budgets:
            for batch in fullest(plan.scoring_budgets[phase], micro_batches=1):
                worker.models.score(_with_many_short_rows(batch) if name == "reward_model" else batch, name)
                if name == "actor" and settings.algorithm.adv_estimator in TOKEN_BASELINES:
                    worker.models.score_as_old_policy(batch, with_squares=True)
    teachers = worker.device.roles.teachers
    for teacher in teachers if thoroughly else ():
        # A teacher's output layer is large, and only a second micro-batch runs its layers with that one gathered.
        for batch in fullest(plan.scoring_budgets[teacher.role], micro_batches=2):
            worker.models.score_as_teacher(batch, teacher.role, True)
    divergence = Divergence(settings.distillation.distillation_loss, STOP_IDS) if teachers else None
    if divergence and thoroughly:
        held_out = HeldOutKL(divergence)
        batch = next(fullest(plan.updates["actor"].token_budget, 1))
        worker.trainer.forward(prepared(batch, held_out, divergence), held_out)
    objectives = {
        "critic": CriticObjective(settings.critic_like_actor, limit),
        "actor": ActorObjective(
            actor,
            POLICY_LOSSES["vanilla"],
            limit,
            actor.kl_loss_coef,
            distillation=divergence,
            replays=settings.actor_rollout_ref.rollout.replays,
        ),
    }
    for role in sorted(plan.updates, reverse=True):
        # An optimizer that is offloaded comes back at a step, and so is there for the mini-batches after the first.
        two_tokens = Batch.from_rows([[5]], [[6]], [0])
        worker.trainer.backward(prepared(two_tokens, objectives[role], divergence), objectives[role], role)
        worker.trainer.step(1e-6, role)
        for batch in fullest(plan.updates[role].token_budget, 2) if thoroughly else ():
            worker.trainer.trained[role].optimizer.adamw.zero_grad()  # as the last mini-batch's step would have
            worker.trainer.backward(prepared(batch, objectives[role], divergence), objectives[role], role)
        if thoroughly:
            worker.trainer.step(1e-6, role)


def fullest_batches(settings, budget, micro_batches):
    """Each micro-batch has exactly the budget, or one longest sequence. The batches have the most of one thing each."""
    prompt, response = settings.data.max_prompt_length, settings.data.max_response_length
    group_size, tokens = settings.actor_rollout_ref.rollout.n, max(budget, prompt + response)
    # Logits; copies of a prompt's keys that are kept for the backward pass; copies that it makes again.
    for prompt_length, response_length in [(1, response), (prompt, prompt // 6), (prompt, 2)]:
        rows, group = [], 0
        for _ in range(micro_batches):
            left = tokens
            while left > prompt_length:
                prompt_ids, group, left = _tokens(prompt_length), group + 1, left - prompt_length
                for _ in range(group_size):
                    if length := min(response_length, left):
                        rows.append((prompt_ids, _tokens(length), group))
                        left -= length
        yield Batch.from_rows(*zip(*rows, strict=True))


def prepared(batch, objective, divergence=None):
    ones = torch.ones(len(batch.loss_mask))
    if divergence:
        batch = batch.with_columns(teacher_logprobs=ones, merges_stops=ones.bool())
    if divergence and (divergence.settings.uses_top_k or isinstance(objective, HeldOutKL)):
        top = torch.ones(len(ones), divergence.settings.topk)
        batch = batch.with_columns(teacher_top_ids=top.int(), teacher_top_logprobs=top)
    if isinstance(objective, ActorObjective) and objective.replays:  # the largest sets, and a penalty
        sets = KeptSets(np.full(len(ones), MOST_KEPT_IDS, np.int16), np.zeros(len(ones) * MOST_KEPT_IDS, np.int32))
        batch = replace(batch, kept_sets=sets, repetition_penalty=1.1)
    names = ("advantages", "sampler_logprobs", "old_logprobs", "ref_logprobs", "values", "returns")
    return objective.prepare(batch.with_columns(**dict.fromkeys(names, ones)), 0)


def _with_many_short_rows(batch):
    """As the driver sends conversations: each in a group of its own, by length. The short ones will be padded."""
    rows = [_tokens(length) for length in sorted([*batch.offsets.diff().tolist()[:4], *[20] * 40])]
    return Batch.from_rows(rows, [[]] * len(rows), range(len(rows)))


def _tokens(count):
    return _RANDOM.choices(range(3, 30000), k=count)


def _inspect_a_narrow_twin(model, *arguments):
    """The trial compares values, so it runs on the CPU, on a model with the same attention and little else."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    text.update({"intermediate_size": 8, "vocab_size": 64, "moe_intermediate_size": 8, "pad_token_id": 0})
    if text is config:
        config.hidden_size = config.num_attention_heads
    else:  # its heads' width follows from its hidden size
        config.vision_config.depth = 1
    with torch.utils._python_dispatch._disable_current_modes():
        twin = language_model_class(config).from_config(config, dtype=torch.float32).eval()
        found = inspect_architecture(twin, *arguments)
    # A convolution's state has the model's type, which the twin does not.
    states = [[replace(s, dtype=model.dtype) if "conv" in s.name else s for s in layer] for layer in found.state_shapes]
    return replace(found, state_shapes=tuple(map(tuple, states)))
