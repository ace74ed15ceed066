"""The update on hand-built episodes, on real workers, against plain transformers.

The episodes have masked gaps, a masked last token, several rows, no trained token, and different prompts in a group.
"""

import random
from dataclasses import replace
from statistics import fmean, stdev
from typing import get_args

import pytest
import torch
from transformers import AutoModelForTokenClassification

from rlcore.settings import names
from rlcore.settings.schema.kinds import AggregationMode
from rlcore.types import Episode, Grade, Task, TrainingRow
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain
from tests.support.settings import FLOAT32, settings_of
from tests.support.workers import ReusableWorker, gradients
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.step_episodes import StepEpisodes
from trainer.update.agreement import Disagreement
from trainer.update.learner import LearnerSettings, PolicyGradientLearner
from workers.roles.hosted import Roles

LIMIT, GAMMA, LAMBDA = 12, 0.9, 0.8
# For each episode: its group, its score, and for each of its rows the number of its prompt and its loss mask.
LAYOUT = [
    (0, 1.0, [(0, "110011")]),
    (0, 0.0, [(0, "1110")]),
    (0, 0.25, [(1, "11"), (2, "101"), (2, "100")]),
    (1, 0.5, [(3, "111"), (3, "00")]),
    (1, 2.0, [(4, "000")]),
    (2, -1.0, [(4, "1")]),
    (2, 0.0, [(5, "0111")]),
    (2, 0.75, [(4, "11"), (5, "1")]),
]
GREEDY_SCORES = [0.5, 1.0, -0.25]


def build_episodes(model, sampler_error=0.0):
    """The sampler's log-probs are the model's own, less `sampler_error`."""
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 64), k=length) for length in (5, 5, 7, 4, 6, 3)]
    episodes = []
    for group, score, shapes in LAYOUT:
        rows = []
        for prompt, mask in shapes:
            response = rng.choices(range(3, 64), k=len(mask))
            mask = [flag == "1" for flag in mask]
            logprobs = (plain.logprobs(model, prompts[prompt], response) - sampler_error) * torch.tensor(mask)
            rows.append(TrainingRow(prompts[prompt], response, mask, logprobs.tolist(), [0] * len(mask)))
        episodes.append(Episode(group, Task(rows[0].prompt_ids, "x", None, {}), rows, "stop", grade=Grade(score)))
    return episodes


def trained_logprobs(model, episode):
    rows = [plain.logprobs(model, row.prompt_ids, row.response_ids)[row.loss_mask] for row in episode.rows]
    return torch.cat(rows)


@torch.no_grad()
def running_gradient_norms(model, episode):
    """For each trained token: its place among all response tokens, and the running sum of squared gradient norms."""
    found, total, place = [], 0.0, 0
    for row in episode.rows:
        logits = model(torch.tensor([row.prompt_ids + row.response_ids])).logits[0, len(row.prompt_ids) - 1 : -1]
        for gradient, token, is_trained in zip(-logits.softmax(1), row.response_ids, row.loss_mask, strict=True):
            gradient[token] += 1
            if is_trained:
                total += float(gradient.square().sum())
                found.append((place, total))
            place += 1
    return found


def plain_token_baseline(model, episodes, skips_masked):
    weights = []
    for episode in episodes:
        found = running_gradient_norms(model, episode)
        weights.append({rank if skips_masked else place: total for rank, (place, total) in enumerate(found)})
    advantages = []
    for episode, own in zip(episodes, weights, strict=True):
        group = [
            (each.grade.score, theirs)
            for each, theirs in zip(episodes, weights, strict=True)
            if each.group == episode.group
        ]
        longest_other = max(len(theirs) for _, theirs in group if theirs is not own)
        advantages.append([])
        for place in own:
            scores, shares = zip(*((score, theirs[place]) for score, theirs in group if place in theirs), strict=True)
            is_alone = len(own) > longest_other and place >= longest_other
            advantages[-1].append(episode.grade.score - (0 if is_alone else fmean(scores, shares)))
    return advantages


def plain_advantages(estimator, episodes, values, model=None):
    """For each episode, a list with an entry for each of its trained tokens."""
    if estimator in names.TOKEN_BASELINES:
        return plain_token_baseline(model, episodes, skips_masked=estimator.startswith("tir"))
    lengths = [len(episode.sampled_ids) for episode in episodes]

    def of_episode(number):
        episode, length = episodes[number], lengths[number]
        score = episode.grade.score
        members = [other for other, each in enumerate(episodes) if each.group == episode.group]
        scores = [episodes[member].grade.score for member in members]
        centred = score - fmean(scores)
        best, second = sorted(scores, reverse=True)[:2]
        by_length = fmean(scores, [lengths[member] for member in members])
        if estimator == "reinforce_plus_plus":
            return [score * GAMMA**left for left in reversed(range(length))]
        if estimator == "gae":
            result, later_value, later = [], 0, 0
            for place, value in enumerate(reversed(values[number])):
                later = (score if place == 0 else 0) + GAMMA * later_value - value + GAMMA * LAMBDA * later
                later_value = value
                result.insert(0, later)
            return result
        return length * [
            {
                "grpo": centred / (stdev(scores) + 1e-6),
                "gdpo": centred / (stdev(scores) + 1e-6),
                "grpo_passk": (score == best) * (best - second) / (stdev(scores) + 1e-6),
                "rloo": score - (sum(scores) - score) / (len(scores) - 1),
                "opo": score - by_length,
                "gpg": centred * len(episodes) / sum(each.grade.score != 0 for each in episodes),
                "remax": score - GREEDY_SCORES[episode.group],
                "reinforce_plus_plus_baseline": centred,
            }[estimator]
        ]

    advantages = [of_episode(number) for number in range(len(episodes))]
    if estimator in ("gae", "gdpo", "reinforce_plus_plus", "reinforce_plus_plus_baseline"):
        every = [value for own in advantages for value in own]
        return [[(value - fmean(every)) / stdev(every) for value in own] for own in advantages]
    return advantages


def aggregate(mode, losses):
    """`losses` has a tensor for each episode."""
    total = torch.cat(losses).sum()
    return {
        "token-mean": total / sum(map(len, losses)),
        "token-sum": total,
        "seq-mean-token-sum": total / len(losses),
        "seq-mean-token-mean": sum(own.mean() for own in losses if len(own)) / len(losses),
        "seq-mean-token-sum-norm": total / len(losses) / LIMIT,
    }[mode]


def plain_gradient(model, loss):
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, parameters.values(), retain_graph=True), strict=True))


def take_actor_gradient(worker):
    gradient = gradients(worker)
    for trained in worker.trainer.trained.values():
        trained.optimizer.adamw.zero_grad()
    return gradient


class WithoutOptimizerSteps:
    """Stands for a worker group. It notes the actor's gradient in the place of a step, so the weights stay."""

    def __init__(self, group):
        self.group = group

    def call(self, method, *arguments):
        if method.__name__ != "step":
            return self.group.call(method, *arguments)
        if arguments[-1] == "actor":
            self.gradient = self.group.call(ReusableWorker.run, take_actor_gradient)[0]
        return 1.0


@pytest.fixture
def architecture():
    return "llama"


@pytest.fixture(params=[1, 2], ids=["one worker", "two workers"])
def learn(request, group_of, model_path, tmp_path, architecture):
    """`learn(episodes, *overrides)` returns the actor's gradient. `learn.critic` is a plain copy of the critic."""
    torch.manual_seed(0)
    critic = AutoModelForTokenClassification.from_pretrained(model_path(architecture), num_labels=1).eval()
    critic.save_pretrained(tmp_path / "critic")
    common = [
        *FLOAT32,
        f"model.path={model_path(architecture)}",
        f"critic={{model: {{path: {tmp_path}/critic}}, fsdp: {{dtype: float32}}}}",
        f"data={{train_batch_size: 3, max_prompt_length: 8, max_response_length: {LIMIT}}}",
        f"algorithm={{gamma: {GAMMA}, lam: {LAMBDA}, gdpo_reward_keys: [score]}}",
        "rollout.n=3",
        "rollout.max_logprob_gap=10",
        "actor.ppo_max_token_len_per_gpu=20",  # less than the episode of three rows has
    ]
    group = group_of(request.param)
    group.call(ReusableWorker.load, Roles.of(settings_of(*common, "algorithm.adv_estimator=gae"), 20))

    def learn(episodes, *overrides):
        task = episodes[0].task
        greedy = [Episode(group, task, [], "stop", grade=Grade(score)) for group, score in enumerate(GREEDY_SCORES)]
        workers = WithoutOptimizerSteps(group)
        learner = PolicyGradientLearner(
            workers, LearnerSettings.of(settings_of(*common, *overrides)), 1, Stopwatch(), None
        )
        learner.learn(1, StepEpisodes(episodes, greedy))
        return workers.gradient

    learn.critic = critic
    return learn


@torch.no_grad()
def trained_values(critic, episode):
    values = []
    for row in episode.rows:
        of_states = critic(torch.tensor([row.prompt_ids + row.response_ids])).logits[0, len(row.prompt_ids) - 1 : -1, 0]
        values += of_states[row.loss_mask].tolist()
    return values


def test_every_estimator_and_aggregation_mode(learn, model_path):
    model = open_plain(model_path())
    episodes = build_episodes(model)
    logprobs = [trained_logprobs(model, episode) for episode in episodes]
    values = [trained_values(learn.critic, episode) for episode in episodes]
    for estimator in names.ESTIMATORS:
        advantages = plain_advantages(estimator, episodes, values, model)
        losses = [-torch.tensor(advantage) * own for advantage, own in zip(advantages, logprobs, strict=True)]
        for mode in get_args(AggregationMode):
            got = learn(episodes, f"algorithm.adv_estimator={estimator}", f"actor.loss_agg_mode={mode}")
            want = plain_gradient(model, aggregate(mode, losses))
            torch.testing.assert_close(got, want, atol=2e-5, rtol=2e-4, msg=lambda text: f"{estimator} {mode}: {text}")  # noqa: B023


def test_a_sequence_level_ratio_spans_the_rows_of_its_episode(learn, model_path):
    """The sampler's log-probs are off by 0.1 a token, so an episode's importance weight grows with its length."""
    model = open_plain(model_path())
    episodes = build_episodes(model, sampler_error=0.1)
    losses = []
    for episode, advantages in zip(episodes, plain_advantages("rloo", episodes, None), strict=True):
        weight = torch.tensor(0.1 * len(advantages)).exp()
        losses.append(-torch.tensor(advantages) * weight * trained_logprobs(model, episode))
    got = learn(episodes, "algorithm.adv_estimator=rloo", "algorithm.rollout_correction.rollout_is=sequence")
    torch.testing.assert_close(got, plain_gradient(model, aggregate("token-mean", losses)), atol=2e-5, rtol=2e-4)


@pytest.mark.parametrize("bypass", [False, True])
def test_a_rejected_episode_is_not_trained_on_and_still_counts_in_its_groups_baseline(learn, model_path, bypass):
    """The sampler's log-probs are off by 0.1 a token, so the sum over four tokens is beyond the log of 1.4."""
    model = open_plain(model_path())
    episodes = build_episodes(model, sampler_error=0.1)
    losses = []
    for episode, advantages in zip(episodes, plain_advantages("rloo", episodes, None), strict=True):
        weight = torch.tensor(0.1).exp() * (len(advantages) < 4)
        if weight or bypass:  # there, a rejected token stays in the divisor
            losses.append(-torch.tensor(advantages) * weight * trained_logprobs(model, episode))
    correction = "rollout_is: token, rollout_rs: seq_sum_k1, rollout_rs_threshold: 1.4"
    correction += ", bypass_mode: true, loss_type: reinforce" if bypass else ""
    got = learn(episodes, "algorithm.adv_estimator=rloo", f"algorithm.rollout_correction={{{correction}}}")
    torch.testing.assert_close(got, plain_gradient(model, aggregate("token-mean", losses)), atol=2e-5, rtol=2e-4)


def test_rejection_does_not_hide_an_engine_that_disagrees(learn, model_path):
    episodes = build_episodes(open_plain(model_path()), sampler_error=11)
    with pytest.raises(Disagreement):
        learn(episodes, "algorithm.rollout_correction={rollout_rs: token_k1, rollout_rs_threshold: 2}")


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_episodes_that_rewrite_their_history(learn, model_path, architecture):
    """Each row's prompt repeats the row before but for its first two sampled tokens, as when thinking is dropped."""
    model = open_plain(model_path(architecture))
    episodes = build_episodes(model)
    for episode in episodes:
        for number, row in enumerate(episode.rows[1:], 1):
            before = episode.rows[number - 1]
            prompt = before.prompt_ids + before.response_ids[2:] + [9]
            logprobs = plain.logprobs(model, prompt, row.response_ids) * torch.tensor(row.loss_mask)
            episode.rows[number] = replace(row, prompt_ids=prompt, logprobs=logprobs.tolist())
    losses = [
        -torch.tensor(advantages) * trained_logprobs(model, episode)
        for episode, advantages in zip(episodes, plain_advantages("rloo", episodes, None), strict=True)
    ]
    got = learn(episodes, "algorithm.adv_estimator=rloo")
    torch.testing.assert_close(got, plain_gradient(model, aggregate("token-mean", losses)), atol=2e-5, rtol=2e-4)


def test_masking_truncated_episodes_keeps_the_other_masks(learn, model_path):
    model = open_plain(model_path())
    episodes = build_episodes(model)
    episodes[2] = replace(episodes[2], finish_reason="length")
    losses = [
        -torch.tensor(advantages) * trained_logprobs(model, episode)
        for episode, advantages in zip(episodes, plain_advantages("rloo", episodes, None), strict=True)
        if not episode.truncated
    ]
    got = learn(episodes, "algorithm.adv_estimator=rloo", "algorithm.cut_off.mask=true")
    torch.testing.assert_close(got, plain_gradient(model, aggregate("token-mean", losses)), atol=2e-5, rtol=2e-4)
