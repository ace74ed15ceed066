"""Per-token estimators of the KL divergence between the policy and the reference model."""

from collections.abc import Callable

from torch import Tensor


def _half_square(log_ratio: Tensor) -> Tensor:
    """The k2 estimator. `log_ratio` and the result are [tokens]."""
    return log_ratio.square() / 2


def _low_variance(log_ratio: Tensor) -> Tensor:
    """The k3 estimator, clamped for numerical stability. `log_ratio` and the result are [tokens]."""
    inverse = (-log_ratio).clamp(-20, 20)
    return (inverse.exp() - inverse - 1).clamp(-10, 10)


_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(["kl", "k1"], lambda log_ratio: log_ratio),
    "abs": Tensor.abs,
    **dict.fromkeys(["mse", "k2"], _half_square),
    **dict.fromkeys(["low_var_kl", "k3"], _low_variance),
}


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, form: str) -> Tensor:
    """Estimates the KL divergence at each token. Both log-probs and the result are [tokens].

    A `form` that ends in `+` has the value of the plain form and the gradient of k2, which is unbiased.
    """
    log_ratio = logprobs - ref_logprobs
    value = _FORMS[form.removesuffix("+")](log_ratio)
    if not form.endswith("+"):
        return value
    surrogate = _half_square(log_ratio)
    return value.detach() + (surrogate - surrogate.detach())
