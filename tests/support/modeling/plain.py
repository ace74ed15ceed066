"""The independent computation: one unpadded sequence at a time through plain transformers."""

import random

import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper


def log_distribution(model, prompt, response, temperature=1.0):
    ids = torch.tensor([prompt + response], device=model.device)
    logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).cpu()


def logprobs(model, prompt, response, temperature=1.0):
    return log_distribution(model, prompt, response, temperature)[range(len(response)), response]


@torch.no_grad()
def logprobs_across(first, second, prompt, response, switch):
    """`first` gives `switch` tokens of the response, and `second` goes on from its cache."""
    ids, fed = torch.tensor([prompt + response[:-1]]), len(prompt) + switch - 1
    early = first(ids[:, :fed], use_cache=True)
    late = second(ids[:, fed:], past_key_values=early.past_key_values)
    logits = torch.cat([early.logits[0, len(prompt) - 1 :], late.logits[0]])
    return logits.log_softmax(-1)[range(len(response)), response]


@torch.no_grad()
def sample(model, prompt, sampling, seed):
    """The response's ids, and their log-probs before truncation and penalties."""
    rng, response, chosen_logprobs = random.Random(seed), [], []
    while len(response) < sampling.max_tokens and not set(response[-1:]) & sampling.stop_ids:
        ids = torch.tensor([prompt + response])
        logits = model(ids, use_cache=False).logits[:, -1].double()
        temperature = sampling.temperature or 1.0
        scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, logits) / temperature
        if sampling.top_k > 0:
            scores = TopKLogitsWarper(sampling.top_k)(ids, scores)
        if sampling.top_p < 1:
            scores = TopPLogitsWarper(sampling.top_p)(ids, scores)
        drawn = int((scores[0].softmax(0).cumsum(0) <= rng.random()).sum())
        response.append(drawn if sampling.temperature else int(scores.argmax()))
        chosen_logprobs.append(float((logits[0] / temperature).log_softmax(0)[response[-1]]))
    return response, chosen_logprobs


def sampled_distribution(model, prompt, response, sampling, penalised_from=0):
    """Log-probs [tokens, vocabulary] after transformers' own processors. Over 1,024 kept tokens, all are kept."""
    ids = torch.tensor([prompt + response])
    rows = []
    for place, logits in enumerate(model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1], len(prompt)):
        earlier = ids[0, penalised_from:place].unique()[None]  # the processor would repeat a repeated token's gradient
        scores = logits[None].float()
        if earlier.numel():
            scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(earlier, scores)
        whole = scores = scores / sampling.temperature
        if sampling.top_k > 0:
            scores = TopKLogitsWarper(sampling.top_k)(earlier, scores)
        if sampling.top_p < 1:
            scores = TopPLogitsWarper(sampling.top_p)(earlier, scores)
        rows.append(scores if scores.isfinite().sum() <= 1024 else whole)
    return torch.cat(rows).log_softmax(1)
