"""Stand-ins for NVIDIA's and AMD's libraries, under the real bindings and the real device classes.

They run the simulator's code, and are as awkward as a driver may be: a stream does nothing until it
is waited for, every call needs its device to be current, and memory is checked on each copy.
"""

import contextlib
import ctypes
import gc
import itertools
import shutil
import subprocess
import threading
from collections import Counter, defaultdict
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tensorkiln import Executable
from tensorkiln.backends.gpu import backend
from tensorkiln.compiler import compile_graph, find_target
from tensorkiln.platforms import system
from tensorkiln.runtime.gpu import discovery, hip, memory
from tensorkiln.runtime.gpu.device import LaunchFunction
from tensorkiln.runtime.gpu.simulated import SimulatedDevice
from tensorkiln.targets import GPU_TARGETS

# Both vendors use these numbers.
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, BAD_IMAGE, WRONG_DEVICE = 1, 2, 100, 200, 201
NOT_FOUND, LAUNCH_FAILED = 500, 719

TARGETS = {"cuda": "cuda:sm_90", "amdgpu": "amdgpu:gfx942", "sim": "sim"}
MEMORY, CORES = 64 << 20, 132
MARK = b"fake "  # a binary is this, and then the simulator's code in hexadecimal


class Refusal(Exception):
    """Its argument is the status."""


class Gpus:
    """Two devices. A context is 1 + the number of its device."""

    def __init__(self):
        self.count, self.generation, self.architecture = 2, (9, 0), b"gfx942:sramecc+:xnack-"
        self.calls, self.allocations, self.uploaded = Counter(), {}, 0
        self.streams, self.modules, self.kernels = {}, {}, {}
        self.pending = defaultdict(list)
        self.refuses_launches = False
        self._simulator, self._numbers = SimulatedDevice(), itertools.count(1 << 40)
        self._threads = threading.local()

    @property
    def contexts(self):
        return vars(self._threads).setdefault("stack", [0])

    def _require(self, context):
        if not context or context != self.contexts[-1]:
            raise Refusal(WRONG_DEVICE)

    def _queue(self, stream):
        self._require(self.streams.get(stream) if stream else self.contexts[-1])
        return self.pending[self.contexts[-1], stream or 0]

    def _on_device(self, address, size):
        for start, (context, length) in list(self.allocations.items()):
            if start <= address and address + size <= start + length:
                return self._require(context)
        raise Refusal(INVALID_VALUE)

    def allocate(self, result, size):
        self._require(self.contexts[-1])
        if size + sum(length for _, length in list(self.allocations.values())) > MEMORY:
            raise Refusal(OUT_OF_MEMORY)
        address = self._simulator.allocate(size)
        self.allocations[address] = self.contexts[-1], size
        _store(result, address)

    def free(self, address):
        self._require(self.allocations[address][0])
        self.wait_for_all()
        ctypes.memset(address, 0xFF, self.allocations.pop(address)[1])

    def _move(self, destination, source, size, stream):
        self._queue(stream).append(lambda: ctypes.memmove(destination, source, size))

    def upload(self, destination, source, size, stream):
        self._on_device(destination, size)
        self.uploaded += size
        self._move(destination, source, size, stream)

    def download(self, destination, source, size, stream):
        self._on_device(source, size)
        self._move(destination, source, size, stream)

    def copy(self, destination, source, size, stream):
        self._on_device(destination, size)
        self.download(destination, source, size, stream)

    def fill(self, address, value, size, stream):
        self._on_device(address, size)
        self._queue(stream).append(lambda: ctypes.memset(address, value & 0xFF, size))

    def new_stream(self, result, flags):
        assert flags & 0xFFFF_FFFF == 1, "it must not wait for the default stream"
        self.streams[stream := next(self._numbers)] = self.contexts[-1]
        _store(result, stream)

    def destroy_stream(self, stream):
        self.wait(stream)
        del self.streams[stream]

    def wait(self, stream):
        queue = self._queue(stream)
        while queue:
            with contextlib.suppress(IndexError):
                queue.pop(0)()

    def wait_for_all(self):
        for context, stream in list(self.pending):
            if context == self.contexts[-1] and self.pending[context, stream]:
                self.wait(stream)

    def load(self, result, image):
        self._require(self.contexts[-1])
        if not (text := ctypes.string_at(image)).startswith(MARK):
            raise Refusal(BAD_IMAGE)
        self.modules[module := next(self._numbers)] = bytes.fromhex(text[len(MARK) :].decode())
        _store(result, module)

    def find(self, result, module, name):
        name, count = ctypes.string_at(name).decode(), ARGUMENT_COUNTS
        if (self.modules[module], name) not in count:
            raise Refusal(NOT_FOUND)
        (handle,) = self._simulator.load(self.modules[module], [name]).kernels
        self.kernels[handle] = self.contexts[-1], count[self.modules[module], name]
        _store(result, handle)

    def unload(self, module):
        del self.modules[module]

    def launch(self, kernel, *words):
        *sizes, shared_bytes, stream, pointers, extras = words
        context, count = self.kernels[kernel]
        self._require(context)
        if self.refuses_launches or shared_bytes or extras:
            raise Refusal(LAUNCH_FAILED)
        values = [c_size_t(_word(_word(pointers + 8 * n))) for n in range(count)]
        self._queue(stream).append(
            lambda: self._simulator.launch(kernel, tuple(sizes[:3]), tuple(sizes[3:]), values)
        )


ARGUMENT_COUNTS = {}  # a real driver reads them from the binary


def executable_for(kind, graph, **options):
    """The simulator's code, in an image that claims to be for that kind of GPU."""
    if kind == "sim":
        return Executable(_image(graph, **options), 1)
    image = _image(graph, **options)
    code = image.device_code
    code = replace(code, binary=MARK + code.binary.hex().encode())
    return Executable(replace(image, target=GPU_TARGETS[TARGETS[kind]], device_code=code), 1)


@cache
def _image(graph, overwrites=()):
    kernels, original = [], backend.device_code

    def noting(given, *targets):
        kernels.extend(given)
        return original(kernels, *targets)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "device_code", noting)
        image = compile_graph(graph, find_target("sim"), overwrites=dict(overwrites))
    ARGUMENT_COUNTS.update({(image.device_code.binary, x.name): len(x.parameters) for x in kernels})
    return image


def _word(address):
    return c_size_t.from_address(address).value


def _store(address, value, kind=c_size_t):
    kind.from_address(address).value = value


def _write(address, text):
    ctypes.memmove(address, text + b"\0", len(text) + 1)


def _entry(gpus, name, function, prototype):
    """A C function that gives a status. `gpus` finds the devices that it is for."""

    def call(*words):
        gpus().calls[name] += 1
        try:
            function(gpus(), *(word or 0 for word in words))
        except Refusal as refusal:
            return refusal.args[0]
        except BaseException as error:
            SURPRISES.append(error)
            return LAUNCH_FAILED
        return 0

    return prototype(call)


SURPRISES = []
_MESSAGE = ctypes.create_string_buffer(b"the fake says no")


def _require_devices(gpus, *_):
    if not gpus.count:
        raise Refusal(NO_DEVICE)


def _count(gpus, result):
    _require_devices(gpus)
    _store(result, gpus.count, c_int)


def _hip_properties(gpus, record, number):
    _write(record, b"Fake gfx000")  # a name isn't an architecture
    _write(record + 1160, gpus.architecture)


_HIP = {
    "hipGetDeviceCount": _count,
    "hipGetDevice": lambda g, result: _store(result, max(g.contexts[-1] - 1, 0), c_int),
    "hipSetDevice": lambda g, number: g.contexts.__setitem__(-1, number + 1),
    "hipGetLastError": lambda g: None,
    "hipDeviceGetName": lambda g, result, size, number: _write(result, b"Fake GPU"),
    "hipDeviceTotalMem": lambda g, result, number: _store(result, MEMORY),
    "hipDeviceGetAttribute": lambda g, result, key, n: _store(result, {63: CORES}[key], c_int),
    "hipGetDeviceProperties": _hip_properties,
    "hipDeviceSynchronize": Gpus.wait_for_all,
    "hipMalloc": Gpus.allocate,
    "hipFree": Gpus.free,
    "hipMemcpyHtoDAsync": Gpus.upload,
    "hipMemcpyDtoHAsync": Gpus.download,
    "hipMemcpyDtoDAsync": Gpus.copy,
    "hipMemsetD8Async": Gpus.fill,
    "hipStreamCreateWithFlags": Gpus.new_stream,
    "hipStreamDestroy": Gpus.destroy_stream,
    "hipStreamSynchronize": Gpus.wait,
    "hipModuleLoadData": Gpus.load,
    "hipModuleGetFunction": Gpus.find,
    "hipModuleUnload": Gpus.unload,
    "hipModuleLaunchKernel": Gpus.launch,
}


def hip_library_of(gpus):
    library = SimpleNamespace(_name="the fake")
    for name, function in _HIP.items():
        _, *parameters = hip.SIGNATURES[name]
        plain = [x if x._type_ in ("i", "I", "L", "B") else c_void_p for x in parameters]
        prototype = ctypes.CFUNCTYPE(c_int, *plain)
        setattr(library, name, _entry(lambda: gpus, name, function, prototype))
    library.hipGetErrorString = ctypes.CFUNCTYPE(c_void_p, c_int)(
        lambda _: ctypes.addressof(_MESSAGE)
    )
    return library


def _cuda_attribute(gpus, result, key, device):
    _store(result, {75: gpus.generation[0], 76: gpus.generation[1], 16: CORES}[key], c_int)


def _cuda_load(gpus, result, image, count, keys, values):
    options = dict(
        zip((c_int * count).from_address(keys), itertools.count(values, 8), strict=False)
    )
    try:
        gpus.load(result, image)
    except Refusal:
        _write(_word(options[5]), b"line 1: this isn't PTX"[: _word(options[6]) - 1])
        raise


# In a signature, p is a pointer or a size, and i is an int.
_CUDA = {
    "cuInit": ("i", _require_devices),
    "cuDeviceGetCount": ("p", _count),
    "cuDeviceGet": ("pi", lambda g, result, number: _store(result, number, c_int)),
    "cuDeviceGetName": ("pii", lambda g, result, size, device: _write(result, b"Fake GPU")),
    "cuDeviceTotalMem": ("pi", lambda g, result, device: _store(result, MEMORY)),
    "cuDeviceGetAttribute": ("pii", _cuda_attribute),
    "cuDevicePrimaryCtxRetain": ("pi", lambda g, result, device: _store(result, device + 1)),
    "cuCtxPushCurrent": ("p", lambda g, context: g.contexts.append(context)),
    "cuCtxPopCurrent": ("p", lambda g, result: _store(result, g.contexts.pop())),
    "cuCtxSynchronize": ("", Gpus.wait_for_all),
    "cuGetErrorString": ("ip", lambda g, _, result: _store(result, ctypes.addressof(_MESSAGE))),
    "cuMemAlloc": ("pp", Gpus.allocate),
    "cuMemFree": ("p", Gpus.free),
    "cuMemcpyHtoDAsync": ("pppp", Gpus.upload),
    "cuMemcpyDtoHAsync": ("pppp", Gpus.download),
    "cuMemcpyDtoDAsync": ("pppp", Gpus.copy),
    "cuMemsetD8Async": ("pipp", Gpus.fill),
    "cuStreamCreate": ("pi", Gpus.new_stream),
    "cuStreamDestroy": ("p", Gpus.destroy_stream),
    "cuStreamSynchronize": ("p", Gpus.wait),
    "cuModuleLoadDataEx": ("ppipp", _cuda_load),
    "cuModuleGetFunction": ("ppp", Gpus.find),
    "cuModuleUnload": ("p", Gpus.unload),
}

# The bindings find every other function through this one.
_LIBCUDA = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **result, int version, long flags, int *status) {
    *result = __builtin_strcmp(name, "cuGetProcAddress") ? lookup(name) : cuGetProcAddress_v2;
    if (status) *status = !*result;
    return 0;
}
"""


class FakeCuda:
    """The bindings keep its functions for good, so between tests it serves no devices."""

    def __init__(self, folder):
        self.gpus = self.nothing = Gpus()
        self.nothing.count = 0
        prototypes = {
            name: ctypes.CFUNCTYPE(c_int, *({"p": c_size_t, "i": c_int}[x] for x in signature))
            for name, (signature, _) in _CUDA.items()
        }
        self._entries = {
            name: _entry(lambda: self.gpus, name, _CUDA[name][1], prototype)
            for name, prototype in prototypes.items()
        }
        launch = _entry(lambda: self.gpus, "cuLaunchKernel", Gpus.launch, LaunchFunction)
        self._entries["cuLaunchKernel"] = launch
        self._lookup = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._address)
        path = folder / "libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
        subprocess.run(command, input=_LIBCUDA, text=True, check=True)
        library = ctypes.CDLL(str(path))
        c_void_p.in_dll(library, "lookup").value = ctypes.cast(self._lookup, c_void_p).value

    def _address(self, name):
        return ctypes.cast(self._entries.get(name.decode()), c_void_p).value


_cuda = []


def fake_cuda(tmp_path_factory):
    if not _cuda:
        if system.name != "Linux":
            pytest.skip("only on Linux: the stand-in for NVIDIA's driver is an ELF library")
        pytest.importorskip("cuda.bindings.driver")
        if not shutil.which("cc"):
            pytest.skip("the stand-in for NVIDIA's driver needs a C compiler")
        with contextlib.suppress(OSError):
            ctypes.CDLL("libcuda.so.1")
            pytest.skip("NVIDIA's real driver is here: run `make test-gpu`")
        _cuda.append(FakeCuda(tmp_path_factory.mktemp("libcuda")))
    return _cuda[0]


@contextlib.contextmanager
def faking(kind, tmp_path_factory):
    """Within it, the machine has two GPUs of that kind and none of the other."""
    gpus = Gpus()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discovery, "_found", {})
        if kind == "cuda":
            patch.setattr(fake_cuda(tmp_path_factory), "gpus", gpus)
        elif kind == "amdgpu":
            patch.setattr(hip, "_open_library", lambda: hip_library_of(gpus))
        yield gpus
        release_everything(gpus)
    surprises, SURPRISES[:] = SURPRISES[:], []
    assert not surprises


def release_everything(gpus):
    """Whatever is garbage goes back to the device. A collection is slow, and seldom needed."""
    for collect in (False, True):
        if collect and (gpus.allocations or gpus.streams or gpus.modules):
            gc.collect()
        for device in itertools.chain(*discovery._found.values()):
            memory._idle_on(device).clear()
