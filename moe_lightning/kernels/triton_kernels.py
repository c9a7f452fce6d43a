"""Grouped products in Triton, over rows sorted by expert. `fused.py` launches them.

No launch needs the experts' loads: each program reads them on the device, and finds its own rows.
Widths are compile-time constants, so a model compiles each kernel once or twice, whatever the routing.
K and N are the widths of a product's input and output, and BM, BN and BK the sizes of its blocks.
PADDED_EXPERTS is the number of experts, rounded up to a power of two.
"""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def locate(
    ends,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """This program's expert, its rows, which of those exist, and its columns. No block spans two experts.

    The grid is large enough for any routing. A program with no work gets an expert past the last.
    """
    block = tl.program_id(0) // tl.cdiv(N, BN)
    column_block = tl.program_id(0) % tl.cdiv(N, BN)
    slot = tl.arange(0, PADDED_EXPERTS)
    stops = tl.load(ends + slot, slot < EXPERTS, other=0)
    starts = tl.load(ends + slot - 1, (slot > 0) & (slot < EXPERTS), other=0)
    blocks = (stops - starts + BM - 1) // BM
    blocks_so_far = tl.cumsum(blocks, 0)
    expert = tl.sum((blocks_so_far <= block).to(tl.int32), 0)
    first = tl.sum(tl.where(slot == expert, starts + (block - blocks_so_far + blocks) * BM, 0), 0)
    rows = first + tl.arange(0, BM)
    real = rows < tl.sum(tl.where(slot == expert, stops, 0), 0)
    columns = column_block * BN + tl.arange(0, BN)
    return expert.to(tl.int64), rows.to(tl.int64), real, columns


@triton.jit
def multiply(
    a, rows, real, w, columns, K: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """a[rows] @ w[:, columns] in float32. `w` is [K, N], or if TRANSPOSED is stored as [N, K]."""
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + rows[:, None] * K + k[None, :], real[:, None] & (k < K)[None, :], other=0.0)
        at = k[:, None] + columns[None, :] * K if TRANSPOSED else k[:, None] * N + columns[None, :]
        right = tl.load(w + at, (k < K)[:, None] & (columns < N)[None, :], other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def value_and_slope(h, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        value = tl.where(h < 0, 0.0, h)
        slope = tl.where(h > 0, 1.0, 0.0)
    elif ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(h * 0.7071067811865476)  # 1 / sqrt(2)
        value = h * cdf
        slope = cdf + h * tl.exp(-0.5 * h * h) * 0.3989422804014327  # 1 / sqrt(2 pi)
    else:  # silu, alone or as SwiGLU's gate
        sigmoid = tl.sigmoid(h)
        value = h * sigmoid
        slope = sigmoid * (1 + h * (1 - sigmoid))
    return value, slope


@triton.jit
def hidden_forward(
    x, tokens, w_in, b_in, before, after, ends, ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Gather, first product, bias and activation. Stores the values `before` and `after` the activation."""
    expert, rows, real, columns = locate(ends, EXPERTS, PADDED_EXPERTS, N, BM, BN)
    if expert >= EXPERTS:
        return
    GATED: tl.constexpr = ACTIVATION == "swiglu"
    WIDE: tl.constexpr = 2 * N if GATED else N
    sources = tl.load(tokens + rows, real, other=0)
    gate = tl.zeros((BM, BN), tl.float32)
    up = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):  # calling `multiply` for both would gather x twice
        k = start + tl.arange(0, BK)
        left = tl.load(x + sources[:, None] * K + k[None, :], real[:, None] & (k < K)[None, :], other=0.0)
        right = w_in + (expert * WIDE + columns[None, :]) * K + k[:, None]
        within = (k < K)[:, None] & (columns < N)[None, :]
        gate = tl.dot(left, tl.load(right, within, other=0.0), gate, input_precision=PRECISION)
        if GATED:
            up = tl.dot(left, tl.load(right + N * K, within, other=0.0), up, input_precision=PRECISION)
    if b_in is not None:
        gate += tl.load(b_in + expert * WIDE + columns, columns < N, other=0.0)[None, :]
        if GATED:
            up += tl.load(b_in + expert * WIDE + N + columns, columns < N, other=0.0)[None, :]
    inside = real[:, None] & (columns < N)[None, :]
    kept = before + rows[:, None] * WIDE + columns[None, :]
    tl.store(kept, gate, inside)
    value, _ = value_and_slope(gate, ACTIVATION)
    if GATED:
        tl.store(kept + N, up, inside)
        value *= up
    tl.store(after + rows[:, None] * N + columns[None, :], value, inside)


@triton.jit
def hidden_backward(
    d_y, w_out, before, d_before, ends, ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The backward pass of the second product and the activation."""
    expert, rows, real, columns = locate(ends, EXPERTS, PADDED_EXPERTS, N, BM, BN)
    if expert >= EXPERTS:
        return
    GATED: tl.constexpr = ACTIVATION == "swiglu"
    grad = multiply(d_y, rows, real, w_out + expert * K * N, columns, K, N, False, PRECISION, BM, BN, BK)
    inside = real[:, None] & (columns < N)[None, :]
    at = rows[:, None] * (2 * N if GATED else N) + columns[None, :]
    value, slope = value_and_slope(tl.load(before + at, inside, other=0.0).to(tl.float32), ACTIVATION)
    if GATED:
        tl.store(d_before + at + N, grad * value, inside)
        slope *= tl.load(before + at + N, inside, other=0.0)
    tl.store(d_before + at, grad * slope, inside)


@triton.jit
def row_product(
    a, w, bias, out, ends, TRANSPOSED: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Each row of `a` times its expert's matrix, plus its bias."""
    expert, rows, real, columns = locate(ends, EXPERTS, PADDED_EXPERTS, N, BM, BN)
    if expert >= EXPERTS:
        return
    total = multiply(a, rows, real, w + expert * K * N, columns, K, N, TRANSPOSED, PRECISION, BM, BN, BK)
    if bias is not None:
        total += tl.load(bias + expert * N + columns, columns < N, other=0.0)[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], total, real[:, None] & (columns < N)[None, :])


@triton.jit
def weight_gradient(
    grad, inputs, tokens, d_w, d_bias, ends, M: tl.constexpr, N: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """d_w[e] = grad.T @ inputs over expert e's rows, gathered by `tokens` if given. Zero if it has none."""
    expert = tl.program_id(1)
    m = tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM)
    n = tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    first = tl.load(ends + expert - 1, expert > 0, other=0)
    stop = tl.load(ends + expert)
    total = tl.zeros((BM, BN), tl.float32)
    bias_total = tl.zeros((BM,), tl.float32)
    for start in range(first, stop, BK):
        rows = (start + tl.arange(0, BK)).to(tl.int64)
        real = rows < stop
        left = tl.load(grad + rows[None, :] * M + m[:, None], real[None, :] & (m < M)[:, None], other=0.0)
        sources = rows if tokens is None else tl.load(tokens + rows, real, other=0)
        right = tl.load(
            inputs + sources[:, None] * N + n[None, :], real[:, None] & (n < N)[None, :], other=0.0
        )
        total = tl.dot(left, right, total, input_precision=PRECISION)
        if d_bias is not None:
            bias_total += tl.sum(left.to(tl.float32), 1)
    out_rows = expert.to(tl.int64) * M + m
    tl.store(d_w + out_rows[:, None] * N + n[None, :], total, (m < M)[:, None] & (n < N)[None, :])
    if d_bias is not None:
        # Every block of columns has the same sums. The first stores them.
        tl.store(d_bias + out_rows, bias_total, m < tl.where(tl.min(n, 0) == 0, M, 0))
