"""The floor, against counts made another way, and the trace."""

import gzip
import json
import math
import random
from itertools import combinations

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from rlcore.roofline import ModelCost, Rates, Work, forward_flops, generation_roofline, update_flops
from rlcore.types import PromptImage, Task
from tests.support.episodes import single_turn
from tests.support.modeling.models import make_model
from tests.support.workers import read_lines
from trainer.observability.profiler import _events
from trainer.observability.speed import _work
from workers.model.rates import model_cost


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_arithmetic_is_what_torch_counts_in_a_plain_pass(architecture):
    """torch's count has the whole square of attention, and the output layer for the prompt too."""
    model, prompt, response = make_model(architecture), 9, 20
    model.config._attn_implementation = "eager"
    cost, fed = model_cost(model, 2 * 2 * 2 * 8, torch.float32), prompt + response - 1
    with FlopCounterMode(display=False) as forward:
        logits = model(torch.arange(fed)[None], logits_to_keep=response).logits
    with FlopCounterMode(display=False) as backward:
        logits.sum().backward()
    work, hidden_by_the_mask = Work(*np.array([[0], [prompt], [response]])), cost.attention * fed * (fed - 1) / 2
    assert forward_flops(work, cost) + hidden_by_the_mask == pytest.approx(forward.get_total_flops(), rel=1e-3)
    both = forward.get_total_flops() + backward.get_total_flops()
    assert update_flops(work, cost, 1) + 3 * hidden_by_the_mask == pytest.approx(both, rel=1e-3)


def test_generation_is_bound_by_arithmetic_on_a_slow_device_and_by_traffic_on_a_fast_one():
    """Two prompts have two responses each, of which the longest has 30 tokens. The weights take 20,000 bytes."""
    work = Work(*np.array([(0, 9, 30), (0, 9, 4), (1, 20, 11), (1, 20, 1)]).T)
    cost = ModelCost(9000, 1000, 64, 0, 10000, 10000, 2)
    arithmetic = forward_flops(work, cost) / 1e6  # the test above checks this count against torch's
    traffic = (1 + 30) * 20000 / 1e6  # the weights are read for the prefill, and for each token of the longest
    assert generation_roofline(work, cost, Rates(1e6, math.inf), 1, 1) == pytest.approx(arithmetic)
    assert generation_roofline(work, cost, Rates(math.inf, 1e6), 1, 1) == pytest.approx(traffic)
    # At this rate the first tokens, of four responses, are bound by arithmetic and the last ones by traffic.
    mixed = generation_roofline(work, cost, Rates(2e6, 1e6), 1, 1)
    assert max(arithmetic / 2, traffic) < mixed < arithmetic / 2 + traffic


def test_a_group_reads_its_prompts_cache_once_for_each_token():
    """The prefill caches 4 tokens. The two responses then read 4 + 2 and 4 + 4 tokens, of 10 bytes each."""
    work = Work(*np.array([(0, 5, 2), (0, 5, 2)]).T)
    assert generation_roofline(work, ModelCost(0, 0, 0, 5, 0, 0, 2), Rates(math.inf, 1), 1, 1) == 140


@pytest.mark.parametrize("own_tokens", [(1, 5, 9), (0, 5, 0)])
def test_the_roofline_counts_the_tokens_that_a_row_with_a_shared_prefix_holds(own_tokens):
    prompts = [[*range(100), *[200 + group] * own] for group, own in enumerate(own_tokens) for _ in range(2)]
    groups = [0, 0, 1, 1, 2, 2]
    row = pack(Batch.from_rows(prompts, [[row] * 7 for row in range(6)], groups))
    work = Work(np.array(groups), np.array([len(p) for p in prompts]), np.full(6, 7), shared_prefix_tokens=100)
    counted = forward_flops(work, ModelCost(1, 0, 0, 0, 1, 1, 2)) / 2
    assert 0 <= counted - len(row.token_ids) <= len(groups)  # the floor feeds a prompt's last token for each response


@pytest.mark.parametrize(("digests", "shared"), [("aa", 100), ("ab", 20)])
def test_the_roofline_shares_a_prefix_only_as_far_as_the_images_are_the_same(digests, shared):
    tasks = [Task([1] * 100, "x", "1", {}, images=(PromptImage(b"", digit * 64, 20, 90),)) for digit in digests]
    episodes = [single_turn(group=group, task=task) for group, task in enumerate(tasks)]
    assert _work(episodes).shared_prefix_tokens == shared


@pytest.mark.parametrize("seed", range(10))
def test_the_spans_of_each_track_nest(seed):
    rng = random.Random(seed)
    spans = [(str(i), start, start + rng.randint(1, 9)) for i, start in enumerate(rng.choices(range(20), k=30))]
    events = [event for event in _events({"worker": spans}) if event["ph"] == "X"]
    origin = min(start for _, start, _ in spans)
    assert {(e["name"], e["ts"] / 1e6 + origin, (e["ts"] + e["dur"]) / 1e6 + origin) for e in events} == set(spans)
    for first, later in combinations(events, 2):
        end = first["ts"] + first["dur"]
        assert first["tid"] != later["tid"] or later["ts"] >= end or later["ts"] + later["dur"] <= end


def test_a_run_logs_its_roofline_and_traces_the_driver_and_every_worker(run):
    traced = ["trainer.profile_steps=[2]", "trainer.profile_operators=true", "trainer.total_training_steps=2"]
    folder = run(*traced, "actor.use_kl_loss=true", workers=2)
    line = read_lines(folder / "metrics.jsonl")[0]
    rooflines = [line[f"perf/floor_s/{phase}"] for phase in ("gen", "ref", "update_actor", "update_weights")]
    assert line["perf/floor_share"] == pytest.approx(sum(rooflines) / line["timing_s/step"])
    assert 0 < line["perf/mfu/actor"] <= rooflines[2] / line["timing_s/update_actor"] + 1e-12

    events = json.loads((folder / "profile/step_2.json").read_text())["traceEvents"]
    titles = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = {(titles[e["pid"]], e["name"]): (e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"}
    for worker in ("worker 0", "worker 1"):
        for phase, call in {"gen": "generate", "ref": "score", "update_actor": "backward"}.items():
            assert spans["driver", phase][0] <= spans[worker, call][0] <= spans["driver", phase][1]
    assert not (folder / "profile/step_1.json").exists()
    with gzip.open(folder / "profile/step_2_worker_1.json.gz") as file:
        assert "aten::mm" in {event["name"] for event in json.load(file)["traceEvents"]}
