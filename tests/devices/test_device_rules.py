"""The stand-in's rules for mixed devices, on calls whose fate on CUDA is known. The meta device plays it."""

import pytest
import torch

from tests.device_rules import check_devices

aten = torch.ops.aten
GPU = torch.ones(2, device="meta")
GPU_SCALAR = torch.ones((), device="meta")
GPU_INDICES = GPU.long()
CPU = torch.ones(2)
CPU_SCALAR = torch.ones(())
CPU_INDICES = CPU.long()
MOMENTS = ([GPU], [GPU], [GPU], [GPU], [])

ACCEPTED = [
    (aten.add.Tensor, GPU, CPU_SCALAR),
    (aten.sub.Tensor, CPU_SCALAR, GPU),
    (aten.mul_.Tensor, GPU, CPU_SCALAR),
    (aten.lt.Tensor, GPU, CPU_SCALAR),
    (aten.where.self, GPU.bool(), CPU_SCALAR, CPU_SCALAR),
    (aten.masked_fill.Tensor, GPU, GPU.bool(), CPU_SCALAR),
    (aten.addcmul.default, GPU, GPU, CPU_SCALAR),
    (aten.index.Tensor, GPU, [CPU_INDICES]),
    (aten.index_put_.default, GPU, [CPU_INDICES], CPU_SCALAR),
    (aten.copy_.default, CPU, GPU),
    (aten._foreach_mul_.Tensor, [GPU, GPU], CPU_SCALAR),
    (aten._fused_adamw_.default, *MOMENTS, [GPU_SCALAR]),
]
REFUSED = [
    (aten.add.Tensor, GPU, CPU),
    (aten.add.Tensor, GPU_SCALAR, CPU),
    (aten.add_.Tensor, CPU_SCALAR, GPU_SCALAR),
    (aten.addcmul.default, GPU, CPU_SCALAR, GPU),
    (aten.addcdiv.default, GPU, GPU, CPU_SCALAR),
    (aten.clamp.Tensor, GPU, CPU_SCALAR),
    (aten.stack.default, [GPU_SCALAR, CPU_SCALAR]),
    (aten.masked_fill.Scalar, GPU, CPU.bool(), 0),
    (aten.index.Tensor, CPU, [GPU_INDICES]),
    (aten.index_put_.default, GPU, [GPU_INDICES], CPU),
    (aten.index_select.default, GPU, 0, CPU_INDICES),
    (aten.index_select.default, GPU, 0, CPU_SCALAR.long()),
    (aten.gather.default, GPU, 0, CPU_INDICES),
    (aten.embedding.default, GPU[:, None], CPU_INDICES),
    (aten.searchsorted.Tensor, GPU, CPU_SCALAR),
    (aten._foreach_add_.List, [GPU], [CPU]),
    (aten._fused_adamw_.default, *MOMENTS, [CPU_SCALAR]),
]


@pytest.mark.parametrize("call", ACCEPTED, ids=lambda call: str(call[0]))
def test_what_cuda_accepts_is_accepted(call):
    check_devices(call[0], call[1:], {})


@pytest.mark.parametrize("call", REFUSED, ids=lambda call: str(call[0]))
def test_what_cuda_refuses_is_refused(call):
    with pytest.raises(RuntimeError, match="two devices"):
        check_devices(call[0], call[1:], {})


def test_a_result_cannot_be_written_to_the_cpu():
    with pytest.raises(RuntimeError, match="`out` is on the CPU"):
        check_devices(aten.add.out, (GPU_SCALAR, GPU_SCALAR), {"out": CPU_SCALAR})
