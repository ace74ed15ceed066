"""Loads the model of each role, ready to be sharded."""

import torch
from transformers import PreTrainedModel

from rlcore.seeds import derive_seed
from rlcore.settings.schema.reward import RewardModelSettings
from rlcore.settings.schema.roles import CriticSettings, FsdpSettings, WeightsSettings
from workers.fsdp.model import ShardedModel
from workers.fsdp.scorers import LastTokenScorer, SequenceScorer, TokenScorer
from workers.model.architecture import Architecture, inspect_architecture
from workers.model.compiling import compile_layers
from workers.model.head import value_head
from workers.model.images.cache import ImageCache
from workers.model.images.encoder import ImageEncoder
from workers.model.loading import fingerprint, open_classifier, open_critic, open_model, tower_fingerprint
from workers.model.lora import Adapters
from workers.model.policy_head import PolicyHead
from workers.model.teacher_head import TeacherHead
from workers.model.vision import freeze_vision
from workers.roles.hosted import Roles, Teacher


def build_policy(
    roles: Roles,
    architecture: Architecture,
    device: torch.device,
    chunk_logits: int,
    trainable: bool,
    images: ImageCache | None,
) -> ShardedModel:
    """Loads the actor if `trainable` is true, and otherwise the reference model."""
    settings = roles.policy
    model = open_model(settings.model, with_vision=bool(images)).requires_grad_(trainable)
    compiled = _compiles(roles, architecture, device)
    origin = fingerprint(model)
    adapters = Adapters(model, settings.model, derive_seed(roles.seed, "lora")) if settings.model.uses_lora else None
    if compiled:
        compile_layers(model)
    head = PolicyHead(architecture.logits, settings.rollout.temperature, chunk_logits, compiled)
    fsdp = (settings.actor if trainable else settings.ref).fsdp_config
    scorer = TokenScorer(model, head, architecture.packs, compiled, _image_encoder(roles, model, images))
    return ShardedModel(scorer, fsdp, device, adapters, origin, tower_fingerprint(model) if images else "")


def build_critic(
    roles: Roles, settings: CriticSettings, device: torch.device, images: ImageCache | None
) -> ShardedModel:
    model, value_layer = open_critic(settings.model, with_vision=bool(images))
    architecture = inspect_architecture(model, roles.longest_sequence)  # on the CPU, before it is sharded
    model.set_output_embeddings(value_layer)
    origin = fingerprint(model)
    seed = derive_seed(roles.seed, "critic lora")
    adapters = Adapters(model, settings.model, seed) if settings.model.uses_lora else None
    value_layer.requires_grad_()
    compiled = _compiles(roles, architecture, device)
    if compiled:
        compile_layers(model)
    scorer = TokenScorer(model, value_head, architecture.packs, compiled, _image_encoder(roles, model, images))
    return ShardedModel(scorer, settings.fsdp, device, adapters, origin)


def build_teacher(
    roles: Roles,
    teacher: Teacher,
    device: torch.device,
    chunk_logits: int,
    student_width: int,
    images: ImageCache | None,
) -> ShardedModel:
    model = open_model(teacher.model, teacher.path_key, with_vision=bool(images)).requires_grad_(False)
    # It is inspected on the CPU, before it is sharded.
    architecture = inspect_architecture(model, roles.longest_sequence, roles.policy.model.fp32_output_layer)
    compiled = _compiles(roles, architecture, device)
    if compiled:
        compile_layers(model)
    head = TeacherHead(
        transform=architecture.logits,
        chunk_logits=chunk_logits,
        top_k=teacher.top_k,
        student_width=student_width,
        student_stop_ids=teacher.student_stop_ids,
        own_stop_ids=teacher.own_stop_ids,
    )
    scorer = TokenScorer(model, head, architecture.packs, compiled, _image_encoder(roles, model, images))
    return ShardedModel(scorer, teacher.fsdp, device)


def build_reward_model(
    settings: RewardModelSettings, device: torch.device, longest_sequence: int, splits_sequences: bool
) -> ShardedModel:
    weights = WeightsSettings(path=settings.model_path, trust_remote_code=settings.trust_remote_code)
    fsdp = FsdpSettings(dtype=settings.dtype)
    classifier = open_classifier(weights).requires_grad_(False)
    if not splits_sequences:
        return ShardedModel(SequenceScorer(classifier), fsdp, device)
    model, _ = open_critic(weights)  # the same body as a language model, on which packing can be tried
    packs = inspect_architecture(model, longest_sequence).packs
    model.set_output_embeddings(classifier.score)
    return ShardedModel(LastTokenScorer(model.requires_grad_(False), packs), fsdp, device)


def _image_encoder(roles: Roles, model: PreTrainedModel, images: ImageCache | None) -> ImageEncoder | None:
    """Also freezes the model's vision tower, unless the run trains towers."""
    if images is None:
        return None
    if not roles.trains_vision_tower:
        freeze_vision(model)
    return ImageEncoder(model, images)


def _compiles(roles: Roles, architecture: Architecture, device: torch.device) -> bool:
    return architecture.packs and device.type == "cuda" and roles.policy.actor.use_torch_compile
