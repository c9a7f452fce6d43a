"""A stand-in accelerator, `pretend`, that computes real values on the CPU and is as strict as a GPU.

It raises on mixed devices (see `device_rules`), on `.numpy()`, on a generator of another device, on products
of integers as CUDA does, and on float64 as Apple's GPU does. It counts waits, uploads, launches and memory.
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
from tests.device_rules import INDEXING, check_devices

NAME = "pretend"
PACKAGE = Path(moe_lightning.__file__).parent
PLAIN_ATTENTION = torch.nn.functional.scaled_dot_product_attention
aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # torch's tags for them
NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
NO_KERNEL |= {aten._unsafe_view, aten._local_scalar_dense}

WAITS = collections.Counter()  # by the package's "file:function" that waited
UPLOADS = collections.Counter()  # likewise, the copies to the device for which CUDA finishes its queue first
LAUNCHES = collections.Counter()  # by operator
LARGEST = collections.Counter()  # by operator, the bytes of its largest result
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


def caller():
    for frame, _ in traceback.walk_stack(sys._getframe()):
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(PACKAGE):
            return f"{path.relative_to(PACKAGE)}:{frame.f_code.co_name}"
    return "elsewhere"


def count_wait():
    WAITS[caller()] += 1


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


def check_generator(operator, kwargs, is_on_device):
    generator = kwargs.get("generator")
    if generator is None or (generator._cdata in Generator.on_device) == is_on_device:
        return
    if is_on_device:
        raise RuntimeError(f"{operator} got a CPU generator for the device")
    raise RuntimeError(f"{operator} got the device's generator for the CPU")


def waits(operator, args, kwargs):
    """Whether the CPU needs a value from the device before it can go on."""
    kind = operator.overloadpacket
    if kind is aten.copy_:
        return args[0].is_cpu
    if kind is aten._to_copy:
        return kwargs.get("device") is not None and not is_ours(kwargs["device"])
    if kind in INDEXING:
        has_mask = any(isinstance(index, DeviceTensor) and index.dtype == torch.bool for index in args[1])
        is_masked_fill = kind is not aten.index and args[2].is_cpu  # of one number
        return has_mask and not is_masked_fill
    if kind is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return not READS_BACK.isdisjoint(operator.tags)


def uploads(operator, args, kwargs):
    kind = operator.overloadpacket
    if kind is aten.copy_:
        return args[1].is_cpu and args[1].ndim > 0 and not any(args[2:])
    if kind is aten._to_copy:
        return args[0].is_cpu and not kwargs.get("non_blocking")
    return kind in INDEXING and any(index is not None and index.is_cpu for index in args[1])


def launches(operator, args):
    """A foreach operator is one launch only if its tensors have one dtype, and its lists one layout."""
    if operator.is_view or operator.overloadpacket in NO_KERNEL:
        return 0
    if not operator.name().startswith("aten::_foreach_"):
        return 1
    lists = [each for each in args if isinstance(each, list | tuple) and isinstance(each[0], torch.Tensor)]
    dtypes = {tensor.dtype for tensors in lists for tensor in tensors}
    layouts = {tuple((tensor.shape, tensor.stride()) for tensor in tensors) for tensors in lists}
    return 1 if len(dtypes) == 1 and len(layouts) == 1 else len(lists[0])


def count(operator, args, kwargs, results):
    if waits(operator, args, kwargs):
        count_wait()
    if uploads(operator, args, kwargs):
        UPLOADS[caller()] += 1
    name = operator.overloadpacket.__name__
    LAUNCHES[name] += launches(operator, args)
    for result in results if isinstance(results, list | tuple) else [results]:
        if isinstance(result, torch.Tensor) and not operator.is_view:
            LARGEST[name] = max(LARGEST[name], result.nbytes)


def unwrap(value):
    if isinstance(value, torch.device) and is_ours(value):
        return torch.device("cpu")
    return value.plain if isinstance(value, DeviceTensor) else value


def dispatch(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours = [t for t in tensors if isinstance(t, DeviceTensor)]
    target = kwargs.get("device")
    if not ours and not is_ours(target):
        check_generator(operator, kwargs, is_on_device=False)
        return operator(*args, **kwargs)
    kind = operator.overloadpacket
    stays = target is None or is_ours(target)
    if kind is aten._has_compatible_shallow_copy_type:
        return False
    check_generator(operator, kwargs, is_on_device=stays)
    if len(ours) < len(tensors):
        check_devices(operator, args, kwargs)
    if kind in PRODUCTS and not ours[0].is_floating_point():
        raise NotImplementedError(f"{operator} takes no integers on the device")
    results = FAULTS.get(operator, operator)(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    count(operator, args, kwargs, results)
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


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Without a mask or dropout it is one kernel that stores no scores, as FlashAttention is."""
    fits_kernel = q.ndim == 4 and q.shape[-1] == v.shape[-1]
    if isinstance(q, DeviceTensor) and attn_mask is None and not dropout_p and fits_kernel:
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        if torch.is_autocast_enabled(NAME):
            fused = under_autocast(fused)
        inputs = [x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v)]
        return fused(*inputs, is_causal=is_causal, scale=scale)[0]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return PLAIN_ATTENTION(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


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
