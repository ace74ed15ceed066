"""The plan's rows and warnings about the rollout engine, and the checks that the engine can run."""

from collections.abc import Iterable, Iterator
from importlib import metadata, util
from typing import Any

from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError
from rlcore.settings.engines import TESTED_VERSIONS
from rlcore.settings.schema import Settings
from rlcore.settings.schema.rollout import RolloutSettings
from rlcore.settings.verl_keys import ROLLOUT

_SPAN_KEY = f"{ROLLOUT}.tensor_model_parallel_size"


def describe_engine(rollout: RolloutSettings, per_node: int | None) -> str:
    """Names the engine and its placement. `per_node` is the workers on a node, or None if not known yet."""
    asked = rollout.tensor_model_parallel_size
    span = rollout.engine_devices(per_node or asked)
    text = f"{rollout.name}, " + ("one on each worker" if span == 1 else f"each across {span} workers")
    if rollout.name != "native" and span < asked:
        text += f", and not {asked}, since an engine stays on one node"
    return text


def describe_context(settings: Settings) -> dict[str, str]:
    """Returns the plan's row about `max_model_len`, or no row if that limit cannot truncate a response."""
    limit = settings.actor_rollout_ref.rollout.max_model_len
    prompt = settings.data.max_prompt_length
    if limit is None or limit >= prompt + settings.longest_response:
        return {}
    text = f"{ROLLOUT}.max_model_len truncates a response once it and its prompt have {limit:,} tokens"
    if limit > prompt:
        return {"Context": f"{text}, which leaves {limit - prompt:,} after a prompt of {prompt:,}"}
    return {"Context": f"{text}, so every prompt must be shorter than that"}


def check_room_to_respond(settings: Settings, prompt_lengths: Iterable[int]) -> None:
    """Raises if the longest prompt leaves no room for a response within `max_model_len`.

    It checks the real prompts, since `data.max_prompt_length` may be far above the longest one. `prompt_lengths` is
    consumed only if that setting could be too long, so it may be a generator that tokenises lazily.
    """
    limit = settings.actor_rollout_ref.rollout.max_model_len
    if limit is None or limit > settings.data.max_prompt_length:
        return
    longest_prompt = max(prompt_lengths, default=0)
    if longest_prompt >= limit:
        raise UserError(
            f"{ROLLOUT}.max_model_len={limit} leaves no room for a response after the longest prompt, "
            f"which has {longest_prompt:,} tokens.\nRaise it, or set data.max_prompt_length below it "
            "with data.filter_overlong_prompts=true."
        )


def require_engine(rollout: RolloutSettings) -> None:
    """Raises if the chosen engine is not installed."""
    name = rollout.name
    if name != "native" and util.find_spec(name) is None:
        raise UserError(
            f"{ROLLOUT}.name={name}, and {name} is not installed.\n"
            f"Install it with `make install ENGINE={name}`, or with `pip install {name}=={TESTED_VERSIONS[name]}`. "
            f"For the built-in engine, set {ROLLOUT}.name=native."
        )


def version_warnings(rollout: RolloutSettings) -> Iterator[CodedWarning]:
    tested = TESTED_VERSIONS.get(rollout.name)
    for package in metadata.distributions(name=rollout.name) if tested else ():
        if package.version.partition("+")[0] != tested:
            yield CodedWarning(
                "untested_engine_version",
                f"{rollout.name} {package.version} is installed, but only {tested} has been tested. "
                f"If the engine fails, run `pip install {rollout.name}=={tested}`.",
            )


def check_engine_span(rollout: RolloutSettings, workers: int) -> None:
    """Raises if the workers cannot be divided evenly into tensor-parallel engines."""
    span = rollout.tensor_model_parallel_size
    if rollout.name != "native" and workers % span:
        raise UserError(
            f"{_SPAN_KEY} is {span}, which does not divide the number of workers, {workers}. "
            "Use a number that does, or 1."
        )


def check_heads(rollout: RolloutSettings, per_node: int, config: Any) -> None:
    """Raises if the attention heads in the model's `config` cannot be split across an engine's GPUs.

    With more GPUs than key-value heads, the engines replicate those heads.
    """
    if (span := rollout.engine_devices(per_node)) == 1:
        return
    heads = getattr(config, "num_attention_heads", None) or 0
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % span or (kv_heads % span and span % kv_heads):
        raise UserError(
            f"{_SPAN_KEY} is {span}, and the model's {heads} attention heads with {kv_heads} key-value heads cannot "
            "be split that many ways. Use a number that divides both, or 1."
        )
