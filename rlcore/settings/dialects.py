"""How the commands differ in the keys that they take. All of them fill in the one `Settings`."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlcore.settings.verl_keys import ACTOR, MODEL, REF, ROLLOUT


@dataclass(frozen=True)
class Dialect:
    """A command's own keys and defaults. The schema's keys work under every dialect. All keys are dotted."""

    spellings: Mapping[str, str] = field(default_factory=dict)  # of keys or whole sections
    defaults: Mapping[str, Any] = field(default_factory=dict)
    no_effect: Mapping[str, str] = field(default_factory=dict)  # keys and sections, each with the reason
    switches: Mapping[tuple[str, str], str] = field(default_factory=dict)  # a key and a word, and the key it turns on
    older_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by a key that marks an old launch

    def defaults_for(self, given_keys: Container[str]) -> dict[str, Any]:
        """A launch that was written for an older trainer gets that trainer's defaults."""
        defaults = dict(self.defaults)
        for key, older in self.older_defaults.items():
            if key in given_keys:
                defaults |= older
        return defaults


NO_DIALECT = Dialect()


def _unused(reason: str, keys: str) -> dict[str, str]:
    return dict.fromkeys(keys.split(), reason)


_SFT_DATA_KEYS = """messages_key tools_key enable_thinking_key enable_thinking_default prompt_key response_key
    prompt_dict_keys response_dict_keys text_key max_length"""

# The keys of verl's `sft_trainer`, and of the `fsdp_sft_trainer` that it replaced.
SFT = Dialect(
    spellings={
        "model": MODEL,
        "model.partial_pretrain": f"{MODEL}.path",
        "model.fsdp_config": f"{ACTOR}.fsdp_config",
        "model.fsdp_config.cpu_offload": f"{ACTOR}.fsdp_config.optimizer_offload",
        "model.fsdp_config.offload_params": f"{ACTOR}.fsdp_config.param_offload",
        "model.strategy": f"{ACTOR}.strategy",
        "engine": f"{ACTOR}.fsdp_config",
        "engine.strategy": f"{ACTOR}.strategy",
        "engine.use_torch_compile": f"{ACTOR}.use_torch_compile",
        "optim": f"{ACTOR}.optim",
        "optim.lr_scheduler": f"{ACTOR}.optim.lr_scheduler_type",
        "optim.warmup_steps_ratio": f"{ACTOR}.optim.lr_warmup_steps_ratio",
        **dict.fromkeys(["checkpoint", "trainer.checkpoint"], f"{ACTOR}.checkpoint"),
        "profiler": f"{ACTOR}.profiler",
        "use_remove_padding": f"{ACTOR}.use_remove_padding",
        "ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
        **{f"data.{name}": f"sft.{name}" for name in _SFT_DATA_KEYS.split()},
        **{f"data.multiturn.{name}": f"sft.{name}" for name in ("messages_key", "tools_key", "enable_thinking_key")},
        "data.chat_template": f"{MODEL}.custom_chat_template",
        "data.max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
        "data.micro_batch_size": f"{ACTOR}.ppo_micro_batch_size",
        "data.micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
        "data.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
        **dict.fromkeys(["data.pad_mode", "data.balance_dp_token"], f"{ACTOR}.use_remove_padding"),
        "data.num_workers": "data.dataloader_num_workers",
        "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
        "trainer.profile_interval": "trainer.profile_continuous_steps",
    },
    defaults={
        "sft.enable": True,
        "data.train_batch_size": 256,
        f"{ACTOR}.optim.lr": 1e-5,
        "trainer.total_epochs": 4,
        "trainer.val_before_train": False,
        "trainer.project_name": "gsm8k-sft",
        "trainer.experiment_name": "test",
        "trainer.seed": 1,
    },
    older_defaults={
        "model.partial_pretrain": {
            f"{ACTOR}.optim.betas": [0.9, 0.95],
            f"{ACTOR}.optim.lr_scheduler_type": "cosine",
            f"{ACTOR}.optim.lr_warmup_steps_ratio": 0.1,
        }
    },
    no_effect={
        "data.multiturn.enable": "each row's columns say which format it has",
        "data.ignore_input_ids_mismatch": "each turn is rendered as it is at inference",
        "trainer.resume_path": "the checkpoint to resume from is trainer.resume_from_path, as in verl",
    },
    switches={
        ("trainer.test_freq", "after_each_epoch"): "sft.validate_each_epoch",
        ("trainer.save_freq", "after_each_epoch"): "sft.save_each_epoch",
    },
)

_SAMPLING_KEYS = ("n", "do_sample", "temperature", "top_p", "top_k")

# These commands sample as a validation does, and verl's generation command has its sampling keys under `rollout`.
EVALUATION = Dialect(
    spellings={
        "model": MODEL,
        "rollout": ROLLOUT,
        **{
            f"{section}.{name}": f"{ROLLOUT}.val_kwargs.{name}"
            for section in ("rollout", ROLLOUT)
            for name in _SAMPLING_KEYS
        },
        "data.n_samples": f"{ROLLOUT}.val_kwargs.n",
        "data.data_source_key": "data.reward_fn_key",
        **dict.fromkeys(["rollout.prompt_length", f"{ROLLOUT}.prompt_length"], "data.max_prompt_length"),
    },
    defaults={"trainer.val_only": True},
    no_effect={
        **_unused(
            "nothing is trained",
            f"""{ACTOR} {REF} actor_rollout_ref.hybrid_engine critic algorithm distillation sft pipeline health
            reward.overlong_buffer data.train_files data.train_batch_size data.train_max_samples data.gen_batch_size
            {ROLLOUT}.repetition_penalty {MODEL}.enable_gradient_checkpointing trainer.total_epochs
            trainer.total_training_steps trainer.test_freq trainer.val_before_train trainer.val_only""",
        ),
        **_unused(
            "the results go to the output alone",
            """trainer.default_local_dir trainer.rollout_data_dir trainer.validation_data_dir trainer.logger
            trainer.project_name trainer.experiment_name trainer.save_freq trainer.save_best trainer.autosave_minutes
            trainer.resume_mode trainer.resume_from_path trainer.log_val_generations trainer.show_answers
            trainer.profile_steps""",
        ),
        "data.batch_size": "the engine takes prompts as it has room for them",
    },
)

GENERATION = Dialect(
    spellings=EVALUATION.spellings,
    defaults={**EVALUATION.defaults, "reward.required": False},
    no_effect={**EVALUATION.no_effect, **_unused("nothing is graded", "custom_reward_function reward")},
)
