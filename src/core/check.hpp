// Argument checks shared by the ops. Every message names the op and the argument.
#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <string_view>
#include <utility>

#include "core/refuse.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

inline constexpr std::array kFloatTypes{DType::f32, DType::bf16, DType::f16};
inline constexpr std::array kHalfTypes{DType::bf16, DType::f16};

// Kernels count rows and columns in 32 bits, with room to round up to a tile. Offsets are 64-bit.
inline constexpr std::int64_t kMaxExtent = std::int64_t{1} << 30;

// One tensor argument; each check returns it, so that they chain.
class Argument {
 public:
  Argument(std::string_view op, std::string_view name, const TensorView& view)
      : op_(op), name_(name), view_(view) {}

  const Argument& dtype(DType expected) const { return dtype(std::span(&expected, 1)); }
  const Argument& dtype(std::span<const DType> allowed) const;
  const Argument& rank(int expected) const;
  const Argument& shape(const Dims& expected) const;
  // as_matrix() will take it, and it has at most kMaxExtent rows and columns.
  const Argument& matrix() const;
  const Argument& packed() const;
  // Its start and every stride but the last are multiples of `bytes`.
  const Argument& aligned(std::size_t bytes) const;
  // It shares no element with `other`. Column ranges of one buffer count as apart.
  const Argument& apart_from(std::string_view other_name, const TensorView& other) const;

 private:
  [[noreturn]] void fail(std::string_view problem) const;

  std::string_view op_;
  std::string_view name_;
  const TensorView& view_;
};

class Checker {
 public:
  explicit Checker(std::string_view op) : op_(op) {}

  // Checks that the view is well formed, and on the same device as the tensors before it.
  Argument tensor(std::string_view name, const TensorView& view);
  [[nodiscard]] Device device() const { return device_; }

  template <class... Args>
  void require(bool condition, fmt::format_string<Args...> message, Args&&... args) const {
    if (!condition) refuse("{}: {}", op_, fmt::format(message, std::forward<Args>(args)...));
  }

 private:
  std::string_view op_;
  std::string_view first_name_;
  Device device_;
};

// `shape` with another size on its last axis.
inline Dims with_last(Dims shape, std::int64_t size) {
  shape[-1] = size;
  return shape;
}

}  // namespace samebits
