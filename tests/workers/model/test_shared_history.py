"""Training on episodes whose later rows repeat the history of their earlier ones."""

import random

import pytest
import torch

from rlcore.batching.packing import pack
from rlcore.errors import UserError
from rlcore.settings.schema.roles import ModelSettings
from tests.rlcore.test_packing import episodes_that_drop_their_thinking
from tests.support.modeling import plain
from tests.support.modeling.models import ARCHITECTURES, make_model, open_plain
from workers.fsdp.scorers import TokenScorer
from workers.model.architecture import inspect_architecture
from workers.model.attention import AttentionCall, ScoreRule
from workers.model.loading import open_model
from workers.model.packed_attention import PackedAttention
from workers.model.policy_head import PolicyHead


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_and_gradient_are_those_of_plain_transformers(model_path, architecture):
    batch, prompts, responses = episodes_that_drop_their_thinking(random.Random(0), 1, episodes=2, turns=4, words=60)
    assert len(list(pack(batch).segments.parts())) > 1
    model, reference = open_model(ModelSettings(path=model_path(architecture))), open_plain(model_path(architecture))
    found = inspect_architecture(model, 64)
    got, _ = TokenScorer(model, PolicyHead(found.logits, 1.0, 2**20), found.packs)(batch, model.device)
    want = torch.cat([plain.logprobs(reference, *row) for row in zip(prompts, responses, strict=True)])
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-5)
    for logprobs in (got, want):
        (logprobs * torch.linspace(-1, 1, len(want))).mean().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


def test_rows_on_both_sides_of_longropes_limit_are_refused():
    batch, _, _ = episodes_that_drop_their_thinking(random.Random(0), 1, episodes=1, turns=2, words=60)
    model = make_model()
    model.config.rope_parameters = {"rope_type": "longrope", "original_max_position_embeddings": 40}
    with pytest.raises(UserError, match="beyond 40 tokens"):
        TokenScorer(model, head=None, packs=False)(batch, model.device)


def test_copies_of_a_history_beyond_the_plan_are_not_kept_for_the_backward_pass():
    """The plan allows a lone episode two copies of its keys. These rows take nearly three."""
    batch, _, _ = episodes_that_drop_their_thinking(random.Random(0), 1, episodes=1, turns=2, prompt_length=200)
    packed = pack(batch)
    query, key, value = (torch.randn(len(packed.token_ids), 2, 8, requires_grad=True) for _ in range(3))
    saved = set()

    def note(tensor):
        saved.add(tensor.untyped_storage().data_ptr() if tensor.numel() else None)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        PackedAttention(packed.segments, query.device)(AttentionCall(query, key, value, ScoreRule(1.0)))
    assert saved - {None} == {tensor.untyped_storage().data_ptr() for tensor in (query, key, value)}
