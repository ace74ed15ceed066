"""Compiled layers. Tracing is the same on any device, so most tests leave out Inductor's code generation."""

import asyncio
import gc
import os
import stat
import weakref
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
from torch.utils.checkpoint import checkpoint

from benchmarks.graph_breaks import count_graph_breaks
from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from rlcore.settings.schema.roles import ModelSettings
from rlcore.types import SamplingParams
from tests.support.modeling.models import make_model, open_plain
from tests.workers.model.test_model import (
    BATCH,
    OPENED_PROMPTS,
    SHARED_PREFIX_BATCH,
    assert_same_values_and_gradients,
    packed_logprobs,
)
from tests.workers.rollout.test_native_engine import answers, assert_plain, build, requests_of
from workers.fsdp.scorers import TokenScorer
from workers.model import plain_attention
from workers.model.attention import route_attention
from workers.model.compiling import compile_layers, keep_compiled_code, padded_token_count
from workers.model.head import LogitTransform, run_body
from workers.model.loading import convert, decoder_layers, open_model
from workers.model.lora import Adapters
from workers.model.packed_attention import PackedAttention
from workers.model.policy_head import PolicyHead

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def compiled(monkeypatch):
    """`compiled(model, backend)` routes the model's attention and compiles its layers."""
    torch._dynamo.reset()
    counters.clear()
    real_compile = torch.compile

    def compiled(model, backend="aot_eager"):
        monkeypatch.setattr(torch, "compile", partial(real_compile, backend=backend))
        route_attention(model)
        compile_layers(model)
        return model

    return compiled


def graphs():
    assert not counters["graph_break"]
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("model_type", "trains"), [("qwen2", False), slow("qwen2", True), slow("qwen3", False)])
def test_a_layer_has_no_graph_break(model_type, trains):
    assert count_graph_breaks(model_type, trains) == 0


@pytest.mark.slow
def test_the_count_sees_a_graph_break(monkeypatch):
    from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

    torch._dynamo.reset()
    monkeypatch.setattr(Qwen2MLP, "forward", torch.compiler.disable(Qwen2MLP.forward))
    assert count_graph_breaks("qwen2") > 0


@pytest.mark.parametrize(("architecture", "backend"), [("qwen3", "aot_eager"), slow("qwen2", "inductor")])
def test_one_graph_serves_every_layer_and_layout_with_the_plain_gradient(compiled, model_path, architecture, backend):
    path = model_path(architecture, num_hidden_layers=3)
    model = compiled(open_model(ModelSettings(path=path)), backend)
    as_long_as_a_head = Batch.from_rows([[3, 4, 5, 6]], [[7, 8, 9, 10, 11]], [0])
    for batch in (as_long_as_a_head, BATCH.select([0, 3]), SHARED_PREFIX_BATCH):
        packed_logprobs(model, LogitTransform(), batch)
    assert_same_values_and_gradients(model, packed_logprobs(model, LogitTransform()), open_plain(path))
    assert graphs() == 1


@pytest.mark.slow
def test_a_second_compilation_finds_both_passes_on_the_disk(compiled, model_path):
    path = model_path("qwen2", num_hidden_layers=3)
    for _ in range(2):
        torch._dynamo.reset()
        counters.clear()
        model = compiled(open_model(ModelSettings(path=path)), "inductor")
        assert_same_values_and_gradients(model, packed_logprobs(model, LogitTransform()), open_plain(path))
    assert (counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]) == (2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss"])
def test_recomputed_layers_with_windows_soft_caps_and_sinks(compiled, model_path, architecture, monkeypatch):
    monkeypatch.setattr(plain_attention, "QUERY_BLOCK", 3)
    model = open_model(ModelSettings(path=model_path(architecture)))
    transform = LogitTransform.measure(model)
    for layer in decoder_layers(compiled(model)):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    got = packed_logprobs(model, transform, SHARED_PREFIX_BATCH)
    assert_same_values_and_gradients(model, got, open_plain(model_path(architecture)), OPENED_PROMPTS)


@pytest.mark.slow
def test_adapters_get_the_uncompiled_gradient_and_can_be_switched_off(compiled, model_path):
    """The first layer's keys need no gradient here, and its queries and values do."""
    settings = ModelSettings(path=model_path("qwen2"), lora_rank=4, target_modules=["q_proj", "v_proj"])
    results = []
    for prepare in (route_attention, compiled):
        model = open_model(settings)
        adapters = Adapters(model, settings, seed=0)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.data.normal_(0, 0.2)
        prepare(model)
        with torch.no_grad(), adapters.off():
            without = packed_logprobs(model, LogitTransform())
        logprobs = packed_logprobs(model, LogitTransform())
        results.append([without, logprobs, *torch.autograd.grad(logprobs.sum(), trained)])
        assert (logprobs - without).abs().mean() > 0.01
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)
    assert graphs() > 0


@pytest.mark.slow
def test_the_engine_decodes_through_compiled_layers_after_padded_prefills(compiled, model_path):
    engine, requests = build(model_path("qwen3")), requests_of(SamplingParams(6))
    compiled(engine.core.model)
    engine.core.runner._pads_prefills = True  # as on a GPU
    assert_plain(open_plain(model_path("qwen3")), requests, asyncio.run(answers(engine, requests)))
    assert graphs() == 1


@pytest.mark.parametrize("device", [slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu(bfloat16=True))])
def test_compiled_layers_in_bfloat16_stay_near_the_float32_gradient(compiled, model_path, device):
    """On a GPU, this is FlashAttention inside the operator, between Inductor's kernels."""
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        model = open_model(ModelSettings(path=model_path("qwen2", head_dim=16))).to(device)
        convert(model.parameters(), model.device, dtype)
        if dtype == torch.bfloat16:
            compiled(model, "inductor" if device == "cuda" else "aot_eager")
        scorer = TokenScorer(model, PolicyHead(LogitTransform(), 1.0, 2**20), packs=True, compiled=True)
        scorer(SHARED_PREFIX_BATCH, model.device)[0].sum().backward()
        results.append(torch.cat([parameter.grad.float().flatten() for parameter in model.parameters()]))
    want, got = results
    assert (got - want).norm() < 0.1 * want.norm() and graphs() == 1


@pytest.mark.parametrize("compiles", [False, slow(True)])
def test_a_pass_keeps_its_attention_until_the_backward_pass_and_no_longer(compiled, compiles):
    model = make_model(num_hidden_layers=1)
    (compiled if compiles else route_attention)(model)
    packed = pack(BATCH)
    for _ in range(2):  # the compiler may hold on to the first pass's arguments
        attend = PackedAttention(packed.segments, model.device)
        is_alive = weakref.ref(attend)
        hidden, _ = run_body(model, packed.token_ids, attend, position_ids=packed.positions[None], use_cache=False)
        del attend, _
        hidden.sum().backward()
        del hidden
    gc.collect()
    assert is_alive() is None


def test_token_counts_are_padded_to_few_sizes_and_never_beyond_a_planned_budget():
    sizes = {tokens: padded_token_count(tokens) for tokens in range(1, 16385)}
    assert len(set(sizes.values())) == 40
    assert all(tokens <= size <= max(tokens + 127, tokens * 9 / 8) for tokens, size in sizes.items())
    assert all(padded_token_count(budget) == budget for budget in range(1024, 2**18, 1024))


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # as importing the compiler leaves it
    return tmp_path


def test_compiled_code_goes_to_a_private_folder_in_the_users_cache(cache_home):
    folder = cache_home / "rlcore/compiled"
    folder.mkdir(mode=0o755, parents=True)
    keep_compiled_code()
    assert cache_dir() == str(folder) and stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_the_users_own_cache_folder_is_kept(cache_home, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache_home / "mine"))
    keep_compiled_code()
    assert cache_dir() == str(cache_home / "mine") and not (cache_home / "rlcore").exists()


def test_a_cache_folder_that_cannot_be_made_gives_a_warning_and_a_private_one(cache_home, caplog):
    (cache_home / "rlcore").write_text("a file")
    keep_compiled_code()
    assert [record.msg.code for record in caplog.records] == ["compile_cache_unusable"]
    assert cache_dir() != default_cache_dir() and stat.S_IMODE(os.stat(cache_dir()).st_mode) == 0o700
