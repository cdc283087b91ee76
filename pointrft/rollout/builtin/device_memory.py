"""Memory that can be freed and allocated again at the same address, so that CUDA graphs stay valid."""

import mmap
import weakref
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

from pointrft.utils.errors import PointRftError

# Left free for NCCL and the driver, which cannot reclaim what torch has cached.
_MIN_FREE_BYTES = 1 << 30


class ReleasableBuffer(Protocol):
    tensor: Tensor  # flat; it must not be accessed while the buffer is released

    def allocate(self) -> None:
        """Fills the buffer with zeros if it was released, and otherwise does nothing."""

    def release(self) -> None: ...


def reserve_buffer(element_count: int, dtype: torch.dtype, device: torch.device) -> ReleasableBuffer:
    """The buffer starts released."""
    if device.type == "cuda":
        return CudaBuffer(element_count, dtype, device)
    return HostBuffer(element_count, dtype)


class HostBuffer:
    """An anonymous mapping, whose pages take memory only once they are written."""

    def __init__(self, element_count: int, dtype: torch.dtype) -> None:
        self._mapping = mmap.mmap(-1, element_count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        self.tensor = torch.frombuffer(self._mapping, dtype=dtype)

    def allocate(self) -> None:
        pass

    def release(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)


class CudaBuffer:
    """A reserved range of virtual addresses. torch's allocator neither holds nor counts its memory."""

    def __init__(self, element_count: int, dtype: torch.dtype, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._device = driver, device
        self._is_mapped = False
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = device.index
        # Also creates the context that the driver calls need.
        torch.cuda.synchronize(device)
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        granularity = _check_status(driver.cuMemGetAllocationGranularity(self._properties, recommended))
        byte_count = element_count * dtype.itemsize
        self._size = byte_count + -byte_count % granularity
        self._address = _check_status(driver.cuMemAddressReserve(self._size, 0, 0, 0))
        weakref.finalize(self, _free_range, driver, self._address, self._size)
        # torch reads the pointer's device, for which the range must be mapped.
        self._map_memory()
        interface = {
            "shape": (byte_count,),
            "typestr": "|u1",
            "data": (int(self._address), False),
            "version": 2,
        }
        self.tensor = torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface), device=device
        ).view(dtype)
        assert self.tensor.data_ptr() == int(self._address)
        self.release()

    def allocate(self) -> None:
        if not self._is_mapped:
            self._map_memory()
            self.tensor.zero_()

    def release(self) -> None:
        if self._is_mapped:
            torch.cuda.synchronize(self._device)
            _check_status(self._driver.cuMemUnmap(self._address, self._size))
            self._is_mapped = False

    def _map_memory(self) -> None:
        driver = self._driver
        if torch.cuda.mem_get_info(self._device)[0] < self._size + _MIN_FREE_BYTES:
            torch.cuda.empty_cache()
        handle = _check_status(driver.cuMemCreate(self._size, self._properties, 0))
        _check_status(driver.cuMemMap(self._address, self._size, 0, handle, 0))
        # The mapping now holds the only reference, so unmapping frees the memory.
        _check_status(driver.cuMemRelease(handle))
        self._is_mapped = True
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = self._properties.location.type, self._device.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _check_status(driver.cuMemSetAccess(self._address, self._size, [access], 1))


def _free_range(driver: Any, address: Any, size: int) -> None:
    # Unmapping a range that is already released only returns an error status.
    driver.cuMemUnmap(address, size)
    driver.cuMemAddressFree(address, size)


def _check_status(result: tuple[Any, ...]) -> Any:
    """A driver call returns its status, and then any output."""
    if result[0]:
        raise PointRftError(
            f"the built-in engine cannot map its GPU memory: {result[0].name}. "
            "If the GPU is out of memory, lower memory.cache_tokens or memory.gpu_gib."
        )
    return result[-1]
