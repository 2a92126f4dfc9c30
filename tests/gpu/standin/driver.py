"""The CUDA driver API, with one card. Its kernels are the cubins' sources, run on PoCL."""

import ctypes
import itertools
import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from ctypes import c_int, c_uint64
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.gpu.standin import Status, cubin, entry, require, store

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 1, 2, 3, 100
INVALID_IMAGE, INVALID_CONTEXT, NOT_FOUND, ILLEGAL_ADDRESS = 200, 201, 500, 700
INVALID_HANDLE, CAPTURE_UNSUPPORTED, USED_TOO_EARLY = 400, 900, 9001  # the last is our own
_MESSAGES = {
    USED_TOO_EARLY: b"host memory was used before its stream was synchronised",
    NO_DEVICE: b"no CUDA-capable device is detected",
    ILLEGAL_ADDRESS: b"an illegal memory access was encountered",
}
_CONTEXT, _SPACING = 0xC0DE, 1 << 36
_MARGIN = 4096  # bytes after each allocation, which no kernel may write to


Card = SimpleNamespace(
    memory=2**31,
    driver_version=13000,
    owner=None,  # the process that initialised the driver
    fault=0,  # as on a real card, an error in a kernel fails every later call
    launches_until_fault=None,
    before_wait=lambda stream: None,
    calls=Counter(),
    buffers={},  # by address // _SPACING: nothing on the host can read these addresses
    page_locked={},
    queues=defaultdict(list),
    watched=defaultdict(list),  # by stream: (address, bytes) that the host must leave alone
    captures={},  # by stream: the work so far, or None once the capture is spoilt
    objects={},
    handles=itertools.count(1 << 8),
)
# By thread. A `threading.local` would not last from one call of a sampler's thread to the next.
_contexts = defaultdict(list)
_running = threading.RLock()


class Work(NamedTuple):
    submit: Callable  # called with each stream that it joins, and returns what is to run
    cost: dict


class Allocation(NamedTuple):
    content: np.ndarray
    margin: np.ndarray
    parts: dict  # PoCL's buffers, by where they start


def _stack():
    return _contexts[threading.get_ident()]


def check_context():
    require(Card.owner == os.getpid(), NOT_INITIALIZED)
    require(_stack(), INVALID_CONTEXT)
    require(not Card.fault, Card.fault)


def new_handle(out, ctype, value):
    handle = next(Card.handles)
    Card.objects[handle] = value
    store(out, ctype, handle)


@cache
def _pocl():
    import pyopencl as cl

    context = cl.Context(cl.get_platforms()[0].get_devices())
    return cl, context, cl.CommandQueue(context)


def view(address, count, dtype=np.uint8):
    """Device memory, which must lie inside one allocation."""
    block, start = divmod(address, _SPACING)
    itemsize = np.dtype(dtype).itemsize
    require(block in Card.buffers and start % itemsize == 0, ILLEGAL_ADDRESS)
    content = Card.buffers[block][0][start : start + count * itemsize]
    require(content.size == count * itemsize, ILLEGAL_ADDRESS)
    return content.view(dtype)


def check_stream(stream):
    check_context()
    require(not stream or Card.objects.get(stream) == "stream", INVALID_HANDLE)


def add_work(stream, work):
    check_stream(stream)
    if stream in Card.captures:
        require(Card.captures[stream] is not None, CAPTURE_UNSUPPORTED)
        Card.captures[stream].append(work)
    else:
        Card.queues[stream].append(work.submit(stream))
        Card.calls.update(work.cost)


def enqueue(stream, run, *counted_as):
    add_work(stream, Work(lambda stream: run, dict.fromkeys(("launches", *counted_as), 1)))


def _refuse_in_capture(stream):
    if stream in Card.captures:
        Card.captures[stream] = None
        raise Status(CAPTURE_UNSUPPORTED)


def _drain(stream):
    with _running:
        try:
            queued = Card.queues.pop(stream, [])
            # Before any copy runs, since one may write where another of its stream does.
            for address, before in Card.watched.pop(stream, []):
                require(_is_page_locked(address), USED_TOO_EARLY)
                require(_host(address, len(before)).tobytes() == before, USED_TOO_EARLY)
            for run in queued:
                require(not Card.fault, Card.fault)
                run()
        except Status as status:
            Card.fault = status.args[0]


def _host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def _is_page_locked(address):
    blocks = Card.page_locked.copy()
    return any(0 <= address - start < len(block) for start, block in blocks.items())


@entry("i")
def cuInit(flags):
    require(os.environ.get("CUDA_VISIBLE_DEVICES") != "", NO_DEVICE)
    require(Card.owner in (None, os.getpid()), NOT_INITIALIZED)
    Card.owner = os.getpid()


@entry("ip")
def cuGetErrorString(code, out):
    store(out, ctypes.c_char_p, _MESSAGES.setdefault(code, b"error %d" % code))


entry("p", "cuDriverGetVersion")(lambda out: store(out, c_int, Card.driver_version))
entry("p", "cuDeviceGetCount")(lambda out: store(out, c_int, 1))
entry("pi", "cuDeviceGet")(lambda out, ordinal: store(out, c_int, ordinal))
entry("pii", "cuDeviceGetName")(lambda out, size, card: store(out, ctypes.c_char * 9, b"Stand-in"))
entry("pi", "cuDevicePrimaryCtxRetain")(lambda out, card: store(out, c_uint64, _CONTEXT))
entry("i", "cuDevicePrimaryCtxRelease_v2")(lambda card: None)
entry("p", "cuCtxPushCurrent_v2")(lambda context: _stack().append(context))
entry("piii", "cuFuncSetBlockShape")(lambda *_: check_context())
entry("p", "cuModuleUnload")(lambda module: check_context())


@entry("p")
def cuCtxPopCurrent_v2(out):
    require(_stack(), INVALID_CONTEXT)
    store(out, c_uint64, _stack().pop())


@entry("ppi")
def cuDeviceComputeCapability(major, minor, card):
    store(major, c_int, 9)
    store(minor, c_int, 0)


def _free_memory():
    return Card.memory - sum(block.content.size for block in Card.buffers.copy().values())


@entry("pp")
def cuMemGetInfo_v2(free, total):
    check_context()
    store(free, c_uint64, _free_memory())
    store(total, c_uint64, Card.memory)


@entry("pp")
def cuMemAlloc_v2(out, size):
    check_context()
    require(size, INVALID_VALUE)
    require(size <= _free_memory(), OUT_OF_MEMORY)
    cl, context, _ = _pocl()
    padded = np.full(256 + size + _MARGIN, 0xFF, np.uint8)
    content, margin = np.split(padded[-padded.ctypes.data % 256 :], [size])
    margin[:] = 0x5A  # not NaN, which a stray `+=` would leave as it is
    block = next(Card.handles)
    buffer = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=content)
    Card.buffers[block] = Allocation(content, margin, {0: buffer})
    Card.calls["allocations"] += 1
    store(out, c_uint64, block * _SPACING)


@entry("p")
def cuMemFree_v2(address):
    check_context()
    for stream in list(Card.queues):
        _drain(stream)
    del Card.buffers[address // _SPACING]


@entry("ppi")
def cuMemHostAlloc(out, size, flags):
    check_context()
    block = np.full(size, 0xFF, np.uint8)
    Card.page_locked[block.ctypes.data] = block
    Card.calls["allocations"] += 1
    store(out, c_uint64, block.ctypes.data)


@entry("p")
def cuMemFreeHost(address):
    check_context()
    del Card.page_locked[address]


@entry("pi")
def cuStreamCreate(out, flags):
    check_context()
    new_handle(out, c_uint64, "stream")


@entry("p")
def cuStreamDestroy_v2(stream):
    check_stream(stream)
    _drain(stream)
    del Card.objects[stream]


@entry("p")
def cuStreamSynchronize(stream):
    check_stream(stream)
    _refuse_in_capture(stream)
    Card.calls["waits"] += 1
    Card.before_wait(stream)
    _drain(stream)
    check_context()


def _watch(address, size, stream):
    """This page-locked memory must stay as it is now, until the stream's work runs."""
    require(_is_page_locked(address), ILLEGAL_ADDRESS)
    Card.watched[stream].append((address, _host(address, size).tobytes()))


@entry("pppp")
def cuMemcpyHtoDAsync_v2(target, source, size, stream):
    def submit(stream):
        if staged is not None:
            return lambda: np.copyto(view(target, size), staged)
        _watch(source, size, stream)
        return lambda: np.copyto(view(target, size), _host(source, size))

    # Pageable memory is staged at once; page-locked memory is read when the copy runs.
    staged = None
    if not _is_page_locked(source):
        _refuse_in_capture(stream)
        staged = _host(source, size).copy()
    add_work(stream, Work(submit, {"bytes uploaded": size}))


@entry("pppp")
def cuMemcpyDtoHAsync_v2(target, source, size, stream):
    def submit(stream):
        _host(target, size)[:] = 0xFF
        if page_locked:
            _watch(target, size, stream)
        return lambda: np.copyto(_host(target, size), view(source, size))

    if not (page_locked := _is_page_locked(target)):
        _refuse_in_capture(stream)
    add_work(stream, Work(submit, {"bytes downloaded": size}))
    if not page_locked:
        cuStreamSynchronize(stream)


@entry("pp")
def cuModuleLoadDataEx(out, address):
    check_context()
    image = cubin.image_at(address)
    require(image, INVALID_IMAGE)
    for path in Path(os.environ["BAYESOPS_CACHE_DIR"]).glob("kernels/*.sm_90.cubin"):
        if path.read_bytes().startswith(image):
            cl, context, _ = _pocl()
            source = path.with_suffix(".cu").read_text()
            program = cl.Program(context, source).build()
            return new_handle(out, c_uint64, (source, program, cubin.parameter_layouts(image)))
    raise Status(INVALID_IMAGE)


@entry("ppp")
def cuModuleGetFunction(out, module, name):
    check_context()
    (source, program, layouts), name = Card.objects[module], ctypes.string_at(name).decode()
    require(name in layouts, NOT_FOUND)
    kernel = _pocl()[0].Kernel(program, name)
    declarations = re.search(rf"KERNEL {name}\((.*?)\)", source, re.DOTALL)[1]
    pointers = ["*" in declaration for declaration in declarations.split(",")]
    new_handle(out, c_uint64, (kernel, list(zip(layouts[name], pointers, strict=True))))


def _buffer_at(pointer):
    if not pointer:
        return None
    block, start = divmod(pointer, _SPACING)
    require(block in Card.buffers and start < Card.buffers[block][0].size, ILLEGAL_ADDRESS)
    content, _, parts = Card.buffers[block]
    if start not in parts:
        parts[start] = parts[0].get_sub_region(start, content.size - start)
    return parts[start]


@entry("piiiiiiippp")
def cuLaunchKernel(function, *configuration):
    *shape, shared_bytes, stream, parameters, extra = configuration
    grid, block = shape[:3], shape[3:]
    require(min(shape) > 0 and max(grid[1:]) < 2**16 and np.prod(block) <= 1024, INVALID_VALUE)
    # `extra` is {BUFFER_POINTER, buffer, BUFFER_SIZE, &size, END}.
    _, buffer, _, size = (c_uint64 * 4).from_address(extra)
    packed = ctypes.string_at(buffer, c_uint64.from_address(size).value)
    kernel, layout = Card.objects[function]
    require(
        not parameters and not shared_bytes and len(packed) == sum(layout[-1][0]), INVALID_VALUE
    )

    def launch():
        if Card.launches_until_fault is not None:
            Card.launches_until_fault -= 1
            require(Card.launches_until_fault > 0, ILLEGAL_ADDRESS)
        (cl, _, queue), margins = _pocl(), []
        for index, ((offset, size), is_pointer) in enumerate(layout):
            value = packed[offset : offset + size]
            if is_pointer:
                value = _buffer_at(pointer := int.from_bytes(value, "little"))
                margins += [Card.buffers[pointer // _SPACING].margin] if pointer else []
            kernel.set_arg(index, value)
        threads = [g * b for g, b in zip(grid, block, strict=True)]
        cl.enqueue_nd_range_kernel(queue, kernel, threads, block).wait()
        require(all((margin == 0x5A).all() for margin in margins), ILLEGAL_ADDRESS)

    enqueue(stream, launch)
