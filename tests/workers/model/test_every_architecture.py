"""Every causal language model of transformers that can be shrunk: sampling, gradients and export."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rlcore.errors import UserError
from rlcore.types import Request, SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain
from tests.support.workers import ReusableWorker, generate, gradients
from tests.workers.test_fsdp import OBJECTIVE, load, mini_batch, plain_gradients
from workers.roles.generator import Generator
from workers.roles.trainer import Trainer

pytestmark = pytest.mark.slow

SMALL = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "max_position_embeddings"], 128),
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "embedding_size"], 64),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_dim", "ffn_hidden_size"], 64),
    **dict.fromkeys(["shared_expert_intermediate_size", "decoder_ffn_dim", "intermediate_size_mlp"], 64),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "decoder_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "n_head", "num_key_value_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "rotary_dim"], 16),
    **dict.fromkeys(["sliding_window", "attention_chunk_size"], 6),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "bos_token_id", "eos_token_id"], 1),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "attention_hidden_size"], 16),
    **dict.fromkeys(["num_experts_per_tok", "attn_layer_offset"], 2),
    "pad_token_id": 0,
}


def shrink(settings):
    """Lists that have an entry for each layer are left for the config to work out again."""
    layers = settings.get("num_hidden_layers")
    return {
        key: shrink(value) if isinstance(value, dict) else SMALL.get(key, value) if type(value) is int else value
        for key, value in settings.items()
        if not (isinstance(value, list) and len(value) == layers)
    } | ({"is_decoder": True} if "is_decoder" in settings else {})


def save_small(architecture, folder):
    """Skips a model that plain transformers cannot run at this size, or on which it contradicts itself."""
    try:
        config_class = type(AutoConfig.for_model(architecture))
        config = config_class.from_dict(shrink(config_class().to_dict()))
        with torch.device("meta"):
            assert AutoModelForCausalLM.from_config(config).num_parameters() < 2e7, "still too large"
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.05)
        model.save_pretrained(folder)
        model = open_plain(folder)
        long, short = (plain.logprobs(model, [3, 4], list(range(5, end))) for end in (20, 10))
        long.sum().backward()
        assert torch.allclose(long[:5], short, atol=1e-4), "not causal"
        limits = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        cached = model.generate(torch.tensor([[3, 4]]), use_cache=True, **limits)
        whole = model(cached.sequences[:, :-1], use_cache=False).logits[0, 1:]
        assert torch.allclose(torch.cat(cached.logits), whole, atol=1e-3), "its cache changes its results"
    except Exception as error:
        pytest.skip(f"{architecture} in plain transformers: {error!r:.100}")
    return model


@pytest.mark.parametrize("architecture", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_an_architecture_is_computed_exactly_or_refused(group_of, tmp_path, architecture):
    model, prompt = save_small(architecture, tmp_path / "model"), list(range(3, 12))
    try:
        group = load(group_of(1), tmp_path / "model", "rollout.max_num_seqs=4", longest=32)
    except UserError as refusal:
        pytest.skip(f"refused: {refusal}")
    group.call(Generator.start_generating, 0)
    completions = generate(group, [Request(i, prompt, SamplingParams(8), i) for i in range(2)])
    for completion in completions:
        assert completion.logprobs == pytest.approx(
            plain.logprobs(model, prompt, completion.token_ids).tolist(), abs=1e-3
        )

    rows = [(prompt, completion.token_ids, 0) for completion in completions] + [([20, 21], [22, 23, 24], 1)]
    group.call(Trainer.backward, mini_batch(rows), OBJECTIVE)
    got, want = group.call(ReusableWorker.run, gradients)[0], plain_gradients(tmp_path / "model", rows)
    got, want = (torch.cat([each[name].flatten() for name in want]) for each in (got, want))
    assert (got - want).norm() < 1e-3 * want.norm()
    assert group.call(Trainer.step, 0.0) == pytest.approx(float(want.norm()), rel=2e-3)
    group.call(Trainer.export, tmp_path / "final")
    torch.testing.assert_close(open_plain(tmp_path / "final").state_dict(), model.state_dict(), atol=0, rtol=0)
