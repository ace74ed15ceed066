"""The distillation losses on hand-built episodes, on real workers, against plain transformers."""

from dataclasses import replace

import pytest
import torch

from rlcore.algorithms.distillation import Divergence
from rlcore.algorithms.objective import ActorObjective
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.batching.batch import Batch
from rlcore.settings.schema.correction import CorrectionSettings
from rlcore.settings.schema.distillation import DistillationLossSettings
from rlcore.settings.schema.roles import ActorSettings
from tests.support.inputs import inputs_of
from tests.support.modeling import plain
from tests.support.modeling.models import EOS, make_model, open_plain, save_model
from tests.support.settings import FLOAT32, settings_of, sums, write_rows
from tests.support.workers import ReusableWorker
from tests.trainer.update.test_episodes import (
    LIMIT,
    WithoutOptimizerSteps,
    aggregate,
    build_episodes,
    plain_advantages,
    plain_gradient,
)
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.step_episodes import StepEpisodes
from trainer.update.learner import LearnerSettings, PolicyGradientLearner
from trainer.update.teachers import Teachers

TOP_K, COEFFICIENT, OTHER_STOP = 5, 0.3, 7
LOSSES = [
    {"loss_mode": "k3"},
    {"loss_mode": "k2", "loss_max_clamp": 0.5},
    {"loss_mode": "abs"},
    {"loss_mode": "k1", "use_policy_gradient": True, "loss_max_clamp": 1.0},
    {"loss_mode": "k3", "use_policy_gradient": True},
    {"loss_mode": "forward_kl_topk"},
    {"loss_mode": "forward_kl_topk", "log_prob_min_clamp": -4.0},
]


class Distiller:
    """Loads a student and its teachers on a group as a run would, and takes gradients without stepping."""

    def __init__(self, group, folder, student, teachers, *overrides):
        """`teachers` has the folder of each data source's teacher."""
        rows = [row | {"data_source": next(iter(teachers))} for row in sums(3)]
        self._group = group
        self._common = [
            *FLOAT32,
            f"model.path={student}",
            f"data={{train_batch_size: 3, max_prompt_length: 8, max_response_length: {LIMIT}}}",
            f"data.train_files={write_rows(folder, rows)}",
            "reward.default=exact",
            "algorithm.adv_estimator=grpo",
            "rollout.n=3",
            "rollout.max_logprob_gap=10",
            "actor.ppo_max_token_len_per_gpu=20",  # less than the episode of three rows has
            "distillation.enabled=true",
            f"distillation.distillation_loss={{topk: {TOP_K}, distillation_loss_coef: {COEFFICIENT}}}",
            *(
                f"distillation.teacher_models.{key}={{key: {key}, model_path: {path}}}"
                for key, path in teachers.items()
            ),
            *overrides,
        ]
        self._roles = inputs_of(settings_of(*self._common)).roles
        group.call(ReusableWorker.load, self._roles)

    def teachers(self, settings=None):
        settings = settings or settings_of(*self._common)
        return Teachers.of(self._group, self._roles.teachers, settings.distillation, Stopwatch())

    def learn(self, episodes, loss, *overrides):
        """Returns the metrics and the gradient."""
        given = [f"distillation.distillation_loss.{key}={value}" for key, value in loss.items()]
        settings = settings_of(*self._common, *given, *overrides)
        workers = WithoutOptimizerSteps(self._group)
        learner = PolicyGradientLearner(
            workers, LearnerSettings.of(settings), 1, Stopwatch(), None, teachers=self.teachers(settings)
        )
        return learner.learn(1, StepEpisodes(episodes)), workers.gradient


def distributions(model, episode, temperature=1.0):
    """The log-probs of every token, at each trained position: [trained tokens, vocabulary]."""
    rows = [plain.log_distribution(model, row.prompt_ids, row.response_ids, temperature) for row in episode.rows]
    return torch.cat([each[row.loss_mask] for each, row in zip(rows, episode.rows, strict=True)])


def plain_divergence(loss, student, teacher, ids):
    if loss["loss_mode"] == "forward_kl_topk":
        theirs, top_ids = teacher.topk(TOP_K)
        known = top_ids < student.shape[1]
        ours = student.gather(1, top_ids * known)
        if floor := loss.get("log_prob_min_clamp"):
            theirs, ours = theirs.clamp(min=floor), ours.clamp(min=floor)
        value = (theirs.exp() * (theirs - ours) * known).sum(1).clamp(min=0)
    else:
        gap = (student[range(len(ids)), ids] - teacher[range(len(ids)), ids]).flatten()
        k3 = ((-gap).exp() + gap - 1).clamp(max=10)
        value = {"k1": gap, "abs": gap.abs(), "k2": gap**2 / 2, "k3": k3}[loss["loss_mode"]]
    limit = loss.get("loss_max_clamp", torch.inf)
    return value.clamp(-limit, limit)


def ratio(student, ids):
    """The probability ratio of a step's only update, which is 1 and has a gradient."""
    sampled = student[range(len(ids)), ids].flatten()
    return (sampled - sampled.detach()).exp()


def plain_loss(loss, pairs, episodes, mode="token-mean"):
    """`pairs` has the student's and the teacher's distributions for each episode."""
    losses = []
    for (student, teacher), episode in zip(pairs, episodes, strict=True):
        value = plain_divergence(loss, student, teacher, episode.sampled_ids)
        losses.append(value.detach() * ratio(student, episode.sampled_ids) if "use_policy_gradient" in loss else value)
    return aggregate(mode, losses)


def plain_held_out_kl(pairs):
    student, teacher = (torch.cat(side).detach().double().exp() for side in zip(*pairs, strict=True))
    theirs, top_ids = teacher.topk(TOP_K)
    ours = student.gather(1, top_ids)
    theirs, ours = (torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in (theirs, ours))
    return float((theirs * (theirs / ours).log()).sum(1).mean())


def assert_same(result, model, distillation_loss, whole_loss):
    metrics, gradient = result
    assert metrics["distillation/loss"] == pytest.approx(float(distillation_loss.detach()), rel=1e-4)
    want = plain_gradient(model, whole_loss)
    assert max(each.abs().max() for each in want.values()) > 1e-2
    torch.testing.assert_close(gradient, want, atol=2e-5, rtol=1e-4)


@pytest.fixture(params=[1, 2], ids=["one worker", "two workers"])
def group(request, group_of):
    return group_of(request.param)


def test_each_loss_and_its_gradient_equal_plain_transformers_alone_and_with_rewards(group, tmp_path, model_path):
    """The student's log-probs are at the sampling temperature, and the teacher's at 1."""
    student, teacher = open_plain(model_path()), open_plain(model_path("qwen2", seed=1))
    distiller = Distiller(group, tmp_path, model_path(), {"x": model_path("qwen2", seed=1)}, "rollout.temperature=0.8")
    episodes = build_episodes(student)
    pairs = [(distributions(student, each, 0.8), distributions(teacher, each).detach()) for each in episodes]
    advantages = plain_advantages("grpo", episodes, None)
    policy_losses = [
        -torch.tensor(own) * ratio(pair[0], episode.sampled_ids)
        for own, pair, episode in zip(advantages, pairs, episodes, strict=True)
    ]
    for loss in LOSSES:
        # Without task rewards, neither the coefficient nor the entropy bonus counts.
        alone = plain_loss(loss, pairs, episodes)
        result = distiller.learn(episodes, loss | {"use_task_rewards": False}, "actor.entropy_coeff=0.1")
        assert_same(result, student, alone, alone)

        mode = "seq-mean-token-mean"
        added = plain_loss(loss, pairs, episodes, mode)
        result = distiller.learn(episodes, loss, f"actor.loss_agg_mode={mode}")
        assert_same(result, student, added, aggregate(mode, policy_losses) + COEFFICIENT * added)
    assert distiller.teachers().held_out_kl(episodes) == pytest.approx(plain_held_out_kl(pairs), rel=1e-4)


def with_last_token(episode, token):
    *earlier, last = episode.rows
    return replace(episode, rows=[*earlier, replace(last, response_ids=[*last.response_ids[:-1], token])])


def test_each_data_source_has_its_teacher_whatever_its_width_or_stop_token(group, tmp_path, model_path, monkeypatch):
    stops_otherwise = make_model("qwen2", seed=2, eos_token_id=OTHER_STOP)
    with torch.no_grad():  # so that its stop token is often among the most likely
        stops_otherwise.lm_head.weight[OTHER_STOP] *= 3
    paths = {"wide": model_path("lfm2", seed=1, vocab_size=80), "stops": save_model(tmp_path / "b", stops_otherwise)}
    student, teachers = open_plain(model_path()), {key: open_plain(path) for key, path in paths.items()}
    distiller = Distiller(group, tmp_path, model_path(), paths)

    sources = ["stops", "wide", "stops", "wide", "wide", "stops", "stops", "wide"]
    episodes = [
        replace(
            with_last_token(episode, OTHER_STOP if number == 5 else EOS), task=replace(episode.task, data_source=key)
        )
        for number, (episode, key) in enumerate(zip(build_episodes(student), sources, strict=True))
    ]

    def pair(episode, moves_all):
        """The teacher's two stop tokens count as the student's. Its own keeps nothing, or the lesser of the two."""
        theirs = distributions(teachers[episode.task.data_source], episode).detach()
        if episode.task.data_source == "stops":
            both = theirs[:, [EOS, OTHER_STOP]]
            theirs[:, EOS] = both.logsumexp(1)
            theirs[:, OTHER_STOP] = -torch.inf if moves_all else both.amin(1)
        return distributions(student, episode), theirs

    for loss in ({"loss_mode": "k1", "use_policy_gradient": True}, {"loss_mode": "forward_kl_topk"}):
        pairs = [pair(episode, moves_all=loss["loss_mode"] != "k1") for episode in episodes]
        want = plain_loss(loss, pairs, episodes)
        assert_same(distiller.learn(episodes, loss | {"use_task_rewards": False}), student, want, want)
    top_ids = [theirs.topk(TOP_K).indices for _, theirs in pairs]
    assert (top_ids[0] == EOS).any() and any((ids >= 64).any() for ids in top_ids)

    monkeypatch.setattr("trainer.update.teachers._HELD_OUT_EPISODES", 3)
    held_out = [episode for episode in episodes if episode.task.data_source == "stops"]
    want = plain_held_out_kl([pair(episode, moves_all=True) for episode in held_out])
    assert distiller.teachers().held_out_kl(held_out) == pytest.approx(want, rel=1e-4)


def test_a_students_several_stop_tokens_count_as_one(group_of, tmp_path, model_path):
    path = save_model(tmp_path / "student", make_model(eos_token_id=[EOS, 9]))
    student, teacher = open_plain(path), open_plain(model_path("qwen2", seed=1))
    distiller = Distiller(group_of(1), tmp_path, path, {"x": model_path("qwen2", seed=1)})
    episodes = [with_last_token(each, (EOS, 9)[number % 2]) for number, each in enumerate(build_episodes(student))]

    def merged(model, episode):
        logprobs = distributions(model, episode)
        either = logprobs[:, [EOS, 9]].logsumexp(1, keepdim=True)
        return torch.where(torch.isin(torch.arange(64), torch.tensor([EOS, 9])), either, logprobs)

    pairs = [(merged(student, episode), merged(teacher, episode).detach()) for episode in episodes]
    want = plain_loss({"loss_mode": "k2"}, pairs, episodes)
    assert_same(distiller.learn(episodes, {"loss_mode": "k2", "use_task_rewards": False}), student, want, want)


def test_the_policy_gradient_has_its_own_clip_range_and_takes_importance_weights(model_path):
    batch = Batch.from_episodes(build_episodes(open_plain(model_path())))
    mask = batch.loss_mask
    noise = torch.randn(4, len(mask), generator=torch.Generator().manual_seed(0)) * 0.3
    logprobs, old, sampler, teacher = (each.clone() for each in noise - 2)
    logprobs.requires_grad_()
    loss = DistillationLossSettings(
        loss_mode="k1", use_policy_gradient=True, use_task_rewards=False, clip_ratio=0.1, clip_ratio_high=0.4
    )
    objective = ActorObjective(
        settings=ActorSettings(),
        policy_loss=POLICY_LOSSES["vanilla"],
        response_limit=LIMIT,
        correction=CorrectionSettings(rollout_is="token", rollout_is_threshold=1.2),
        distillation=Divergence(loss),
    )
    columns = {"old_logprobs": old, "sampler_logprobs": sampler, "teacher_logprobs": teacher}
    batch = objective.prepare(batch.with_columns(advantages=torch.zeros(len(mask)), **columns), seed=0)
    got, metrics = objective((logprobs, torch.zeros(len(mask))), batch.columns)

    advantages, ratios = (teacher - logprobs).detach(), (logprobs - old).exp()
    clipped = torch.maximum(-advantages * ratios, -advantages * ratios.clamp(0.9, 1.4))
    clipped = torch.where(advantages < 0, clipped.minimum(-3 * advantages), clipped)
    want = (clipped * (old - sampler).exp().clamp(max=1.2))[mask].mean()
    assert metrics["distillation/pg_clipfrac"] > 0
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, logprobs), torch.autograd.grad(want, logprobs))


def test_a_teacher_reads_a_token_from_the_padding_of_a_wider_student(group_of, tmp_path, model_path):
    """Such a token has no text, and counts as the teacher's last."""
    path = model_path(vocab_size=80)
    student, teacher = open_plain(path), open_plain(model_path("qwen2", seed=1))
    distiller = Distiller(group_of(1), tmp_path, path, {"x": model_path("qwen2", seed=1)})
    within = [with_last_token(each, 63) for each in build_episodes(open_plain(model_path()))]
    episodes = [with_last_token(each, 70) for each in within]
    gaps = [
        distributions(student, ours)[range(len(ours.sampled_ids)), ours.sampled_ids]
        - distributions(teacher, theirs).detach()[range(len(ours.sampled_ids)), theirs.sampled_ids]
        for ours, theirs in zip(episodes, within, strict=True)
    ]
    want = torch.cat(gaps).square().mean() / 2
    assert_same(distiller.learn(episodes, {"loss_mode": "k2", "use_task_rewards": False}), student, want, want)
