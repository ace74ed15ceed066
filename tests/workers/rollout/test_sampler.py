"""Both samplers against transformers' logits processors. The Triton one is interpreted on a CPU."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from workers.rollout.native.sampling import plain
from workers.rollout.native.sampling.interface import SamplerInputs

pytest.importorskip("triton")
from tests.workers.rollout.test_kernels import INTERPRETED, CompileInsteadOfLaunch
from workers.rollout.native.sampling import kernels

DEVICES = [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]
# The interpreter computes both sides of a `where`, and numpy warns of the side that is not taken.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# Each row's temperature, top-p, top-k and penalty.
ROWS = {
    "unmodified": [(1, 1, -1, 1), (0.6, 1, 0, 1), (0, 1, -1, 1)],
    "penalised": [(1, 1, -1, 1.3), (0, 1, -1, 3), (0.7, 1, -1, 0.8), (1, 1, -1, 1)],
    "truncated": [(1, 0.8, -1, 1), (1, 1, 5, 1), (1, 1, 1, 1), (1, 0.9, 300, 1), (1, 1, -1, 1), (0, 0.5, 7, 1)],
    "together": [(0.7, 0.8, 5, 1.1), (9, 0.9, -1, 1.2), (1, 1, 2000, 1.2), (1, 0.01, 10**6, 1), (1, 1, -1, 1.5)],
}


def problem(rows, vocabulary, device="cpu", seed=0):
    """Every row comes twice, and replays the second time. The likeliest tokens are among those seen."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(2 * len(rows), vocabulary, generator=generator) - 2
    logits[:, vocabulary // 2 : vocabulary // 2 + vocabulary // 10] = -torch.inf
    seen = torch.cat([logits.topk(2).indices, torch.randint(20, (len(logits), 9), generator=generator)], 1)
    temperature, top_p, top_k, penalty = torch.tensor(2 * rows, dtype=torch.float32).T.to(device)
    inputs = SamplerInputs(
        uniform=torch.rand(len(logits), dtype=torch.float64, generator=generator).to(device),
        temperature=temperature,
        top_p=top_p,
        top_k=top_k.int(),
        penalty=penalty,
        replays=(torch.arange(len(logits)) >= len(rows)).to(device),
        seen=seen.to(device) if (penalty != 1).any() else None,
        truncates=bool(((top_p < 1) | (top_k > 0)).any()),
    )
    return logits.to(device), inputs


def by_transformers(logits, inputs, row):
    """The token, its log-prob and the kept set."""
    temperature, top_p, top_k = (column[row].item() for column in (inputs.temperature, inputs.top_p, inputs.top_k))
    whole = scores = logits[None, row].double() / (temperature or 1)
    if inputs.seen is not None:
        scores = RepetitionPenaltyLogitsProcessor(inputs.penalty[row].item())(inputs.seen[None, row], scores)
    kept = TopKLogitsWarper(top_k)(None, scores) if top_k > 0 else scores
    kept = TopPLogitsWarper(top_p)(None, kept) if top_p < 1 else kept
    token = int((kept[0].softmax(0).cumsum(0) <= inputs.uniform[row]).sum() if temperature else scores.argmax())
    ids = kept[0].isfinite().nonzero()[:, 0].tolist()
    is_recorded = inputs.replays[row] and (top_k > 0 or top_p < 1) and len(ids) <= 1024
    normalised = kept if is_recorded else scores if inputs.replays[row] else whole
    return token, normalised[0].log_softmax(0)[token].item(), ids if is_recorded else []


def results_of(sampled):
    sets = [
        sorted(sampled.kept_ids[row, :size].tolist()) if size else [] for row, size in enumerate(sampled.kept_sizes)
    ]
    return sampled.tokens.tolist(), sampled.logprobs.tolist(), sets


def assert_same(got, want):
    assert got[0] == list(want[0]) and got[2] == list(want[2])
    assert got[1] == pytest.approx(list(want[1]), abs=2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ROWS)
def test_both_samplers_draw_what_transformers_would(case, device):
    logits, inputs = problem(ROWS[case], 4300, device)
    want = list(zip(*(by_transformers(logits, inputs, row) for row in range(len(logits))), strict=True))
    for sample in (plain.sample, kernels.sample):
        assert_same(results_of(sample(logits.clone(), inputs)), want)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("vocabulary", [50, 1500, pytest.param(152_064, marks=pytest.mark.slow)])
def test_ties_and_extreme_random_numbers_give_the_references_result(vocabulary, device):
    """Logits that were rounded to bfloat16 tie often."""
    logits, inputs = problem([(1, 1, 4, 1), (1, 0.4, -1, 1), (0, 1, -1, 1)], vocabulary, device, seed=1)
    logits = logits.round().clamp(max=3 if vocabulary == 1500 else 100)
    inputs.uniform[[0, 4]] = 0
    inputs.uniform[[1, 3]] = 1 - 2**-53
    got, want = (results_of(sample(logits.clone(), inputs)) for sample in (kernels.sample, plain.sample))
    assert_same(got, want)
    assert got[0][3] == got[2][3][-1] and got[0][4] == got[2][4][0]


@pytest.mark.parametrize("device", DEVICES)
def test_logits_that_are_not_numbers_give_a_valid_token_and_a_logprob_that_shows_it(device):
    logits, inputs = problem([(1, 0.8, 5, 1), (1, 1, -1, 1)], 300, device)
    for sample in (plain.sample, kernels.sample):
        sampled = sample(torch.full_like(logits, torch.nan), inputs)
        assert ((sampled.tokens >= 0) & (sampled.tokens < 300)).all() and not sampled.logprobs.isfinite().any()


@pytest.mark.gpu
def test_a_cuda_graph_can_hold_the_sampler():
    logits, inputs = problem(ROWS["together"], 152_064, "cuda")
    kernels.sample(logits.clone(), inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sampled = kernels.sample(logits.clone(), inputs)
    logits.copy_(logits.roll(1, 0))
    graph.replay()
    assert_same(results_of(sampled), results_of(kernels.sample(logits.clone(), inputs)))


def compile_kernels():
    for name in ("_tile_statistics", "_truncate", "_draw"):
        setattr(kernels, name, CompileInsteadOfLaunch(getattr(kernels, name)))
    logits, inputs = problem(ROWS["truncated"], 152_064)
    kernels._logprobs = lambda *_: torch.zeros(len(logits))  # no token has been drawn
    kernels.sample(logits, inputs)
    kernels.sample(*problem(ROWS["unmodified"], 50))


def test_the_kernels_compile_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"from {__name__} import compile_kernels; compile_kernels()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [done.stdout.split().count(name) for name in ("_tile_statistics", "_truncate", "_draw")] == [3, 1, 2]
