"""The Python half of the simulated cards: their kernels, `torch.cuda`, and the copies that DataParallel makes."""

import contextlib
import ctypes
import os
import types
import warnings

import torch
import torch.cuda.nccl
import torch.nn.parallel._functions

aten = torch.ops.aten


def install(backend):
    """`backend` is the compiled backend.cpp."""
    for reading in (backend.simulated_bytes_in_use, backend.simulated_peak_bytes):
        reading.restype = ctypes.c_int64
    # The kernels are unregistered if this object is dropped.
    torch.cuda._simulated_kernels = _register_kernels(backend)
    _patch_devices(backend)
    _patch_memory(backend)
    _patch_streams()
    _patch_copies()


def _register_kernels(backend):
    """Most ops run their CPU kernel. The few that differ by device, in what they accept, are written out here."""
    with_kernel = torch._C._dispatch_get_registrations_for_dispatch_key
    written_out = {
        "record_stream": lambda tensor, stream: None,
        "convolution": _convolution,
        "convolution_backward": _convolution_backward,
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
        "_softmax": _softmax(aten._softmax),
        "_log_softmax": _softmax(aten._log_softmax),
        "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
        "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
    }
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        if hasattr(aten, name):
            written_out[name] = written_out[f"{name}.Tensor"] = lambda *arguments: False
    taken = {*with_kernel("CUDA"), *(f"aten::{name}" for name in written_out)}
    for name in {*with_kernel("CPU"), "aten::copy_"} - taken:
        if name.startswith("aten::") and "mkldnn" not in name:
            backend.simulated_use_cpu_kernel(name.encode())
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in written_out.items():
            library.impl(name, kernel, "CUDA")
    return library


def _convolution(x, weight, bias, *settings):
    """Torch's own would pick cuDNN, or another CUDA kernel that has no CPU twin."""
    if any(tensor is not None and tensor.device != x.device for tensor in (weight, bias)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {x.device} and {weight.device}")
    return aten.convolution(x.cpu(), weight.cpu(), None if bias is None else bias.cpu(), *settings).to(x.device)


def _convolution_backward(gradient, x, weight, *settings):
    results = aten.convolution_backward(gradient.cpu(), x.cpu(), weight.cpu(), *settings)
    return tuple(None if result is None else result.to(x.device) for result in results)


def _unscale(gradients, found_inf, inverse_scale):
    """CUDA's kernel takes FP16, FP32 and FP64 alone. The CPU's takes bfloat16 too."""
    for gradient in gradients:
        if gradient.dtype == torch.bfloat16 or gradient.is_complex():
            kernel, dtype = "_amp_foreach_non_finite_check_and_unscale_cuda", gradient.type().split(".")[-1]
            raise NotImplementedError(f"\"{kernel}\" not implemented for '{dtype.removesuffix('Tensor')}'")
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.copy_(gradient.to(torch.promote_types(gradient.dtype, torch.float32)) * inverse_scale.squeeze())


def _softmax(op):
    """CUDA's kernel can take FP16 and give FP32. The CPU's refuses to."""

    def kernel(x, dim, half_to_float):
        return op(x.cpu().float() if half_to_float else x.cpu(), dim, False).to(x.device)

    return kernel


def _softmax_backward(op):
    def kernel(gradient, output, dim, input_dtype):
        return op(gradient.cpu(), output.cpu(), dim, gradient.dtype).to(gradient.device, input_dtype)

    return kernel


def _patch_devices(backend):
    """Each card says that it is a T4: tensor cores, and no bfloat16. Tests may change `get_device_properties()`."""
    count = backend.simulated_device_count()
    card = types.SimpleNamespace(
        name="Tesla T4 (simulated)",
        major=7,
        minor=5,
        total_memory=int(os.environ["SIMULATED_GPU_MEMORY"]),
        multi_processor_count=40,
    )

    def exchange_device(index):
        """A negative index means "change nothing"."""
        if index < 0:
            return -1
        before = backend.simulated_current_device()
        backend.simulated_set_device(index)
        return before

    _set(
        torch.cuda,
        _initialized=True,
        _lazy_init=_do_nothing,
        init=_do_nothing,
        is_available=lambda: True,
        device_count=lambda: count,
        current_device=lambda: backend.simulated_current_device(),
        set_device=lambda device: exchange_device(torch.cuda._get_device_index(device)),
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        get_device_properties=lambda device=None: card,
        get_arch_list=lambda: ["sm_75"],
        is_bf16_supported=lambda including_emulation=True: including_emulation,
    )
    # This module has imported these by name.
    _set(
        torch.cuda.random,
        _lazy_init=_do_nothing,
        current_device=torch.cuda.current_device,
        device_count=torch.cuda.device_count,
    )
    # The first generator that is made for each card is its default one; see backend.cpp.
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(count))


def _patch_memory(backend):
    def index_of(device):
        return torch.cuda._get_device_index(device, optional=True)

    def in_use(device=None):
        return backend.simulated_bytes_in_use(index_of(device))

    def peak(device=None):
        return backend.simulated_peak_bytes(index_of(device))

    def free_and_total(device=None):
        total = torch.cuda.get_device_properties().total_memory
        return total - in_use(device), total

    _set(
        torch.cuda,
        memory_allocated=in_use,
        memory_reserved=in_use,
        max_memory_allocated=peak,
        max_memory_reserved=peak,
        mem_get_info=free_and_total,
        reset_peak_memory_stats=lambda device=None: backend.simulated_reset_peak(index_of(device)),
        empty_cache=_do_nothing,
    )
    torch.accelerator.empty_cache = _do_nothing


class _Stream(contextlib.nullcontext):
    """Every op has finished when it returns, so each method of a stream does nothing."""

    def __init__(self, device=None, *arguments, **options):
        super().__init__()
        self.device = device

    def __getattr__(self, name):
        return _do_nothing


def _patch_streams():
    _set(
        torch.cuda,
        Stream=_Stream,
        current_stream=_Stream,
        default_stream=_Stream,
        stream=contextlib.nullcontext,
        synchronize=_do_nothing,
        is_current_stream_capturing=lambda: False,
    )
    _set(torch.accelerator, current_stream=_Stream, set_stream=_do_nothing)
    torch.nn.parallel._functions._get_stream = _do_nothing


def _patch_copies():
    """The copies that only a CUDA build has: for DataParallel, `torch.load`, `deepcopy` and DataLoader."""

    def scatter(tensor, devices, sizes, dim, streams):
        chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
        return [chunk.to(f"cuda:{index}", copy=True) for chunk, index in zip(chunks, devices, strict=False)]

    def gather(tensors, dim, index):
        return torch.cat([tensor.to("cpu" if index == -1 else f"cuda:{index}") for tensor in tensors], dim)

    def broadcast(tensors, devices, buffer_size):
        return [[tensor.detach().to(f"cuda:{index}") for tensor in tensors] for index in devices]

    def as_bytes(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def storage_to(storage, *, device, non_blocking=False):
        return as_bytes(storage).to(device).untyped_storage()

    def clone_storage(storage, stock=torch.UntypedStorage.clone):
        return as_bytes(storage).clone().untyped_storage() if storage.is_cuda else stock(storage)

    _set(torch._C, _scatter=scatter, _gather=gather, _broadcast_coalesced=broadcast)
    torch.cuda.nccl.is_available = lambda tensors: False
    torch.UntypedStorage.to, torch.UntypedStorage.clone = storage_to, clone_storage
    torch.Tensor.pin_memory = lambda tensor, *arguments, **options: tensor.clone()


def _set(module, **members):
    vars(module).update(members)


def _do_nothing(*arguments, **options):
    return None
