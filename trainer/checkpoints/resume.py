"""Compares a launch with the checkpoint that it would resume from."""

from collections.abc import Iterator, Mapping
from typing import Any

from rlcore.checkpoint import PASS_RATES, VISION_TOWER, Checkpoint, Identity, Progress
from rlcore.errors import UserError
from rlcore.settings.schema import Settings
from rlcore.settings.schema.roles import WeightsSettings
from rlcore.settings.secrets import is_same_setting, redacted_settings, redacted_value
from rlcore.settings.verl_keys import ACTOR, MODEL, ROLLOUT
from trainer.wording import listing

# These name digests in checkpoints, and appear in messages.
ADAPTER = "the starting adapter"
REWARD_FILE = "the reward file"
REWARD_FUNCTION = "the reward function"  # one that was given in Python
PLUGINS = "the plugins"
AGENT_FILES = "the files of the tools and agents"
IMAGE_PROCESSOR = "the image processor"  # only a run with images has it

_NEW_RUN_HINT = "To start a new run, change trainer.default_local_dir, or set trainer.resume_mode=disable."
_IGNORED_KEYS = {
    "trainer.resume_mode",
    "trainer.resume_from_path",
    "trainer.default_local_dir",
    "trainer.rollout_data_dir",
}
# It changes no result, and the first release accepted it without storing it.
_IGNORED_ENDING = ".ulysses_sequence_parallel_size"
_REWARD_PATH = "custom_reward_function.path"
# Prefixes of the keys that change what a held-out reward means.
KEYS_THAT_AFFECT_REWARDS = (
    "custom_reward_function.",
    "reward.default",
    "reward.failure_score",
    "reward.gsm8k_method",
    "reward.outcomes",
    "reward.required",
    "reward.reward_kwargs",
    "reward.reward_manager",
    "reward.reward_model.enable",
    "reward.reward_model.max_length",
    "reward.reward_model.model_path",
    "reward.weights",
    "data.apply_chat_template_kwargs",
    "data.max_prompt_length",
    "data.max_response_length",
    "data.mm_processor_kwargs",
    "data.system_prompt",
    "distillation.distillation_loss.topk",
    "sft.max_length",
    f"{ROLLOUT}.agent.",
    f"{ROLLOUT}.max_model_len",
    f"{ROLLOUT}.multi_turn.",
    f"{ROLLOUT}.stop",
    f"{ROLLOUT}.val_kwargs.",
)
_VALIDATION_DATA = "the validation data"


def check_launch(checkpoint: Checkpoint, settings: Settings, identity: Identity, total_steps: int) -> None:
    """Refuses to resume with other training data, another adapter, other LoRA sizes, or fewer steps than are done.

    These checks need no model, so they run before one loads.
    """
    if checkpoint.manifest.identity.training_data != identity.training_data:
        raise UserError(
            f"{checkpoint.path} was trained on other data: the rows differ, or which of them are kept, as by "
            f"a length limit or data.train_max_samples.\n{_NEW_RUN_HINT} "
            "python -m trainer.export gives its weights."
        )
    if ADAPTER in _changed_inputs(checkpoint, identity):
        raise UserError(
            f"{checkpoint.path} was trained from another adapter than the one that is now at "
            f"{MODEL}.lora_adapter_path.\n{_NEW_RUN_HINT}"
        )
    if checkpoint.step > total_steps:
        raise UserError(
            f"{checkpoint.path} is past this run's last step, {total_steps}. Lengthen the run.\n{_NEW_RUN_HINT}"
        )
    changes = _changes(checkpoint, settings)
    models: dict[str, WeightsSettings] = {MODEL: settings.actor_rollout_ref.model}
    if settings.uses_critic and "critic" in checkpoint.manifest.identity.models:
        models["critic.model"] = settings.critic.model
    has_images = IMAGE_PROCESSOR in identity.inputs
    if has_images != (IMAGE_PROCESSOR in checkpoint.manifest.identity.inputs):
        had, has = ("no images", "some") if has_images else ("images", "none")
        raise UserError(
            f"{checkpoint.path} is of a run with {had}, and this one's data has {has}. Only a run with images holds "
            f"the vision tower.\n{_NEW_RUN_HINT}"
        )
    key = f"{ACTOR}.freeze_vision_tower"
    if has_images and key in changes and not all(model.uses_lora for model in models.values()):
        raise UserError(
            f"{checkpoint.path} has {key}={changes[key][0]}, and its optimizer state is for other parameters than "
            f"this launch would train.\n{_NEW_RUN_HINT}"
        )
    for section, model in models.items():
        if model.lora_adapter_path:  # it brings its own rank and alpha
            continue
        for name in ("lora_rank", "lora_alpha") if model.uses_lora else ("lora_rank",):
            key = f"{section}.{name}"
            if key in changes:
                old, new = changes[key]
                raise UserError(
                    f"{checkpoint.path} has {key}={old}, and with {new} it is another model.\n{_NEW_RUN_HINT}"
                )


def check_finished(checkpoint: Checkpoint, settings: Settings, identity: Identity) -> None:
    """Refuses to present a finished run as the result of other settings, other files or another model."""
    check_models(checkpoint, identity.models)
    if changed := [*_changes(checkpoint, settings), *_changed_inputs(checkpoint, identity)]:
        raise UserError(
            f"The run in {checkpoint.path.parent} has finished, so the change to {listing(changed)} would do nothing.\n"
            f"{_NEW_RUN_HINT} To continue this one, raise trainer.total_training_steps."
        )


def check_models(checkpoint: Checkpoint, models: Mapping[str, str]) -> list[str]:
    """Raises if a starting model differs from the checkpoint's. Returns the roles that the checkpoint also has.

    `models` maps each trained role, and any vision tower of the actor, to the fingerprint of its starting weights.
    """
    stored = checkpoint.manifest.identity.models
    for role, digest in models.items():
        if stored.get(role, digest) != digest:
            key = f"{'critic.model' if role == 'critic' else MODEL}.path"
            other = "a model with another vision tower" if role == VISION_TOWER else "another model"
            path = dict(_leaves(checkpoint.manifest.settings))[key]
            raise UserError(
                f"{checkpoint.path} was trained from {other}, {path}. "
                f"{key} must have those weights, wherever they are now.\n{_NEW_RUN_HINT}"
            )
    return [role for role in models if role in stored and role != VISION_TOWER]


def describe_resume(checkpoint: Checkpoint, settings: Settings, identity: Identity) -> str:
    """Returns the message for a resume, which lists the settings and inputs that have changed."""
    changes = [f"  {key}: {old} -> {new}" for key, (old, new) in _changes(checkpoint, settings).items()]
    changes += [f"  The content of {name}." for name in _changed_inputs(checkpoint, identity)]
    if changes_reward_meaning(checkpoint, settings, identity):
        changes.append("  Held-out rewards will not be comparable with the earlier ones, so best/ is reset.")
    if PASS_RATES in checkpoint.manifest.files and _outdates_pass_rates(checkpoint, settings, identity):
        changes.append("  The rows' pass rates are counted again from here.")
    if settings.uses_critic and "critic" not in checkpoint.manifest.identity.models:
        changes.append("  The critic is new, and starts from critic.model.path.")
    text = f"Resuming from step {checkpoint.step}, in {checkpoint.path}."
    return "\n".join([f"{text} These have changed since, and apply from here on:", *changes]) if changes else text


def changes_reward_meaning(checkpoint: Checkpoint, settings: Settings, identity: Identity) -> bool:
    """Whether the launch changes something that makes its rewards or lengths incomparable with the checkpoint's."""
    return bool(_changes_to_rewards(checkpoint, settings, identity))


def progress_of(checkpoint: Checkpoint, settings: Settings, identity: Identity) -> Progress:
    """Returns the checkpoint's progress, without an adapted KL coefficient or pass rates that the launch outdates."""
    update: dict[str, Any] = {}
    if "algorithm.kl_ctrl.kl_coef" in _changes(checkpoint, settings):
        update["kl_coefficient"] = None
    outdated = _outdates_pass_rates(checkpoint, settings, identity)
    update["pass_rates"] = b"" if outdated else checkpoint.read_pass_rates()
    return checkpoint.manifest.progress.model_copy(update=update)


def flat_settings(settings: Settings) -> dict[str, Any]:
    return dict(_leaves(redacted_settings(settings)))


def _changes_to_rewards(checkpoint: Checkpoint, settings: Settings, identity: Identity) -> list[str]:
    """Names the changed inputs and keys that affect a reward."""
    inputs = [name for name in _changed_inputs(checkpoint, identity) if name != PLUGINS]
    keys = set(_changes(checkpoint, settings))
    if REWARD_FILE in checkpoint.manifest.identity.inputs and REWARD_FILE in identity.inputs:
        keys.discard(_REWARD_PATH)  # the file has only moved
    return inputs + [key for key in keys if key.startswith(KEYS_THAT_AFFECT_REWARDS)]


def _outdates_pass_rates(checkpoint: Checkpoint, settings: Settings, identity: Identity) -> bool:
    changes = _changes_to_rewards(checkpoint, settings, identity)
    return any(not name.startswith((_VALIDATION_DATA, f"{ROLLOUT}.val_kwargs.")) for name in changes)


def _changed_inputs(checkpoint: Checkpoint, identity: Identity) -> list[str]:
    """Names the inputs whose content differs. A digest that the checkpoint lacks is no change."""
    stored = checkpoint.manifest.identity
    changed = [name for name, digest in identity.inputs.items() if stored.inputs.get(name, digest) != digest]
    if stored.validation_data != identity.validation_data:
        changed.append(_VALIDATION_DATA)
    return changed


def _changes(checkpoint: Checkpoint, settings: Settings) -> dict[str, tuple[Any, Any]]:
    """Maps each changed key to its (old, new) values. A key that the checkpoint lacks had its default."""
    old = flat_settings(Settings()) | dict(_leaves(checkpoint.manifest.settings))
    new = flat_settings(settings)
    return {
        key: (redacted_value(key, old.get(key)), new.get(key))
        for key in old | new
        if key not in _IGNORED_KEYS and not key.endswith(_IGNORED_ENDING)
        if not is_same_setting(key, old.get(key), new.get(key))
    }


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted key, value) for every value in a nested dict."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
