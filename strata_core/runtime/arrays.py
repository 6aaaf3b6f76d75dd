"""Adapters that use PyTorch, CuPy and dpctl arrays in place. None is imported here: an array's owner has done that."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, islice
from math import prod
from operator import attrgetter, call, methodcaller
from typing import Any, NamedTuple

from strata_core.ops import Element
from strata_core.runtime.interface import Place
from strata_core.util.errors import InputError
from strata_core.util.sizes import round_up

Shape = tuple[int, ...]

_CUPY_ALIGNMENT = 512  # that of its own arrays
_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}  # DLPack's


class Layout(NamedTuple):
    """All that DLPack says of an array but its address."""

    place: int
    number: int  # of the device
    code: int
    bits: int
    has_memory: bool
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

    @property
    def element(self) -> Element | None:
        return Element.__members__.get(f"{_CODES.get(self.code)}{self.bits}".upper())

    @property
    def device(self) -> str:
        return f"{next((place.name.lower() for place in Place if place == self.place), 'device')}:{self.number}"


def read_layouts(described: bytes) -> Iterator[Layout | None]:
    """Decodes the layouts that the binding's ArrayReader packed. None stands for an array of another library."""
    words = iter(memoryview(described).cast("q"))
    for place in words:
        if place:
            number, code, bits, has_memory, axes = islice(words, 5)
            yield Layout(place, number, code, bits, bool(has_memory), *(tuple(islice(words, axes)) for _ in range(2)))
        else:
            yield None


class Library(ABC):
    name: str
    kind: type[Any]
    to_capsule: Callable[[Any], object]  # DLPack's, with no ordering of streams
    address: Callable[[Any], int]
    must_wait = False  # it frees an array without regard to the work that is queued

    def check(self, arrays: Sequence[Any]) -> None:  # noqa: B027 - only some have anything to refuse
        """Refuses arrays with properties that DLPack does not describe, such as a need for gradients."""

    @abstractmethod
    def _maker(self, like: Any, shape: Shape) -> Callable[[], Any]:
        """Returns a function that allocates a float32 array on the device of `like`, from the library's own pool.

        That function is called only after the one from `stream_finder`, which makes the device current.
        """

    def allocator(self, like: Any, shapes: Sequence[Shape]) -> Callable[[], list[Any]]:
        """Returns a function that allocates one float32 array of each shape, on the device of `like`."""
        makers = [self._maker(like, shape) for shape in shapes]
        return lambda: [*map(call, makers)]

    @abstractmethod
    def stream_finder(self, like: Any) -> Callable[[Any], int]:
        """Returns a function that makes the device of `like` current, and gives the handle of the caller's stream."""

    def to_host(self, array: Any) -> Any:
        """Converts an array that is on the host into a form that NumPy accepts."""
        return array

    def from_host(self, array: Any) -> Any:
        return array


def _select_and_find(
    device: Callable[[], int], select: Callable[[int], None], index: int, stream: Callable[[int], int], _: Any
) -> int:
    if device() != index:
        select(index)
    return stream(index)


class _PyTorch(Library):
    name = "PyTorch tensor"

    def __init__(self, torch: Any) -> None:
        self._torch, self.kind = torch, torch.Tensor
        self.to_capsule, self.address = torch.utils.dlpack.to_dlpack, torch.Tensor.data_ptr

    def check(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            try:
                if array.requires_grad and self._torch.is_grad_enabled():
                    raise InputError("gradients cannot pass through this call: use torch.no_grad() or detach()")
                if array.is_neg():
                    raise InputError("a tensor is a negated view, which DLPack cannot describe: use resolve_neg()")
            except AttributeError:  # it is no tensor
                pass

    # PyTorch's public calls for these two take as long as a launch. Its compiled code uses the private ones below.

    def _maker(self, like: Any, shape: Shape) -> Callable[[], Any]:
        torch, strides = self._torch, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        with suppress(AttributeError):
            return partial(
                getattr(torch._C._dynamo.guards, f"_empty_strided_{like.device.type}"), shape, strides, torch.float32
            )
        return partial(torch.empty, shape, dtype=torch.float32, device=like.device)

    def stream_finder(self, like: Any) -> Callable[[Any], int]:
        torch, kind, index = self._torch, like.device.type, like.device.index
        if kind == "cpu":
            return lambda _: 0
        public, handle = getattr(torch, kind), attrgetter("sycl_queue" if kind == "xpu" else "cuda_stream")
        device = getattr(torch._C, f"_{kind}_getDevice", public.current_device)
        stream = getattr(torch._C, f"_{kind}_getCurrentRawStream", lambda index: handle(public.current_stream(index)))
        return partial(_select_and_find, device, public.set_device, index, stream)

    def to_host(self, array: Any) -> Any:
        if not isinstance(array, self._torch.Tensor):
            return array
        return array.detach().float() if array.is_floating_point() else array  # NumPy has no bfloat16

    def from_host(self, array: Any) -> Any:
        return self._torch.from_numpy(array)


class _CuPy(Library):
    name = "CuPy array"

    def __init__(self, cupy: Any) -> None:
        self._cupy, self.kind = cupy, cupy.ndarray
        self.to_capsule, self.address = methodcaller("__dlpack__", stream=-1), attrgetter("data.ptr")

    def _maker(self, like: Any, shape: Shape) -> Callable[[], Any]:
        return partial(self._cupy.ndarray, shape, self._cupy.dtype("float32"))

    def allocator(self, like: Any, shapes: Sequence[Shape]) -> Callable[[], list[Any]]:
        """Packs several results into one allocation, since each call to CuPy's pool takes a microsecond."""
        if len(shapes) == 1:
            return super().allocator(like, shapes)
        *starts, nbytes = accumulate((round_up(4 * prod(shape), _CUPY_ALIGNMENT) for shape in shapes), initial=0)
        take, ndarray, float32 = self._cupy.cuda.alloc, self._cupy.ndarray, self._cupy.dtype("float32")
        places = list(zip(shapes, starts, strict=True))

        def allocate() -> list[Any]:
            block = take(nbytes)
            return [ndarray(shape, float32, block + start) for shape, start in places]

        return allocate

    def stream_finder(self, like: Any) -> Callable[[Any], int]:
        runtime, current = self._cupy.cuda.runtime, self._cupy.cuda.get_current_stream
        return partial(_select_and_find, runtime.getDevice, runtime.setDevice, like.device.id, lambda _: current().ptr)


class _Dpctl(Library):
    name = "dpctl array"
    must_wait = True

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.kind = tensor, tensor.usm_ndarray
        self.to_capsule, self.address = methodcaller("__dlpack__"), attrgetter("_pointer")

    def _maker(self, like: Any, shape: Shape) -> Callable[[], Any]:
        return partial(self._tensor.empty, shape, dtype="float32", sycl_queue=like.sycl_queue)

    def stream_finder(self, like: Any) -> Callable[[Any], int]:
        return lambda array: array.sycl_queue.addressof_ref()


_LIBRARIES: dict[str, tuple[str, Callable[[Any], Library]]] = {
    "torch": ("Tensor", _PyTorch),
    "cupy": ("ndarray", _CuPy),
    "dpctl.tensor": ("usm_ndarray", _Dpctl),
}


@cache
def library_of(kind: type) -> Library | None:
    """Returns the adapter for an array type, or None for NumPy's arrays and whatever else is left to NumPy."""
    for name, (array, make) in _LIBRARIES.items():
        if issubclass(kind, getattr(sys.modules.get(name), array, ())):
            return make(sys.modules[name])
    return None
