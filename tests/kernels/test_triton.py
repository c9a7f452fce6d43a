"""The Triton kernels without a GPU: run in the interpreter, and compiled for real cards."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

RTX_SHARED_MEMORY = 99 * 1024
POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6's interpreter turns arrays into integers in a way that NumPy 2.4 refuses",
)
@pytest.mark.slow
def test_the_kernels_equal_the_reference_and_the_golden_outputs_in_the_interpreter():
    # Triton chooses between interpreter and compiler when it is imported, so this takes a new process.
    files = "kernels/test_experts.py", "model/test_golden.py", "model/test_varying_routers.py"
    tests = [Path(__file__).parents[1] / file for file in files]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            *tests,
            "-k",
            "triton-cpu or ((golden or varying_routers) and triton)",
        ],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    "capability, dtype, hidden, activation, bias",
    [
        (80, torch.bfloat16, 256, "swiglu", False),
        (90, torch.bfloat16, 256, "swiglu", False),
        (80, torch.float16, 88, "gelu", True),
    ],
)
def test_a_steps_kernels_compile(capability, dtype, hidden, activation, bias, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from moe_lightning.kernels import fused
    from moe_lightning.kernels.feedforward import FeedForwardWeights

    compiled = []

    def compile_instead(kernel, grid, *arguments, num_warps, num_stages, **constants):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
        source = ASTSource(
            kernel,
            {
                name: POINTERS[tensors[name].dtype] if name in tensors else "constexpr"
                for name in kernel.arg_names
            },
            {name: value for name, value in values.items() if name not in tensors},
            {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in tensors},
        )
        options = {"num_warps": num_warps, "num_stages": num_stages}
        compiled.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))

    monkeypatch.setattr(fused, "launch", compile_instead)
    wide = hidden * (2 if activation == "swiglu" else 1)
    shapes = [(4, 384), (4, 2), (8, wide, 384), (8, 384, hidden), (8, wide), (8, 384)]
    x, weights, w_in, w_out, *biases = (torch.zeros(s, dtype=dtype, requires_grad=True) for s in shapes)
    networks = FeedForwardWeights(w_in, w_out, *(biases if bias else [None, None]), activation)
    fused.fused_experts(x, torch.arange(8).view(4, 2), weights, networks).sum().backward()

    assert len(compiled) == 6
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert ("wgmma" if capability == 90 else "mma.sync") in kernel.asm["ptx"], "no tensor cores"
        assert capability == 90 or kernel.metadata.shared <= RTX_SHARED_MEMORY
