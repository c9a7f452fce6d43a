"""A stand-in accelerator, `pretend`, that computes real values on the CPU and is as strict as a GPU.

It raises on mixed devices, float64, `.numpy()` and CPU generators, and counts waits for the device.
Importing this module installs it for good, so tests use it through the `on_device` fixture.
"""

import collections
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo  # it must see torch's own functions, before any is replaced
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.utils import _device, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import moe_lightning

NAME = "pretend"
PACKAGE = Path(moe_lightning.__file__).parent
aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # these take CPU indices
FUSED_OPTIMIZERS = {aten._fused_adam_, aten._fused_adamw_}  # CUDA refuses even a CPU scalar for their steps
READS_BACK = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal, aten.bincount}
READS_BACK |= {aten.masked_select, aten._unique2}

WAITS = collections.Counter()  # by the package's "file:function" that waited
FAULTS = {}  # operator -> what runs in its place, on the plain tensors


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def _lazy_init(self):
        pass


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)


def is_ours(device):
    return device is not None and torch.device(device).type == NAME


def count_wait():
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (path := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            WAITS[f"{path.relative_to(PACKAGE)}:{frame.f_code.co_name}"] += 1
            return
    WAITS["elsewhere"] += 1


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, plain):
        if plain.dtype == torch.float64:
            raise TypeError("the device has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, plain.shape, plain.stride(), plain.storage_offset(), dtype=plain.dtype, device=DEVICE
        )
        tensor.plain = plain
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return DeviceTensor(inner["plain"])

    def __repr__(self):
        return f"{NAME}({self.plain})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        return self.plain.__reduce_ex__(protocol)

    def tolist(self):
        count_wait()
        return self.plain.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("a tensor on the device has no numpy()")
        return self.detach().cpu().numpy()


class Generator(torch.Generator):
    on_device = {}  # noqa: RUF012  By address, since an operator gets a new Python object

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if is_ours(device):
            cls.on_device[generator._cdata] = generator
        return generator

    def __init__(self, device="cpu"):
        pass


def check_arguments(operator, args, kwargs, tensors):
    kind, generator = operator.overloadpacket, kwargs.get("generator")
    if generator is not None and generator._cdata not in Generator.on_device:
        raise RuntimeError(f"{operator} got a CPU generator for the device")
    if kind in INDEXING and isinstance(args[0], DeviceTensor):
        tensors = tree_leaves(args[2:3])
    if kind in FUSED_OPTIMIZERS and not all(isinstance(t, DeviceTensor) for t in tree_leaves(args[:6])):
        raise RuntimeError(f"{operator} got tensors on two devices")
    on_cpu = [t for t in tensors if not isinstance(t, DeviceTensor) and t.ndim and not t.is_meta]
    if on_cpu and kind is not aten.copy_ and not is_ours(kwargs.get("device")):
        raise RuntimeError(f"{operator} got tensors on two devices")


def unwrap(value):
    if isinstance(value, torch.device) and is_ours(value):
        return torch.device("cpu")
    return value.plain if isinstance(value, DeviceTensor) else value


def dispatch(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours, target = [t for t in tensors if isinstance(t, DeviceTensor)], kwargs.get("device")
    if not ours and not is_ours(target):
        return operator(*args, **kwargs)
    kind, stays = operator.overloadpacket, target is None or is_ours(target)
    if kind is aten._has_compatible_shallow_copy_type:
        return False
    check_arguments(operator, args, kwargs, tensors)
    by_mask = kind is aten.index and any(t.dtype == torch.bool for t in tensors[1:])
    to_cpu = (
        not isinstance(args[0], DeviceTensor) if kind is aten.copy_ else kind is aten._to_copy and not stays
    )
    if kind in READS_BACK or by_mask or to_cpu:
        count_wait()
    results = FAULTS.get(operator, operator)(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    written = {id(unwrap(t)): t for t in tensors} if operator._schema.is_mutable else {}

    def wrap(result):
        if not isinstance(result, torch.Tensor) or not stays:
            return result
        if id(result) in written:
            return written[id(result)]
        if operator.is_view and ours and not ours[0].is_inference():
            with torch.inference_mode(False):  # a view of a normal tensor is a normal tensor
                return DeviceTensor(result)
        return DeviceTensor(result)

    return tree_map(wrap, results)


class Dispatcher(TorchDispatchMode):
    """Catches the operators that make a tensor on the device out of none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def tensor(data, *, device=None, plain=torch.tensor, **kwargs):
    """torch.tensor moves its result below any dispatch mode."""
    return plain(data, **kwargs).to(device) if is_ours(device) else plain(data, device=device, **kwargs)


def attention(*args, plain=torch.nn.functional.scaled_dot_product_attention, **kwargs):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return plain(*args, **kwargs)


def under_autocast(operator, dtype=None):
    def cast(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_float else value

    def run(*args, **kwargs):
        with torch.autocast(NAME, enabled=False):
            return operator(*map(cast, args), **kwargs)

    return run


# Of CUDA's lists for autocast, the operators that the model uses.
OTHERS, LISTED = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
OTHERS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for product in (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.scaled_dot_product_attention):
    LISTED.impl(product.default, under_autocast(product.default), "AutocastPrivateUse1")
for exact in (aten.cross_entropy_loss.default, aten.layer_norm.default, aten.softmax.int):
    LISTED.impl(exact, under_autocast(exact, torch.float32), "AutocastPrivateUse1")


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def choose_strategy(connector, plain=_AcceleratorConnector._choose_strategy):
    return (
        SingleDeviceStrategy(DEVICE) if isinstance(connector.accelerator, Accelerator) else plain(connector)
    )


def choose_precision(connector, plain=_AcceleratorConnector._check_and_init_precision):
    plugin = plain(connector)
    if isinstance(connector.accelerator, Accelerator) and isinstance(plugin, MixedPrecision):
        plugin.device = NAME
    return plugin


def be_macos_14():
    """There a product writes nothing into a view that starts past its storage's start (pytorch 193385)."""

    def product(a, b, *, out):
        return out.zero_() if out.storage_offset() else torch.mm(a, b, out=out)

    FAULTS[aten.mm.out] = product


AcceleratorRegistry.register(NAME, Accelerator)
_AcceleratorConnector._choose_strategy = choose_strategy
_AcceleratorConnector._check_and_init_precision = choose_precision
_device._device_constructors()  # cached: `with torch.device(...)` must go on knowing the real torch.tensor
torch.tensor, torch.Generator = tensor, Generator
torch.nn.functional.scaled_dot_product_attention = attention
torch.accelerator.synchronize = lambda device=None: count_wait()
Dispatcher().__enter__()
