"""The plan's words on the engine and on memory, and the checks that an engine can run."""

from collections.abc import Iterator
from importlib import metadata, util
from typing import Any

from rlcore.errors import UserError
from rlcore.settings.engines import TESTED_VERSIONS
from rlcore.settings.schema import Settings
from rlcore.settings.schema.roles import RolloutSettings
from rlcore.settings.verl_keys import ROLLOUT

_SPAN_KEY = f"{ROLLOUT}.tensor_model_parallel_size"


def describe_engine(rollout: RolloutSettings, per_node: int | None) -> str:
    """`per_node` is None if the workers are not known yet."""
    asked = rollout.tensor_model_parallel_size
    span = rollout.engine_devices(per_node or asked)
    text = f"{rollout.name}, " + ("one on each worker" if span == 1 else f"each across {span} workers")
    return text + f", and not {asked}, since an engine stays on one node" * (rollout.name != "native" and span < asked)


def engine_warnings(settings: Settings) -> Iterator[str]:
    rollout, correction = settings.actor_rollout_ref.rollout, settings.correction
    if rollout.exact_logprobs:
        return
    shaping = "top_p, top_k and the penalty" if rollout.name == "vllm" else "the penalty"
    text = (
        f"{rollout.name} gives log-probs after {shaping}, and the trainer before. "
        "Their agreement is measured on a few plain samples a step."
    )
    if correction.bypass_mode or correction.rollout_is:
        text += " The rollout correction uses the engine's figures as they are, so its ratios include that difference."
    yield text


def require_engine(rollout: RolloutSettings) -> None:
    name = rollout.name
    if name != "native" and util.find_spec(name) is None:
        raise UserError(
            f"{ROLLOUT}.name={name}, and {name} is not installed.\n"
            f"Install it with `make install ENGINE={name}`, or with `pip install {name}=={TESTED_VERSIONS[name]}`. "
            f"For the built-in engine, set {ROLLOUT}.name=native."
        )


def version_warnings(rollout: RolloutSettings) -> Iterator[str]:
    tested = TESTED_VERSIONS.get(rollout.name)
    for package in metadata.distributions(name=rollout.name) if tested else ():
        if package.version.partition("+")[0] != tested:
            yield f"{rollout.name} is at {package.version}, and only {tested} has been tested."


def check_engine_span(rollout: RolloutSettings, workers: int) -> None:
    span = rollout.tensor_model_parallel_size
    if rollout.name != "native" and workers % span:
        raise UserError(
            f"{_SPAN_KEY} is {span}, which does not divide the number of workers, {workers}. "
            "Use a number that does, or 1."
        )


def check_heads(rollout: RolloutSettings, per_node: int, config: Any) -> None:
    """`config` is the model's. With more devices than key-value heads, the engines copy those."""
    if (span := rollout.engine_devices(per_node)) == 1:
        return
    heads = getattr(config, "num_attention_heads", None) or 0
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % span or (kv_heads % span and span % kv_heads):
        raise UserError(
            f"{_SPAN_KEY} is {span}, and the model's {heads} attention heads with {kv_heads} key-value heads cannot "
            "be split that many ways. Use a number that divides both, or 1."
        )
