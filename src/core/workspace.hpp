#pragma once

#include <cstddef>
#include <cstdint>

#include "core/gpu.hpp"
#include "core/portable.hpp"

namespace samebits {

// Cuts a workspace into aligned buffers. Without memory it only counts, so one function can size and lay it
// out.
class WorkspaceCursor {
 public:
  explicit WorkspaceCursor(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(std::int64_t count) {
    T* start = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + bytes_);
    bytes_ += round_up(count * sizeof(T), kAllocationAlignment);
    return start;
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  std::size_t bytes_ = 0;
};

}  // namespace samebits
