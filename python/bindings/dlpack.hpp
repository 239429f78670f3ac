// Other libraries' tensors as views.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string_view>

#include "bindings.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// `name` is for messages.
DType dtype_of(std::string_view name, nb::dlpack::dtype type);
Device device_of(std::string_view name, int type, int index);

nb::dlpack::dtype dlpack_dtype(DType dtype);

// The structs of DLPack's C exchange API, whose layout is fixed for major version 1. nanobind lacks them.
struct ManagedTensor {
  std::uint32_t major, minor;
  void* context;
  void (*release)(ManagedTensor*);
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;
};

struct ExchangeApi {
  using SetError = void (*)(void* context, const char* kind, const char* message);

  std::uint32_t major, minor;
  const ExchangeApi* older;
  int (*allocate)(nb::dlpack::dltensor* prototype, ManagedTensor** out, void* context, SetError set_error);
  int (*share)(void* object, ManagedTensor** out);
  int (*adopt)(ManagedTensor* tensor, void** object);
  int (*borrow)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(int device_type, std::int32_t device_index, void** stream);
};

}  // namespace samebits
