"""Products with blocked weights, against float64."""

import pytest
import torch

from workers.rollout.native.blocked import BlockedWeights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 3, 37, 600])
def test_a_product_is_the_plain_one_at_any_row_count(rows, bias, dtype):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    torch.manual_seed(0)
    layer = torch.nn.Linear(203, 331, bias, dtype=dtype).requires_grad_(False)  # no multiple of a block
    inputs = torch.randn(1, 406, rows, dtype=dtype).mT[..., ::2]
    want = inputs.double() @ layer.weight.double().T + (layer.bias.double() if bias else 0)
    blocked = BlockedWeights(layer)
    rounding = 1e-5 if dtype == torch.float32 else 2**-7  # torch's own product may round twice
    torch.testing.assert_close(layer(inputs).double(), want, atol=rounding, rtol=rounding)
    assert layer in blocked._copies
