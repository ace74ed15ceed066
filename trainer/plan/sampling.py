"""What the plan says of top-p, top-k and the repetition penalty."""

from collections.abc import Iterator

from rlcore.coded_warning import CodedWarning
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.types import MOST_KEPT_IDS

_LARGE_RECORD_BYTES = 4 * 2**30


def sampling_warnings(settings: Settings) -> Iterator[CodedWarning]:
    yield from _engine_logprob_warnings(settings)
    yield from _off_policy_warnings(settings)
    yield from _memory_warnings(settings)


def describe_replay(settings: Settings) -> Iterator[str]:
    """Yields a phrase for the plan's loss, if that uses a modified distribution exactly as it was sampled."""
    if settings.actor_rollout_ref.rollout.replays and not list(_off_policy_warnings(settings)):
        yield f"on the distribution that is sampled with {' and '.join(_modifications(settings))}"


def _modifications(settings: Settings) -> list[str]:
    """The settings that truncate or penalise the model's distribution, each with its value."""
    rollout = settings.actor_rollout_ref.rollout
    active = {"top_p": rollout.top_p < 1, "top_k": rollout.top_k > 0}
    active["repetition_penalty"] = rollout.repetition_penalty != 1
    return [f"{key}={getattr(rollout, key):g}" for key, is_on in active.items() if is_on]


def _off_policy_warnings(settings: Settings) -> Iterator[CodedWarning]:
    rollout = settings.actor_rollout_ref.rollout
    if not rollout.replay_sampling:
        if keys := _modifications(settings):
            yield CodedWarning(
                "off_policy_sampling",
                f"with {' and '.join(keys)}, training is off-policy: responses are sampled from a modified "
                "distribution, but the loss uses the model's unmodified one. "
                f"Set {ROLLOUT}.replay_sampling=true to train on the one that was sampled.",
            )
    elif rollout.name == "sglang" and rollout.truncates and not 0 < rollout.top_k <= MOST_KEPT_IDS:
        yield CodedWarning(
            "off_policy_sampling",
            f"SGLang reports which tokens it kept only with a top_k of 1 to {MOST_KEPT_IDS}. So responses are sampled "
            "from a truncated distribution, but the loss uses the whole vocabulary, and training is off-policy. "
            f"Set {ROLLOUT}.top_k={MOST_KEPT_IDS} beside top_p, or use the native engine or vLLM.",
        )
    elif rollout.top_k > MOST_KEPT_IDS and rollout.top_p == 1:
        yield CodedWarning(
            "off_policy_sampling",
            f"with top_k={rollout.top_k}, training is off-policy: a set of over {MOST_KEPT_IDS} kept tokens is not "
            f"recorded, so the loss uses the whole vocabulary. Lower {ROLLOUT}.top_k, or set it to -1.",
        )


def _engine_logprob_warnings(settings: Settings) -> Iterator[CodedWarning]:
    """Warns if the engine's log-probs include sampling transforms that the trainer's do not."""
    rollout = settings.actor_rollout_ref.rollout
    correction = settings.correction
    if rollout.exact_logprobs:
        return
    options = "top_p, top_k and repetition_penalty" if rollout.name == "vllm" else "repetition_penalty"
    if rollout.replay_sampling:
        options = f"top_k even where over {MOST_KEPT_IDS} tokens are kept"
    text = (
        f"{rollout.name} gives log-probs after {options}, and the trainer computes them before, so the two differ. "
        "To check that the engine and the trainer agree, each step draws a few extra samples with default sampling."
    )
    if correction.bypass_mode or correction.rollout_is:
        text += (
            " The rollout correction uses the engine's log-probs as they are, so its ratios include that difference."
        )
    yield CodedWarning("processed_logprobs", text)


def _memory_warnings(settings: Settings) -> Iterator[CodedWarning]:
    rollout = settings.actor_rollout_ref.rollout
    size = settings.kept_set_bytes
    if size > _LARGE_RECORD_BYTES:
        yield CodedWarning(
            "large_kept_sets",
            f"with top_k={rollout.top_k}, the kept sets of a step of full-length responses take {size / 2**30:.0f} GiB "
            "of host memory, and the update holds up to four copies. "
            f"Lower {ROLLOUT}.top_k, add a top_p, or set {ROLLOUT}.replay_sampling=false.",
        )
