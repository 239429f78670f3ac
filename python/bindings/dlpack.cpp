#include "dlpack.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/refuse.hpp"

namespace samebits {
namespace {

// DLPack's type codes. Older releases of nanobind have no names for the 8-bit floats.
enum Code : std::uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kE4m3 = 10, kE8m0 = 14 };

constexpr auto kTypes = std::to_array<std::pair<Code, DType>>({{kBfloat, DType::bf16},
                                                               {kFloat, DType::f16},
                                                               {kFloat, DType::f32},
                                                               {kFloat, DType::f64},
                                                               {kE4m3, DType::e4m3},
                                                               {kE8m0, DType::e8m0},
                                                               {kUnsigned, DType::u8},
                                                               {kInt, DType::i16},
                                                               {kInt, DType::i32},
                                                               {kInt, DType::i64}});

}  // namespace

DType dtype_of(std::string_view name, nb::dlpack::dtype type) {
  for (const auto& [code, dtype] : kTypes) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  refuse("tensor {} has an unsupported dtype: DLPack's code {} with {} bits", name, type.code, type.bits);
}

Device device_of(std::string_view name, int type, int index) {
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  if (type == nb::device::cuda::value) return Device::cuda(index);
  refuse("tensor {} is neither on the CPU nor on a CUDA GPU", name);
}

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  const Code code = std::ranges::find(kTypes, dtype, &std::pair<Code, DType>::second)->first;
  return {.code = code, .bits = static_cast<std::uint8_t>(8 * size_of(dtype)), .lanes = 1};
}

}  // namespace samebits
