"""Estimates a range for the step time from `rlcore.roofline`. It is calculated, not measured."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rlcore import roofline
from rlcore.algorithms.objective import needs_old_logprobs
from trainer.estimation.fit import Fit, Group

_NETWORK_GB_S = 25  # for each GPU between nodes, as with 200 Gbit/s
_LINK_EFFICIENCY = 0.6


@dataclass(frozen=True)
class Scenario:
    prompt_share: float  # of data.max_prompt_length
    response_share: float  # of data.max_response_length. One response in each engine reaches the limit in any case
    matmul_efficiency: float  # of the nominal rate
    decode_efficiency: float
    host_seconds: float  # of a decode step, in which the GPU waits


FAST = Scenario(
    prompt_share=0.25, response_share=0.25, matmul_efficiency=0.5, decode_efficiency=0.6, host_seconds=0.001
)
SLOW = Scenario(prompt_share=1, response_share=1, matmul_efficiency=0.3, decode_efficiency=0.35, host_seconds=0.005)


def step_seconds(fit: Fit, scenario: Scenario) -> float:
    """Estimates one step's seconds, leaving out rewards, validation and compilation."""
    assert fit.training
    generation = _generation(fit, scenario)
    training = _training(fit, fit.training, scenario)
    return max(generation, training) if fit.settings.pipelined else generation + training


def _work(fit: Fit, scenario: Scenario, responses: int) -> roofline.Work:
    data = fit.settings.data
    return roofline.Work(
        groups=np.arange(responses) // fit.settings.actor_rollout_ref.rollout.n,
        prompt_lengths=np.full(responses, max(int(scenario.prompt_share * data.max_prompt_length), 1)),
        lengths=np.full(responses, max(int(scenario.response_share * data.max_response_length), 1)),
    )


def _generation(fit: Fit, scenario: Scenario) -> float:
    """Estimates one engine's seconds. If the KV cache cannot hold all its responses, they run in several rounds."""
    settings = fit.settings
    group = fit.generating
    rollout = settings.actor_rollout_ref.rollout
    engine = group.needs.engine
    hardware = group.needs.hardware
    assert engine and fit.training
    span = rollout.engine_devices(hardware.workers_per_node)
    gpus = hardware.workers
    if settings.pipelined:
        gpus = settings.trainer.nnodes * (hardware.workers_per_node + hardware.others_on_node)
        gpus -= fit.training.needs.hardware.workers
    responses = math.ceil(settings.data.train_batch_size * rollout.n * span / gpus)

    one = _work(fit, scenario, 1)
    tokens_each = one.lengths[0] + one.prompt_lengths[0] / rollout.n
    bytes_each = engine.token * tokens_each + engine.state
    at_once = max(min(int(group.plan.layout.cache / bytes_each), rollout.max_num_seqs), 1)
    rounds = math.ceil(responses / at_once)
    cost = replace(group.needs.policy.cost, width=hardware.width(rollout.dtype))
    rates = roofline.Rates(
        flops=fit.gpu.rates.flops * scenario.matmul_efficiency,
        bandwidth=fit.gpu.rates.bandwidth * scenario.decode_efficiency,
    )
    work = _work(fit, scenario, math.ceil(responses / rounds))
    tail = settings.data.max_response_length - int(one.lengths[0])
    seconds = rounds * roofline.generation_roofline(work, cost, rates, devices=span, span=span)
    seconds += tail * rates.seconds(0, engine.weights)
    return seconds + (rounds * int(one.lengths[0]) + tail) * scenario.host_seconds


def _training(fit: Fit, group: Group, scenario: Scenario) -> float:
    settings = fit.settings
    needs = group.needs
    plan = group.plan
    gpu = fit.gpu
    work = _work(fit, scenario, settings.data.train_batch_size * settings.actor_rollout_ref.rollout.n)
    tokens_per_gpu = (work.prompts.sum() + work.lengths.sum()) / needs.hardware.workers
    flops_per_second = needs.hardware.workers * gpu.rates.flops * scenario.matmul_efficiency

    def passes(
        role: str, budget: int, forward_equivalents: float, bytes_a_pass: float, bytes_a_step: float = 0
    ) -> float:
        """FSDP's traffic, given for one parameter, overlaps the arithmetic, so the slower of the two counts."""
        memory = needs.models[role].memory
        arithmetic = forward_equivalents * roofline.forward_flops(work, memory.shape.cost) / flops_per_second
        link = gpu.peer_gb_s if memory.shards <= needs.hardware.workers_per_node else min(gpu.peer_gb_s, _NETWORK_GB_S)
        traffic = (np.ceil(tokens_per_gpu / budget) * bytes_a_pass + bytes_a_step) * memory.shape.parameters.total
        return max(arithmetic, traffic * (1 - 1 / memory.shards) / (link * 1e9 * _LINK_EFFICIENCY))

    seconds = 0.0
    offload_traffic = sum(part.traffic for part in plan.layout.offloaded)
    updates = {}
    for role, size in plan.updates.items():
        role_settings = settings.actor_rollout_ref.actor if role == "actor" else settings.critic_like_actor
        assert role_settings.ppo_epochs and role_settings.ppo_mini_batch_size
        memory = needs.models[role].memory
        trained_share = memory.shape.parameters.trained / memory.shape.parameters.total
        # The backward pass costs one forward pass for the inputs' gradients, and one for the trained weights'.
        equivalents = 2 + trained_share + size.recomputed_layers / memory.shape.layers
        minibatches = math.ceil(settings.data.train_batch_size / role_settings.ppo_mini_batch_size)
        gathering = memory.activations.width
        reducing = 4 * trained_share
        each_pass = (0 if size.kept.weights else 2 * gathering) + (0 if size.kept.gradient else reducing)
        each_update = (gathering if size.kept.weights else 0) + (reducing if size.kept.gradient else 0)
        epoch_seconds = passes(role, size.token_budget, equivalents, each_pass, minibatches * each_update)
        seconds += role_settings.ppo_epochs * epoch_seconds
        updates[role] = role_settings.ppo_epochs * minibatches
        if role in plan.layout.streamed:
            offload_traffic += (updates[role] - 1) * 2 * memory.optimizer
    needs_old = needs_old_logprobs(
        settings.policy_loss_mode,
        settings.correction,
        settings.algorithm,
        updates["actor"],
        settings.actor_rollout_ref.rollout.replays,
    )
    for phase, budget in plan.scoring_budgets.items():
        if phase != "old_log_prob" or needs_old:
            role = needs.scoring[phase].role
            seconds += passes(role, budget, 1, needs.models[role].memory.activations.width)
    return float(seconds + offload_traffic / (gpu.host_gb_s * 1e9 * _LINK_EFFICIENCY))
