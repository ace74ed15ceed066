"""Images on real FSDP2 ranks, against plain transformers with its own processor."""

from collections import Counter
from functools import cache

import pytest
import torch

from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from rlcore.batching.partition import split_evenly
from rlcore.types import ImageUse, Request, SamplingParams, TrainingRow
from tests.support.modeling.image_models import picture, plain_prompt, save_image_model
from tests.support.modeling.models import open_plain
from tests.support.modeling.vision_models import (
    IMAGE,
    RELATED_ARCHITECTURES,
    TILED_ARCHITECTURES,
    VIDEO,
    VISION_ARCHITECTURES,
    is_text,
    stored_tensors,
)
from tests.support.workers import ReusableWorker, generate, gradients, weights
from tests.workers import test_fsdp
from tests.workers.test_catch_up import attempt
from tests.workers.test_fsdp import OBJECTIVE, keep
from workers.memory.planning.sizes import Kept
from workers.model.loading import convert
from workers.model.vision import vision_modules
from workers.roles.generator import Generator
from workers.roles.models import Models
from workers.roles.trainer import Trainer

CLOSE = {"atol": 3e-5, "rtol": 1e-4}
QUESTION = "u:what is in this one <image> a:"
PROMPTS = {
    "first": (QUESTION, [picture(0)]),
    "same text": (QUESTION, [picture(1)]),
    "three images": ("u:<image><image> or <image> a:", [picture(2, 8, 20), picture(0), picture(3, 16, 16)]),
    "text": ("u:one two a:", []),
}
# Each has a prompt, a response and a group. The third row is in the group of the first two, with another image.
ROWS = [
    ("first", [5, 6, 7], 0),
    ("first", [5, 9], 0),
    ("same text", [5, 6, 7], 0),
    ("three images", [8, 62, 4, 3], 1),
    ("text", [11, 12], 2),
]
# The text is so long that a second worker gets it alone.
ONE_RANK_HAS_TEXT = [*ROWS[:3], ("text", list(range(3, 50)) * 2, 1)]


@pytest.fixture(scope="module")
def image_path(tmp_path_factory):
    return cache(lambda architecture: save_image_model(tmp_path_factory.mktemp(architecture), architecture))


def load(group, path, *overrides):
    return test_fsdp.load(group, path, *overrides, longest=160, images=ImageUse())


def prompt_of(path, name):
    return plain_prompt(path, *PROMPTS[name])


def batch_of(path, rows):
    """Row i has the advantage i - 0.7."""
    episodes = []
    for name, response, _ in rows:
        prompt, length = prompt_of(path, name), len(response)
        episodes.append(
            [TrainingRow(prompt.ids, response, [True] * length, [0.0] * length, [0] * length, images=prompt.images)]
        )
    batch = Batch.from_training_rows(episodes, [group for *_, group in rows])
    return OBJECTIVE.prepare(batch.with_columns(advantages=batch.per_token(torch.arange(len(rows)) - 0.7)), 0)


def plain_logprobs(model, prompt, response, temperature=1.0):
    logits = model(**prompt.forward_arguments(response), use_cache=False).logits[0, len(prompt.ids) - 1 : -1]
    placeholders = [IMAGE] if model.config.model_type in TILED_ARCHITECTURES else [IMAGE, VIDEO]
    logits = logits.float().index_fill(1, torch.tensor(placeholders), -torch.inf)
    return (logits / temperature).log_softmax(1)[range(len(response)), response]


def plain_step(path, rows, model=None):
    """The log-probs, and the gradient of each parameter."""
    model = model or open_plain(path)
    logprobs = [plain_logprobs(model, prompt_of(path, name), response) for name, response, _ in rows]
    torch.cat([(0.7 - row) * each for row, each in enumerate(logprobs)]).mean().backward()
    found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    return torch.cat(logprobs).detach(), found


def assert_step_is_plain(group, path, rows, trains_tower=True):
    logprobs, want = plain_step(path, rows)
    assert any(gradient.abs().max() > 1e-3 for name, gradient in want.items() if not is_text(name))
    want = {name: gradient if trains_tower or is_text(name) else 0 * gradient for name, gradient in want.items()}
    batch = batch_of(path, rows)
    torch.testing.assert_close(group.call(Models.score, batch, "actor"), logprobs, **CLOSE)
    group.call(Trainer.backward, batch, OBJECTIVE)
    for rank_gradients in group.call(ReusableWorker.run, gradients):
        torch.testing.assert_close(rank_gradients, want, **CLOSE)


def slow_unless(is_quick, *values):
    return pytest.param(*values, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("architecture", VISION_ARCHITECTURES)
@pytest.mark.parametrize("workers", [1, 2])
def test_a_step_is_that_of_plain_transformers(group_of, image_path, architecture, workers):
    path = image_path(architecture)
    group = load(group_of(workers), path)
    assert_step_is_plain(group, path, ROWS)
    group.call(Trainer.step, 0.0)
    assert_step_is_plain(group, path, ONE_RANK_HAS_TEXT)


def test_the_second_worker_has_no_image_in_the_test_above(image_path):
    for architecture in VISION_ARCHITECTURES:
        batch = batch_of(image_path(architecture), ONE_RANK_HAS_TEXT)
        assert [bool(batch.select(rows).images) for rows in split_evenly(batch, 2)] == [True, False]


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        slow_unless(True, "qwen3_vl", ["actor.ulysses_sequence_parallel_size=2"]),
        slow_unless(False, "idefics3", ["actor.ulysses_sequence_parallel_size=2"]),
        slow_unless(
            False, "qwen3_vl", ["actor.ppo_max_token_len_per_gpu=1", "model.enable_gradient_checkpointing=true"]
        ),
        slow_unless(False, "qwen2_5_vl", ["actor.ppo_max_token_len_per_gpu=40", "actor.fsdp_config.fsdp_size=1"]),
    ],
)
def test_the_layout_does_not_change_the_step(group_of, image_path, architecture, overrides):
    path = image_path(architecture)
    assert_step_is_plain(load(group_of(2), path, *overrides), path, ROWS)


def test_rows_share_a_prefix_only_as_far_as_their_images_agree(image_path):
    path = image_path("qwen3_vl")
    prompt = prompt_of(path, "first")
    same, other = (batch_of(path, [("first", [5], 0), (name, [6], 0)]) for name in ("first", "same text"))
    assert torch.equal(same.token_ids, other.token_ids)
    assert same.repeated_lengths.tolist() == [0, len(prompt.ids)]
    assert other.repeated_lengths.tolist() == [0, prompt.images[0].start]
    assert len(pack(same).token_ids) == len(prompt.ids)
    assert len(pack(other).token_ids) == 2 * len(prompt.ids) - prompt.images[0].start


@pytest.mark.parametrize(
    ("architecture", "frozen_by"),
    [
        slow_unless(True, "qwen2_5_vl", None),
        slow_unless(True, "qwen2_5_vl", "actor.freeze_vision_tower=true"),
        slow_unless(False, "idefics3", None),
        slow_unless(False, "idefics3", "actor.freeze_vision_tower=true"),
        slow_unless(False, "qwen3_vl", "model.lora_rank=2"),
    ],
)
def test_an_export_has_the_trained_tower_or_the_starting_one(group_of, image_path, tmp_path, architecture, frozen_by):
    path = image_path(architecture)
    group = load(group_of(2), path, *filter(None, [frozen_by]))
    if frozen_by == "model.lora_rank=2":
        group.call(Trainer.backward, batch_of(path, ROWS), OBJECTIVE)
    else:
        assert_step_is_plain(group, path, ROWS, trains_tower=not frozen_by)
    group.call(Trainer.step, 0.01)
    group.call(Trainer.export, tmp_path)

    before, after = stored_tensors(path), stored_tensors(tmp_path)
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any(map(is_text, changed))
    assert all(map(is_text, changed)) == bool(frozen_by)
    exported = open_plain(tmp_path)
    torch.testing.assert_close(dict(exported.named_parameters()), group.call(ReusableWorker.run, weights)[0])
    logprobs = group.call(Models.score, batch_of(path, ROWS), "actor")
    torch.testing.assert_close(logprobs, plain_step(path, ROWS, exported)[0], atol=1e-4, rtol=1e-4)


def assert_samples_are_plain(group, path, model, names, temperature=3.0):
    """So hot a policy would sample a placeholder within these many tokens, if it could."""
    prompts = [prompt_of(path, name) for name in names]
    sampling = SamplingParams(20, temperature=temperature)
    requests = [Request(seed, prompt.ids, sampling, seed, images=prompt.images) for seed, prompt in enumerate(prompts)]
    completions = generate(group, requests)
    for prompt, completion in zip(prompts, completions, strict=True):
        with torch.no_grad():
            want = plain_logprobs(model, prompt, completion.token_ids, temperature)
        assert completion.logprobs == pytest.approx(want.tolist(), abs=1e-4)
    return completions


def watch_images(worker):
    """Counts from now on how often the worker processes an image, and how often any of its towers runs."""
    worker.device.counts = counts = Counter()
    processor = worker.device.images._processor
    process = processor.pixel_inputs
    processor.pixel_inputs = lambda file: counts.update(["processed"]) or process(file)
    models = {name: sharded.model for name, sharded in worker.models.sharded.items()}
    for name, model in (models | {"engine": worker.generator.engine.core.model}).items():
        tower = next(iter(vision_modules(model).values()))
        tower.register_forward_hook(lambda *_, name=name: counts.update([name]))


def image_counts(group):
    return group.call(ReusableWorker.run, lambda worker: dict(worker.device.counts))[0]


@pytest.mark.parametrize("architecture", VISION_ARCHITECTURES)
def test_the_native_engine_samples_as_plain_transformers_does(group_of, image_path, tmp_path, architecture):
    path = image_path(architecture)
    # A prefill pass of 9 tokens ends inside each image.
    group = load(group_of(1), path, "rollout.max_num_batched_tokens=9", "rollout.speculative_drafts=true")
    group.call(ReusableWorker.run, watch_images)
    group.call(Generator.start_generating, 0)
    names = ["first", "first", "first", "same text", "text", "three images", "three images"]
    completions = assert_samples_are_plain(group, path, open_plain(path), names)
    first = prompt_of(path, "first")
    assert [each.cached_tokens for each in completions[1:3]] == [len(first.ids) - 1] * 2
    assert completions[3].cached_tokens <= first.images[0].start
    assert image_counts(group) == {"processed": 4, "engine": 4}

    group.call(Generator.sleep)
    group.call(Trainer.backward, batch_of(path, ROWS), OBJECTIVE)
    group.call(Trainer.step, 0.02)
    group.call(Trainer.export, tmp_path)
    group.call(Generator.start_generating, 1)
    assert_samples_are_plain(group, path, open_plain(tmp_path), ["same text", "first"])
    assert image_counts(group) == {"processed": 4, "engine": 6, "actor": 4}


def test_a_frozen_tower_encodes_an_image_once_for_all_of_a_workers_models(group_of, image_path):
    path = image_path("qwen3_vl")
    group = load(group_of(1), path, "actor.freeze_vision_tower=true", "actor.use_kl_loss=true")
    group.call(ReusableWorker.run, watch_images)
    group.call(Generator.start_generating, 0)
    assert_samples_are_plain(group, path, open_plain(path), list(PROMPTS))
    group.call(Generator.sleep)
    reference = group.call(Models.score, batch_of(path, ROWS), "reference")
    torch.testing.assert_close(reference, plain_step(path, ROWS)[0], **CLOSE)
    assert_step_is_plain(group, path, ROWS, trains_tower=False)
    assert image_counts(group) == {"processed": 4, "engine": 4}


def test_a_sequence_with_images_goes_on_after_it_has_lost_its_cache(group_of, image_path):
    def shrink_cache(worker):
        core = worker.generator.engine.core
        core.allocate_cache(core._sizer.fewest_pages)

    path = image_path("qwen2_5_vl")
    group = load(group_of(1), path)
    group.call(Generator.start_generating, 0)
    group.call(ReusableWorker.run, shrink_cache)
    assert_samples_are_plain(group, path, open_plain(path), [*PROMPTS] * 3)
    assert group.call(ReusableWorker.run, lambda worker: worker.generator.engine.core.scheduler.preemptions)[0]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", RELATED_ARCHITECTURES)
def test_the_other_models_that_take_images_sample_and_train_as_in_plain_transformers(
    group_of, image_path, architecture
):
    path = image_path(architecture)
    group = load(group_of(1), path)
    group.call(Generator.start_generating, 0)
    assert_samples_are_plain(group, path, open_plain(path), list(PROMPTS))
    group.call(Generator.sleep)
    assert_step_is_plain(group, path, ROWS)


@pytest.mark.slow
def test_a_critic_and_a_teacher_see_the_images_through_their_own_towers(group_of, image_path, tmp_path):
    def fill_value_layer(worker):
        worker.models.sharded["critic"].model.get_output_embeddings().weight.detach().fill_(0.1)

    path = image_path("qwen3_vl")
    other_path = save_image_model(tmp_path, "qwen3_vl", seed=1)
    teacher = ["distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={other_path}"]
    critic = ["algorithm.adv_estimator=gae", f"critic.model.path={other_path}", "critic.fsdp.dtype=float32"]
    group = load(group_of(2), path, "actor.freeze_vision_tower=true", *teacher, *critic)
    group.call(ReusableWorker.run, fill_value_layer)
    batch = batch_of(path, ROWS)
    torch.testing.assert_close(group.call(Models.score, batch, "actor"), plain_step(path, ROWS)[0], **CLOSE)
    (logprobs,) = group.call(Models.score_as_teacher, batch, "teacher", False)
    torch.testing.assert_close(logprobs, plain_step(other_path, ROWS)[0], **CLOSE)

    body, values = open_plain(other_path).model, []
    for name, response, _ in ROWS:
        prompt = prompt_of(path, name)
        hidden = body(**prompt.forward_arguments(response)).last_hidden_state[0, len(prompt.ids) - 1 : -1]
        values.append(0.1 * hidden.detach().sum(1))
    torch.testing.assert_close(group.call(Models.score, batch, "critic"), torch.cat(values), **CLOSE)


@pytest.mark.slow
def test_a_rank_that_runs_out_of_memory_on_an_image_leaves_no_other_waiting(group_of, image_path):
    path = image_path("qwen3_vl")
    group = keep(load(group_of(2), path, "actor.ppo_max_token_len_per_gpu=1"), Kept.NOTHING)
    call = (batch_of(path, [ROWS[4], ROWS[4], ROWS[0], ROWS[3]]), OBJECTIVE, "actor")
    group.call(ReusableWorker.run, attempt, *call, {})  # it fills the cache of pixel values
    without_images, with_images = group.call(ReusableWorker.run, attempt, *call, {})
    assert without_images.collectives == with_images.collectives
    for allocation in range(20, with_images.allocations, with_images.allocations // 12):
        attempts = group.call(ReusableWorker.run, attempt, *call, {1: allocation})
        assert [each.out_of_memory for each in attempts] == [False, True]
        assert [each.collectives for each in attempts] == [with_images.collectives] * 2
    group.call(ReusableWorker.run, lambda worker: worker.trainer.actor.model.zero_grad())
    assert_step_is_plain(group, path, ROWS)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("architecture", VISION_ARCHITECTURES)
@pytest.mark.parametrize(
    ("workers", "kind"), [slow_unless(False, 2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu(bfloat16=True))]
)
def test_bfloat16_stays_near_float32(group_of, image_path, workers, kind, architecture, is_frozen):
    """On a GPU this has compiled layers and CUDA graphs too."""
    path = image_path(architecture)
    overrides = [f"actor.freeze_vision_tower={is_frozen}", "actor.use_kl_loss=true"]
    group = test_fsdp.load_computing_in_bfloat16(group_of(workers, kind), path, *overrides, images=ImageUse())
    group.call(Generator.start_generating, 0)
    prompts = [prompt_of(path, name) for name in PROMPTS]
    requests = [Request(n, prompt.ids, SamplingParams(20), n, images=prompt.images) for n, prompt in enumerate(prompts)]
    completions = generate(group, requests)
    group.call(Generator.sleep)
    rows = [(name, each.token_ids, each.request_id) for name, each in zip(PROMPTS, completions, strict=True)]
    batch = batch_of(path, rows)
    exact, want = plain_step(path, rows)
    scored = [group.call(Models.score, batch, name) for name in ("actor", "reference")]
    for logprobs in (torch.tensor([each.logprobs for each in completions]).flatten(), *scored):
        assert 0 < (logprobs - exact).abs().mean() < 0.03

    group.call(Trainer.backward, batch, OBJECTIVE)
    got = group.call(ReusableWorker.run, gradients)[0]
    plain_model = open_plain(path)
    convert(plain_model.parameters(), torch.device("cpu"), torch.bfloat16)
    _, rounded = plain_step(path, rows, plain_model)
    for in_decoder in (True, False):
        names = [name for name in want if is_text(name) == in_decoder]
        own, plain, exact = (torch.cat([each[name].flatten() for name in names]) for each in (got, rounded, want))
        if is_frozen and not in_decoder:
            assert not own.any()
        else:  # Rounding changes the tiny Qwen3.5's gradient by a fifth, in plain transformers too.
            assert (own - exact).norm() < 1.5 * (plain - exact).norm()
