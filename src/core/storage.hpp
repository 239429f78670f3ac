#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "core/portable.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

class GrowingTensor;

// Owns memory on one device, and hands it out as views.
class Storage {
 public:
  // Rows that start on such boundaries can be loaded by TMA, with no copy to a workspace.
  static constexpr std::int64_t kRowAlignment = 16;

  // A GPU's driver rounds each allocation up to whole pages. Where there are many, as for weights, that
  // adds up, so a `compact` storage lays them end to end. No work may be using it when it is freed.
  explicit Storage(Device device, bool compact = false) : device_(device), compact_(compact) {}

  static std::int64_t aligned_columns(DType dtype, std::int64_t columns) {
    return round_up(columns, kRowAlignment / size_of(dtype));
  }

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  TensorView packed(DType dtype, const Dims& shape);
  TensorView aligned_rows(DType dtype, const Dims& shape) {
    Dims padded = shape;
    padded[-1] = aligned_columns(dtype, shape[-1]);
    return packed(dtype, padded).slice(-1, 0, shape[-1]);
  }
  TensorView copy_of(const TensorView& source) {
    const TensorView target = packed(source.dtype, source.shape);
    copy(source, target);
    return target;
  }
  // For memory that something else has allocated on the device.
  void keep(std::shared_ptr<const void> owner, std::size_t bytes) {
    owners_.push_back(std::move(owner));
    bytes_ += bytes;
  }

 private:
  void* take_from_arena(std::size_t bytes);

  Device device_;
  bool compact_;
  std::shared_ptr<GrowingTensor> arena_;
  std::vector<std::shared_ptr<const void>> owners_;
  std::size_t bytes_ = 0;
};

}  // namespace samebits
