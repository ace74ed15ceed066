"""Packed rows through whole models, and the inspection of architectures, in this process."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from rlcore.batching.batch import Batch
from rlcore.batching.packing import SHORTEST_SHARED_PREFIX, pack
from rlcore.errors import UserError
from rlcore.settings.schema.roles import ModelSettings
from tests.support.modeling import plain
from tests.support.modeling.models import ARCHITECTURES, UNPACKABLE, make_model, open_plain, save_model
from workers.fsdp.scorers import TokenScorer
from workers.model import flash, plain_attention
from workers.model.architecture import inspect_architecture
from workers.model.attention import AttentionCall, ScoreRule, route_attention
from workers.model.head import LogitTransform, run_body
from workers.model.loading import open_model
from workers.model.packed_attention import PackedAttention
from workers.model.policy_head import PolicyHead
from workers.model.recurrent.packed import PackedRecurrence
from workers.model.storage import saving
from workers.model.storage.untrained import Untrained

PROMPTS = [[3, 4, 5, 6, 7, 8, 9]] * 3 + [[10]] + [[11, 12]] * 2
RESPONSES = [[20, 21, 22, 23, 24, 25, 26, 27, 28], [29], [20, 21, 30, 31], [32, 33, 34], [35, 36], [35, 37]]
BATCH = Batch.from_rows(PROMPTS, RESPONSES, [0, 0, 0, 1, 2, 2])
OPENED_PROMPTS = [[*range(40, 40 + SHORTEST_SHARED_PREFIX), *prompt] for prompt in PROMPTS]
SHARED_PREFIX_BATCH = Batch.from_rows(OPENED_PROMPTS, RESPONSES, BATCH.groups.tolist())


def packed_logprobs(model, transform, batch=BATCH):
    packed = pack(batch)
    attend = PackedAttention(packed.segments, model.device)
    recur = PackedRecurrence(packed.segments, model.device)
    hidden, _ = run_body(model, packed.token_ids, attend, recur, position_ids=packed.positions[None], use_cache=False)
    head = PolicyHead(transform, 0.7, chunk_logits=4 * 64)
    return head(model.get_output_embeddings(), hidden[packed.predictors], packed.labels)[0]


def assert_same_values_and_gradients(model, got, reference, prompts=PROMPTS):
    want = torch.cat([plain.logprobs(reference, p, r, 0.7) for p, r in zip(prompts, RESPONSES, strict=True)])
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-5)
    for logprobs in (got, want):
        (logprobs * torch.linspace(-1, 1, len(want))).sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("query_block", [512, 3])
@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - UNPACKABLE))
def test_packed_rows_score_as_each_does_alone(model_path, architecture, query_block, monkeypatch):
    monkeypatch.setattr(plain_attention, "QUERY_BLOCK", query_block)
    model = open_model(ModelSettings(path=model_path(architecture)))
    found = inspect_architecture(model, 64)
    assert found.packs
    route_attention(model)
    assert_same_values_and_gradients(model, packed_logprobs(model, found.logits), open_plain(model_path(architecture)))


@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - UNPACKABLE))
def test_rows_that_share_a_prefix_score_as_each_does_alone(model_path, architecture):
    model = open_model(ModelSettings(path=model_path(architecture)))
    found = inspect_architecture(model, 64)
    route_attention(model)
    got = packed_logprobs(model, found.logits, SHARED_PREFIX_BATCH)
    assert_same_values_and_gradients(model, got, open_plain(model_path(architecture)), OPENED_PROMPTS)


def test_a_token_that_responses_begin_with_alike_is_scored_once_and_trains_for_each(model_path):
    model, head, counts = open_model(ModelSettings(path=model_path())), PolicyHead(LogitTransform(), 0.7, 4 * 64), []

    def counting(layer, hidden, labels):
        counts.append(len(labels))
        return head(layer, hidden, labels)

    got, _ = TokenScorer(model, counting, packs=True)(BATCH, model.device)
    assert_same_values_and_gradients(model, got, open_plain(model_path()))
    beginnings = {(*p, *r[: end + 1]) for p, r in zip(PROMPTS, RESPONSES, strict=True) for end in range(len(r))}
    assert counts == [len(beginnings)] and len(beginnings) < len(got)


@pytest.mark.parametrize(
    ("architecture", "words"),
    [("bloom", "one sequence at a time"), ("lfm2", "recurrent state"), ("gemma2", "sliding window and soft-capped")],
)
def test_start_up_says_what_is_special_about_a_model(architecture, words):
    assert words in inspect_architecture(make_model(architecture), 64).notes[0]


def test_a_layer_that_mixes_tokens_outside_attention_is_found_by_the_trial():
    model = make_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert "other results" in inspect_architecture(model, 64).notes[0]


def test_an_output_transform_that_is_not_understood_is_refused():
    model = make_model()
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=output.logits.relu()))
    with pytest.raises(UserError, match="cannot be computed in chunks"):
        inspect_architecture(model, 64)


@pytest.mark.parametrize("window", [None, 4])
def test_on_a_cpu_bfloat16_attention_is_the_float32_one_rounded_once(window):
    packed, random = pack(SHARED_PREFIX_BATCH), torch.Generator().manual_seed(0)
    drawn = [torch.randn(len(packed.token_ids), heads, 8, generator=random).bfloat16() for heads in (4, 2, 2, 4)]
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        *inputs, weights = (tensor.to(dtype).detach().requires_grad_() for tensor in drawn)
        output = PackedAttention(packed.segments, weights.device)(AttentionCall(*inputs, ScoreRule(0.3, window)))
        results.append([output, *torch.autograd.grad(output, inputs, weights)])
    torch.testing.assert_close(results[0], [tensor.bfloat16() for tensor in results[1]], atol=0, rtol=0)


def test_copies_of_a_long_shared_prompt_are_not_kept_for_the_backward_pass():
    packed, saved = pack(Batch.from_rows([[1] * 200] * 16, [[row] * 3 for row in range(16)], [0] * 16)), {}
    inputs = [torch.randn(len(packed.token_ids), 2, 8, requires_grad=True) for _ in range(3)]

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        PackedAttention(packed.segments, torch.device("cpu"))(AttentionCall(*inputs, ScoreRule(1.0)))
    assert sum(saved.values()) <= sum(tensor.nbytes for tensor in inputs)


@pytest.mark.gpu(bfloat16=True)
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("kernels", ["torch", "flash_attn"])
@pytest.mark.parametrize("batch", [BATCH, SHARED_PREFIX_BATCH], ids=["prompts", "shared prefix"])
def test_flash_attention_matches_the_plain_path(batch, window, kernels, monkeypatch):
    package = None if kernels == "torch" else pytest.importorskip("flash_attn")
    monkeypatch.setattr(flash, "_package", lambda: (package, kernels))
    packed = pack(batch)
    attention, results = PackedAttention(packed.segments, torch.device("cuda")), []
    drawn = [torch.randn(len(packed.token_ids), heads, 64, device="cuda").bfloat16() for heads in (4, 2, 2, 4)]
    for dtype in (torch.bfloat16, torch.float32):
        *inputs, weights = (tensor.to(dtype).detach().requires_grad_() for tensor in drawn)
        call = AttentionCall(*inputs, ScoreRule(0.125, window))
        assert flash.flash_applies(call) == (dtype == torch.bfloat16)
        output = attention(call)
        results.append([output.float(), *(g.float() for g in torch.autograd.grad((output * weights).sum(), inputs))])
    torch.testing.assert_close(results[0], results[1], atol=0.06, rtol=0.03)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opening_a_model_copies_no_weights(tmp_path, dtype):
    model = open_model(ModelSettings(path=save_model(tmp_path, make_model().to(dtype))))
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(p.dtype == dtype and any(p.data_ptr() in span for span in mapped) for p in model.parameters())


def test_damaged_or_partial_weights_are_refused(tmp_path):
    settings, file = ModelSettings(path=save_model(tmp_path)), tmp_path / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if name != "model.norm.weight"}, file)
    with pytest.raises(UserError, match=r"lacks 1 .* model\.norm\.weight"):
        open_model(settings)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UserError, match="Cannot load the weights"):
        open_model(settings)


def test_generation_settings_that_transformers_rejects_are_saved_unchanged(tmp_path):
    model = make_model()
    model.generation_config = GenerationConfig(top_k=1, temperature=0.5, eos_token_id=[1, 2], custom_entry="kept")
    expected = json.loads(model.generation_config.to_json_string())
    with pytest.raises(ValueError, match="top_k"):
        model.generation_config.save_pretrained(tmp_path / "refused")

    saving.save_generation_config(model, tmp_path / "configs")
    saving.save_model(model, model.state_dict(), Untrained(), tmp_path / "model", torch.float32)
    for folder in ("configs", "model"):
        assert json.loads((tmp_path / folder / "generation_config.json").read_text()) == expected
