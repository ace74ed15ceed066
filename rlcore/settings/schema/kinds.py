"""The value types of settings, and the base class of every section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def spelled(**other_names: str) -> BeforeValidator:
    """Returns a validator that accepts aliases for a setting's values, given as `alias="value"`."""
    return BeforeValidator(lambda name: other_names.get(str(name), name))


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _positive_or_all(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("use a positive number, or -1 for all")
    return size


one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

Whole = Annotated[int, BeforeValidator(_reject_bool)]
Count = Annotated[Whole, Field(gt=0)]
CountOrZero = Annotated[Whole, Field(ge=0)]
CountOrAll = Annotated[Whole, AfterValidator(_positive_or_all)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
TopK = Annotated[Whole, Field(ge=-1)]
Paths = Annotated[list[str], one_or_more]
ComputeType = Annotated[Literal["bfloat16", "float32"], spelled(bf16="bfloat16", auto="bfloat16", fp32="float32")]
AggregationMode = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]
KLForm = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_min_length=1,  # an empty value is nearly always a shell variable that was not set
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
