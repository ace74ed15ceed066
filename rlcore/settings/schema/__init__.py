"""Every supported setting, with its default. The names and meanings are verl's.

docs/settings.md is generated from this package by `make docs`.
"""

from typing import Self

from pydantic import model_validator

from rlcore.seeds import derive_seed
from rlcore.settings.schema.algorithm import AlgorithmSettings
from rlcore.settings.schema.correction import CorrectionSettings
from rlcore.settings.schema.data import DataSettings
from rlcore.settings.schema.distillation import DistillationSettings
from rlcore.settings.schema.health import HealthSettings
from rlcore.settings.schema.kinds import Section
from rlcore.settings.schema.pipeline import PipelineSettings
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.settings.schema.roles import CriticSettings, WorkerSettings
from rlcore.settings.schema.sft import SftSettings
from rlcore.settings.schema.trainer import TrainerSettings
from rlcore.types import MOST_KEPT_IDS


class Settings(Section):
    data: DataSettings = DataSettings()
    actor_rollout_ref: WorkerSettings = WorkerSettings()
    critic: CriticSettings = CriticSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    custom_reward_function: CustomRewardSettings = CustomRewardSettings()
    reward: RewardSettings = RewardSettings()
    distillation: DistillationSettings = DistillationSettings()
    sft: SftSettings = SftSettings()
    pipeline: PipelineSettings = PipelineSettings()
    health: HealthSettings = HealthSettings()
    trainer: TrainerSettings = TrainerSettings()

    @property
    def validation_tokens(self) -> int:
        return self.actor_rollout_ref.rollout.val_kwargs.max_tokens or self.data.max_response_length

    @property
    def longest_response(self) -> int:
        """The largest response limit, in tokens, of training and of validation, where the run has them."""
        training = 0 if self.trainer.val_only else self.data.max_response_length
        return max(training, self.validation_tokens if self.data.val_files else 0)

    @property
    def longest_sequence(self) -> int:
        """The most tokens that a prompt and its response have together."""
        if self.sft.enable:
            return self.sft.max_length
        return self.actor_rollout_ref.rollout.fit_sequence(self.data.max_prompt_length + self.longest_response)

    @property
    def kept_set_bytes(self) -> int:
        """The size of the kept sets of a step of full-length responses, where the settings decide it, and otherwise 0.

        Under top-k alone every token records k ids of 4 bytes. Top-p keeps far fewer of a trained model's.
        """
        rollout = self.actor_rollout_ref.rollout
        if not (rollout.replays and rollout.top_p == 1 and 0 < rollout.top_k <= MOST_KEPT_IDS):
            return 0
        return 4 * rollout.top_k * self.data.train_batch_size * rollout.n * self.data.max_response_length

    @property
    def keeps_best(self) -> bool:
        """Whether the run writes best/."""
        return bool(self.trainer.save_best and self.trainer.test_freq > 0 and self.data.val_files)

    @property
    def sampling_seed(self) -> int:
        own = self.actor_rollout_ref.rollout.seed
        return self.trainer.seed if own is None else derive_seed(self.trainer.seed, "rollout", own)

    @property
    def data_seed(self) -> int | None:
        """The seed that shuffles the data, or None if it is not shuffled."""
        if not self.data.shuffle:
            return None
        return self.trainer.seed if self.data.seed is None else self.data.seed

    @property
    def trains_on_samples(self) -> bool:
        """Whether the run trains on what the model generates."""
        return not (self.trainer.val_only or self.sft.enable)

    @property
    def distills(self) -> bool:
        return self.distillation.enabled and self.trains_on_samples

    @property
    def uses_advantages(self) -> bool:
        """Whether the loss depends on rewards. It does not in supervised fine-tuning, or in distillation alone."""
        distills_alone = self.distillation.enabled and not self.distillation.distillation_loss.use_task_rewards
        return not (self.sft.enable or distills_alone)

    @property
    def pipelined(self) -> bool:
        return self.trains_on_samples and not self.actor_rollout_ref.hybrid_engine

    @property
    def streams(self) -> bool:
        """Whether samples may be generated ahead of their step."""
        return self.pipelined or (self.pipeline.partial_rollouts and self.trains_on_samples)

    @property
    def lags(self) -> bool:
        """Whether a step's samples may come from older weights than its own."""
        return self.streams and self.pipeline.max_lag != 0

    @property
    def weight_update_interval(self) -> int:
        return self.pipeline.weight_update_interval if self.pipelined else 1

    @property
    def sequence_parallel_sizes(self) -> dict[str, int]:
        """The sizes that are set for the sharded models of this run, by role."""
        roles = self.actor_rollout_ref
        actor = roles.actor.fsdp_config.sequence_parallel_size(roles.actor.ulysses_sequence_parallel_size)
        sizes = {"actor": actor}
        if self.uses_reference and not roles.model.uses_lora:
            own = roles.ref.fsdp_config.sequence_parallel_size(roles.ref.ulysses_sequence_parallel_size)
            sizes["reference"] = own or actor
        if self.uses_critic:
            sizes["critic"] = self.critic.fsdp.sequence_parallel_size(self.critic.ulysses_sequence_parallel_size)
        if self.reward.reward_model.enable:
            sizes["reward_model"] = self.reward.reward_model.ulysses_sequence_parallel_size
        return {role: size for role, size in sizes.items() if size}

    @property
    def uses_critic(self) -> bool:
        return self.uses_advantages and self.algorithm.adv_estimator == "gae"

    @property
    def uses_reference(self) -> bool:
        has_kl_term = self.actor_rollout_ref.actor.has_kl_loss or self.algorithm.use_kl_in_reward
        return self.uses_advantages and has_kl_term

    @property
    def critic_like_actor(self) -> CriticSettings:
        """The critic's settings, with the actor's value for each unset mini-batch or loss aggregation setting."""
        shared = ("ppo_mini_batch_size", "ppo_epochs", "shuffle", "loss_agg_mode", "loss_scale_factor")
        unset = [name for name in shared if getattr(self.critic, name) is None]
        return self.critic.model_copy(update={name: getattr(self.actor_rollout_ref.actor, name) for name in unset})

    @model_validator(mode="after")
    def _name_experiment_for_rewards(self) -> Self:
        """The name is stored with the reward's settings, so that an evaluation of the run gives the same one."""
        manager = self.reward.reward_manager
        if manager.name == "gdpo" and manager.experiment_name is None:
            manager = manager.model_copy(update={"experiment_name": self.trainer.experiment_name})
            reward = self.reward.model_copy(update={"reward_manager": manager})
            object.__setattr__(self, "reward", reward)  # the model is frozen
        return self

    @property
    def policy_loss_mode(self) -> str:
        """The policy loss in effect. Bypass mode's `reinforce` is the loss that is otherwise called `gpg`."""
        if self.algorithm.rollout_correction.replaces_policy_loss:
            return "gpg"
        return self.actor_rollout_ref.actor.policy_loss.loss_mode

    @property
    def correction(self) -> CorrectionSettings:
        """The rollout correction in effect, under either of its names.

        Samples that may lag get token importance weights by default. Clipping against the sampler's stale log-probs
        instead, as bypass mode does, zeroes the gradient of the very tokens that the policy is learning.
        """
        correction = self.algorithm.rollout_correction
        if correction.bypass_mode and not correction.replaces_policy_loss:
            return correction.model_copy(update={"rollout_is": None})
        cap = self.actor_rollout_ref.actor.tis_imp_ratio_cap
        if cap > 0:
            correction = correction.model_copy(update={"rollout_is_threshold": cap})
        if correction.rollout_is is None and (cap > 0 or (self.lags and not correction.bypass_mode)):
            correction = correction.model_copy(update={"rollout_is": "token"})
        return correction
