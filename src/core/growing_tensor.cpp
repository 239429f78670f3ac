#include "core/growing_tensor.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include <string>

#include "core/free_memory.hpp"
#include "core/gpu.hpp"
#include "core/portable.hpp"
#include "samebits/error.hpp"

#if SAMEBITS_HAS_CUDA
#include <cuda.h>

#include "core/cuda_check.hpp"
#endif

namespace samebits {
namespace {

struct Unmap {
  std::size_t bytes;
  void operator()(void* data) const {
    if (bytes > 0) munmap(data, bytes);
  }
};

#if SAMEBITS_HAS_CUDA
// Looked up at run time, so that the library loads on a machine without a driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  cuda_check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  return reinterpret_cast<Function*>(function);
}

struct Driver {
  decltype(cuGetErrorString)* error_text = driver_function<decltype(cuGetErrorString)>("cuGetErrorString");
  decltype(cuMemAddressReserve)* reserve =
      driver_function<decltype(cuMemAddressReserve)>("cuMemAddressReserve");
  decltype(cuMemAddressFree)* free = driver_function<decltype(cuMemAddressFree)>("cuMemAddressFree");
  decltype(cuMemCreate)* create = driver_function<decltype(cuMemCreate)>("cuMemCreate");
  decltype(cuMemRelease)* release = driver_function<decltype(cuMemRelease)>("cuMemRelease");
  decltype(cuMemMap)* map = driver_function<decltype(cuMemMap)>("cuMemMap");
  decltype(cuMemUnmap)* unmap = driver_function<decltype(cuMemUnmap)>("cuMemUnmap");
  decltype(cuMemSetAccess)* set_access = driver_function<decltype(cuMemSetAccess)>("cuMemSetAccess");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check(CUresult status, const char* doing, std::size_t bytes, Device device) {
  if (status == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  driver().error_text(status, &text);
  std::string message = fmt::format("{} {} bytes on {} failed: {}", doing, bytes, to_string(device), text);
  if (status == CUDA_ERROR_OUT_OF_MEMORY)
    message += fmt::format(", with {} of {} bytes free", obtainable_bytes(device), installed_bytes(device));
  throw DeviceError(message);
}

std::shared_ptr<void> reserve_addresses(std::size_t bytes, Device device) {
  const CurrentDevice current(device);
  CUdeviceptr start = 0;
  check(driver().reserve(&start, bytes, GrowingTensor::kGpuPageBytes, 0, 0), "reserving addresses for", bytes,
        device);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  return {reinterpret_cast<void*>(start), [start, bytes](void*) { driver().free(start, bytes); }};
}

std::shared_ptr<void> map_memory(void* place, std::size_t bytes, Device device) {
  const CurrentDevice current(device);
  const CUmemLocation location{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device.index};
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = location;
  CUmemGenericAllocationHandle handle = 0;
  check(driver().create(&handle, bytes, &properties, 0), "allocating", bytes, device);
  const auto start = reinterpret_cast<CUdeviceptr>(place);
  const CUresult mapped = driver().map(start, bytes, 0, handle, 0);
  driver().release(handle);  // The mapping keeps the memory.
  check(mapped, "mapping", bytes, device);
  std::shared_ptr<void> memory(place, [start, bytes](void*) { driver().unmap(start, bytes); });
  const CUmemAccessDesc access{location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(driver().set_access(start, bytes, &access, 1), "mapping", bytes, device);
  return memory;
}
#else
std::shared_ptr<void> reserve_addresses(std::size_t /*bytes*/, Device device) {
  throw DeviceError(why_unusable(device));
}

std::shared_ptr<void> map_memory(void* /*place*/, std::size_t /*bytes*/, Device device) {
  throw DeviceError(why_unusable(device));
}
#endif

std::size_t row_bytes_of(DType dtype, Dims shape) {
  shape[0] = 1;
  return shape.product() * size_of(dtype);
}

}  // namespace

GrowingTensor::GrowingTensor(DType dtype, const Dims& largest, Device device)
    : view_(TensorView::packed(nullptr, dtype, largest, device)), row_bytes_(row_bytes_of(dtype, largest)) {
  if (!device.is_cuda()) {
    view_.shape[0] = 0;
  } else if (view_.elements() > 0) {
    addresses_ = reserve_addresses(round_up(view_.span_bytes(), kGpuPageBytes), device);
    view_.data = addresses_.get();
  }
}

void GrowingTensor::resize(std::int64_t rows) {
  if (rows == rows_) return;
  view_.device.is_cuda() ? resize_on_gpu(rows) : resize_on_cpu(rows);
  rows_ = rows;
}

void GrowingTensor::resize_on_cpu(std::int64_t rows) {
  const std::size_t wanted = rows * row_bytes_;
  void* data = nullptr;
  if (wanted > 0) {
    data = addresses_ ? mremap(addresses_.get(), bytes(), wanted, MREMAP_MAYMOVE)
                      : mmap(nullptr, wanted, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
      throw Error(fmt::format("allocating {} bytes on cpu failed: out of memory", wanted));
    if (addresses_) std::get_deleter<Unmap>(addresses_)->bytes = 0;  // That mapping has become this one.
  }
  addresses_.reset(data, Unmap{wanted});
  view_.data = data;
  view_.shape[0] = rows;
}

void GrowingTensor::resize_on_gpu(std::int64_t rows) {
  if (rows > view_.shape[0]) throw Error(fmt::format("{} rows exceed the {} reserved", rows, view_.shape[0]));
  const std::size_t wanted = round_up(rows * row_bytes_, kGpuPageBytes);
  while (!mappings_.empty() && mappings_.back().first >= wanted) mappings_.pop_back();
  if (const std::size_t held = mappings_.empty() ? 0 : mappings_.back().end; wanted > held)
    mappings_.push_back(
        {map_memory(view_.as<std::byte>() + held, wanted - held, view_.device), held, wanted});
}

}  // namespace samebits
