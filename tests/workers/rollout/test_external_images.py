"""Images on vLLM, against plain transformers with the placeholders masked."""

import asyncio
import threading
from dataclasses import replace

import pytest
import ray
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from rlcore.errors import UserError
from rlcore.images.processor import ImageProcessor
from rlcore.settings.schema.roles import ModelSettings
from rlcore.types import ImageUse, Request, SamplingParams
from tests.support.engines import DEVICE, LONGEST, SIZES, on, running
from tests.support.modeling.image_models import picture, plain_prompt, save_image_model
from tests.support.modeling.vision_models import IMAGE, VIDEO, is_text, make_vision_model
from tests.support.settings import settings_of
from workers.model.loading import open_model
from workers.rollout.external.engine import ExternalEngine
from workers.rollout.external.images import RequestImages
from workers.weight_sync.buckets import WeightSyncError, in_buckets

ROUNDING = 2e-4 if DEVICE == "cpu" else 1e-2
QUESTION = "<image>" + "1+2=" * 20  # it fills two blocks of the prefix cache


class Bed:
    """A running engine, and the model that it has the weights of."""

    def __init__(self, engine, path, architecture, options):
        self.engine, self.path, self.architecture, self.options = engine, path, architecture, options
        self.masked = [IMAGE] if architecture == "idefics3" else [IMAGE, VIDEO]

    def make_model(self, tower_seed=1):
        model, other = (make_vision_model(self.architecture, seed, **SIZES) for seed in (1, tower_seed))
        model.load_state_dict({name: p for name, p in other.state_dict().items() if not is_text(name)}, strict=False)
        with torch.no_grad():  # unless they are masked, the placeholders are often the likeliest tokens
            model.get_output_embeddings().weight[self.masked] *= 6
        return model

    async def load(self, model, version, leave_out=None):
        tensors = ((name, tensor) for name, tensor in model.named_parameters() if name != leave_out)
        await self.engine.load_weights([list(bucket) for bucket in in_buckets(tensors, 70_000)], version)
        self.model = model

    def prompt(self, text, *files):
        return plain_prompt(self.path, text, files, **self.options)

    def ask(self, number, prompt, sampling):
        return self.engine.generate(Request(number, prompt.ids, sampling, number, images=prompt.images))

    def answers(self, prompts, sampling):
        async def gather():
            return await asyncio.gather(*(self.ask(number, each, sampling) for number, each in enumerate(prompts)))

        completions = asyncio.run(gather())
        for prompt, completion in zip(prompts, completions, strict=True):
            self.check(prompt, completion, sampling)
        return completions

    @torch.no_grad()
    def logits(self, prompt, response):
        return self.model(**prompt.forward_arguments(response)).logits[0, len(prompt.ids) - 1 : -1]

    def check(self, prompt, completion, sampling):
        response = completion.token_ids
        assert len(response) == sampling.max_tokens and not set(response) & set(self.masked)
        rows = []
        for place, logits in enumerate(self.logits(prompt, response)):
            earlier = torch.tensor([prompt.ids + response[:place]])
            scores = logits.index_fill(0, torch.tensor(self.masked), -torch.inf)[None]
            scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(earlier, scores)
            scores = scores / (sampling.temperature or 1)
            if sampling.top_k > 0:
                scores = TopPLogitsWarper(sampling.top_p)(earlier, TopKLogitsWarper(sampling.top_k)(earlier, scores))
            rows.append(scores[0].log_softmax(0))
        want = torch.stack(rows)
        assert completion.logprobs == pytest.approx(want[range(len(response)), response].tolist(), abs=ROUNDING)
        if sampling.temperature == 0:
            assert response == want.argmax(1).tolist()
        if sampling.records_kept_sets:
            assert completion.kept_sets.to_lists() == [row.isfinite().nonzero()[:, 0].tolist() for row in want]


@pytest.fixture(
    scope="module",
    params=[
        on("vllm", 1, "qwen2_5_vl", slow=True),
        on("vllm", 1, "qwen3_vl", slow=True),
        on("vllm", 1, "idefics3", slow=True),
        on("vllm", 2, "qwen2_5_vl", slow=True),
    ],
)
def started(request, cluster, tmp_path_factory):
    name, devices, architecture = request.param
    path = save_image_model(tmp_path_factory.mktemp(architecture), architecture, **SIZES)
    options = {} if architecture == "idefics3" else {"size": {"shortest_edge": 128, "longest_edge": 400}}
    # Prefills of 64 tokens cut through images.
    overrides = ["rollout.top_p=0.9", "rollout.max_num_batched_tokens=64"]
    with running(
        name, devices, path, *overrides, images=ImageUse(options, most_tokens=32, most_in_sequence=3)
    ) as engine:
        yield Bed(engine, path, architecture, options)


@pytest.fixture
def bed(started):
    async def reset():
        await started.engine.sleep()
        await started.load(started.make_model(), 0)
        await started.engine.wake()
        await started.engine.resume()

    asyncio.run(reset())
    return started


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(24, 0.7),
        SamplingParams(24, 0),
        SamplingParams(24, 1.3, top_k=6, top_p=0.9, repetition_penalty=1.3, replay=True),
    ],
    ids=["plain", "greedy", "truncated"],
)
def test_logprobs_are_the_models_without_the_placeholders(bed, sampling):
    several = bed.prompt("1<image>2<image><image>3", picture(2, 40, 23), picture(3, 9, 31), picture(2, 40, 23))
    prompts = [bed.prompt(QUESTION, picture(0)), bed.prompt(QUESTION, picture(1)), several, bed.prompt("1+2=")] * 2
    completions = bed.answers(prompts, sampling)
    likeliest = [
        bed.logits(prompt, each.token_ids).argmax(1) for prompt, each in zip(prompts, completions, strict=True)
    ]
    assert set(torch.cat(likeliest).tolist()) & set(bed.masked)  # so the mask had work to do


def test_the_prefix_cache_tells_images_apart(bed):
    prompts = [bed.prompt(QUESTION, picture(seed)) for seed in (0, 1, 0)]
    assert prompts[0].ids == prompts[1].ids
    first, other, again = (bed.answers([prompt], SamplingParams(4))[0] for prompt in prompts)
    assert first.cached_tokens == other.cached_tokens == 0 and again.cached_tokens >= 64


def test_after_a_sync_an_image_goes_through_the_new_tower(bed):
    """The engine stays awake, since sleep would empty its caches anyway."""
    prompts = [bed.prompt(QUESTION, picture(0))]
    before = bed.answers(prompts, SamplingParams(8))[0]
    asyncio.run(bed.load(bed.make_model(tower_seed=2), 1))
    after = bed.answers(prompts, SamplingParams(8))[0]
    assert after.logprobs != pytest.approx(before.logprobs, abs=0.02)


def test_a_sync_that_lacks_a_tensor_of_the_tower_fails(bed):
    name = next(name for name, _ in bed.model.named_parameters() if not is_text(name))
    with pytest.raises(WeightSyncError, match=name):
        asyncio.run(bed.load(bed.model, 1, leave_out=name))


def test_requests_keep_their_images_through_a_pause_and_a_sleep(bed):
    prompts = [bed.prompt(QUESTION, picture(seed)) for seed in (0, 1)]
    sampling = SamplingParams(300)

    async def interrupt():
        tasks = [asyncio.ensure_future(bed.ask(number, prompt, sampling)) for number, prompt in enumerate(prompts)]
        for number in (2, 3):
            await bed.ask(number, prompts[number % 2], SamplingParams(3))
        await bed.engine.pause()
        await bed.engine.resume()
        await bed.ask(4, prompts[0], SamplingParams(3))
        await bed.engine.sleep()
        await bed.load(bed.model, 1)
        await bed.engine.wake()
        return await asyncio.gather(*tasks)

    for prompt, completion in zip(prompts, asyncio.run(interrupt()), strict=True):
        assert set(completion.weight_versions) == {0, 1}
        bed.check(prompt, completion, sampling)


def test_pixel_values_that_vllm_has_dropped_are_sent_again(bed):
    def drop(server):  # vLLM's front end is not told
        llm = server._backend._llm
        asyncio.run_coroutine_threadsafe(llm.engine_core.reset_mm_cache_async(), llm.output_handler.get_loop()).result()

    prompts = [bed.prompt(QUESTION, picture(0))] * 3
    bed.answers(prompts, SamplingParams(4))
    ray.get(bed.engine.server.__ray_call__.remote(drop))
    bed.answers(prompts, SamplingParams(4))


def test_other_placeholders_than_the_towers_outputs_are_an_error_that_the_engine_survives(bed):
    small, wide = bed.prompt(QUESTION, picture(0, 8, 8)), bed.prompt(QUESTION, picture(0, 48, 8))
    for tokens, file in [(small, wide), (wide, small)]:
        image = replace(tokens.images[0], file=file.images[0].file, digest=file.images[0].digest)
        with pytest.raises(UserError, match="image 1 of a prompt"):
            bed.answers([replace(tokens, images=(image,))], SamplingParams(4))
    with pytest.raises(RuntimeError, match="belongs to none"):
        bed.answers([replace(small, images=())], SamplingParams(4))
    bed.answers([small, wide], SamplingParams(4))


def test_a_groups_image_is_processed_once_and_off_the_event_loop(tmp_path, monkeypatch):
    path = save_image_model(tmp_path, "idefics3")
    prompts = [plain_prompt(path, "<image>1", [picture(seed)]) for seed in range(40) for _ in range(3)]
    threads, pixel_inputs = [], ImageProcessor.pixel_inputs

    def noting_thread(self, file):
        threads.append(threading.current_thread())
        return pixel_inputs(self, file)

    monkeypatch.setattr(ImageProcessor, "pixel_inputs", noting_thread)
    images = RequestImages(ModelSettings(path=path), ImageUse(), torch.float32)

    async def process():
        requests = [Request(0, each.ids, SamplingParams(1), 0, images=each.images) for each in prompts]
        running = await asyncio.gather(*map(images.process, requests))
        await images.process(requests[0])  # it is no longer among the recent ones, and another request holds it
        return running

    for prompt, (image,) in zip(prompts, asyncio.run(process()), strict=True):
        assert torch.equal(image.pixel_inputs["pixel_values"], prompt.processed["pixel_values"])
    assert len(threads) == 40 and threading.current_thread() not in threads


def test_sglang_refuses_images(tmp_path):
    path = save_image_model(tmp_path, "qwen2_5_vl")
    settings = settings_of(f"model.path={path}", "rollout.name=sglang").actor_rollout_ref
    model = open_model(settings.model, with_vision=True)
    with pytest.raises(UserError, match="images, which sglang"):
        ExternalEngine(model, None, settings, LONGEST, None, None, None, ImageUse())
