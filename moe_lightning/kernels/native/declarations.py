"""The structs and functions that the C++ headers export, declared for ctypes under the same names."""

import ctypes
from collections.abc import Iterable
from ctypes import POINTER, c_float, c_long, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

READABLE_DTYPES = (torch.float32, torch.int64, torch.int32)


def addresses(values: Iterable[object]) -> list[object]:
    """The values with each tensor replaced by its address. The caller must keep those tensors alive."""
    converted: list[object] = []
    for value in values:
        if value is None or type(value) in (int, float):  # isinstance(value, Tensor) is slow when it is false
            converted.append(value)
        elif isinstance(value, Tensor):
            converted.append(address_of(value))
        else:
            converted.append(value)
    return converted


def address_of(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    is_plain = tensor.dtype in READABLE_DTYPES and tensor.is_contiguous() and not tensor.is_neg()
    is_freed = not address and tensor.numel() > 0
    if not tensor.is_cpu or not is_plain or is_freed:
        raise RuntimeError('a kernel cannot read this tensor. Set model.backend = "reference"')
    return address


class Struct(ctypes.Structure):
    """Takes every field by its name, and a tensor or None for a pointer. It keeps its tensors alive."""

    def __init__(self, **fields: object) -> None:
        super().__init__(*addresses([fields[field[0]] for field in self._fields_]))
        self.tensors = fields


class Attention(Struct):  # attention.h
    _fields_ = (
        ("batch", c_long),
        ("time", c_long),
        ("heads", c_long),
        ("kv_heads", c_long),
        ("d_head", c_long),
        ("half_rotary", c_long),
        ("threads", c_long),
        ("rotation_stride", c_long),
        ("scale", c_float),
        ("eps", c_float),
        ("qkv", c_void_p),
        ("q_gain", c_void_p),
        ("k_gain", c_void_p),
        ("cos", c_void_p),
        ("sin", c_void_p),
        ("starts", c_void_p),
        ("scratch", c_void_p),
    )


class Experts(Struct):  # experts.h
    _fields_ = (
        ("count", c_long),
        ("width", c_long),
        ("hidden", c_long),
        ("rows", c_long),
        ("parts", c_long),
        ("threads", c_long),
        ("in_bfloat16", c_long),
        ("x", c_void_p),
        ("w_in", c_void_p),
        ("w_out", c_void_p),
        ("ends", c_void_p),
        ("tokens", c_void_p),
        ("weights", c_void_p),
        ("h", c_void_p),
        ("scratch", c_void_p),
    )


class Head(Struct):  # head.h
    _fields_ = (
        ("tokens", c_long),
        ("vocabulary", c_long),
        ("width", c_long),
        ("parts", c_long),
        ("padded_width", c_long),
        ("hidden", c_void_p),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("targets", c_void_p),
        ("gaps", c_void_p),
        ("totals", c_void_p),
        ("scratch", c_void_p),
    )


class Matrix(Struct):  # product.h
    _fields_ = (
        ("data", c_void_p),
        ("row_stride", c_long),
        ("column_stride", c_long),
    )


class Update(Struct):  # muon.h
    _fields_ = (
        ("weights", c_void_p),
        ("momentum", c_void_p),
        ("grad", c_void_p),
        ("count", c_long),
        ("rows", c_long),
        ("columns", c_long),
        ("rate", c_float),
    )


class Signature(NamedTuple):
    parameters: dict[str, type]
    returns: type | None = None


SIGNATURES = {
    # attention.h
    "attention_scratch": Signature({"time": c_long, "d_head": c_long}, returns=c_long),
    "attention_forward": Signature({"a": POINTER(Attention), "out": c_void_p}),
    "attention_backward": Signature(
        {"a": POINTER(Attention), "grad": c_void_p, "d_qkv": c_void_p, "d_gains": c_void_p}
    ),
    "attention_step": Signature(
        {
            "a": POINTER(Attention),
            "key_cache": c_void_p,
            "value_cache": c_void_p,
            "capacity": c_long,
            "past": c_long,
            "out": c_void_p,
        }
    ),
    # common.h
    "use_team": Signature({"start": c_void_p}),
    # experts.h
    "experts_scratch": Signature({"rows": c_long, "width": c_long}, returns=c_long),
    "experts_forward": Signature({"e": POINTER(Experts), "y": c_void_p}),
    "experts_backward": Signature(
        {
            "e": POINTER(Experts),
            "grad": c_void_p,
            "d_x": c_void_p,
            "d_weights": c_void_p,
            "d_w_in": c_void_p,
            "d_w_out": c_void_p,
            "spare": c_void_p,
        }
    ),
    "lone_token": Signature(
        {
            "x": c_void_p,
            "w_in": c_void_p,
            "w_out": c_void_p,
            "chosen": c_void_p,
            "weights": c_void_p,
            "active": c_void_p,
            "y": c_void_p,
            "k": c_long,
            "width": c_long,
            "hidden": c_long,
            "parts": c_long,
        }
    ),
    # head.h
    "head_scratch": Signature({"vocabulary": c_long, "padded_width": c_long}, returns=c_long),
    "head_losses": Signature(
        {
            "h": POINTER(Head),
            "scales": c_void_p,
            "d_hidden": c_void_p,
            "d_weights": c_void_p,
            "d_biases": c_void_p,
        },
        returns=c_long,
    ),
    # linear.h
    "matmul": Signature(
        {
            "a": POINTER(Matrix),
            "b": POINTER(Matrix),
            "c": c_void_p,
            "rows": c_long,
            "columns": c_long,
            "depth": c_long,
            "add": c_long,
            "in_bfloat16": c_long,
            "down": c_long,
            "across": c_long,
            "threads": c_long,
        }
    ),
    # muon.h
    "muon_update": Signature(
        {
            "updates": POINTER(Update),
            "matrices": c_long,
            "beta": c_float,
            "decay": c_float,
            "scratch": c_void_p,
            "room": c_long,
            "threads": c_long,
        }
    ),
    # norm.h
    "norm_forward": Signature(
        {
            "x": c_void_p,
            "gain": c_void_p,
            "y": c_void_p,
            "rows": c_long,
            "n": c_long,
            "eps": c_float,
            "parts": c_long,
        }
    ),
    "norm_backward": Signature(
        {
            "x": c_void_p,
            "gain": c_void_p,
            "d_y": c_void_p,
            "d_x": c_void_p,
            "d_gains": c_void_p,
            "rows": c_long,
            "n": c_long,
            "eps": c_float,
            "parts": c_long,
        }
    ),
    # sorting.h
    "sort_by_expert": Signature(
        {
            "experts": c_void_p,
            "tokens": c_long,
            "k": c_long,
            "count": c_long,
            "assignments": c_void_p,
            "row_tokens": c_void_p,
            "rows": c_void_p,
            "ends": c_void_p,
        },
        returns=c_long,
    ),
}
