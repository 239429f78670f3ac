#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

// Where a case's operands lie in one block of memory, each between guard bytes.
class Layout {
 public:
  explicit Layout(const Case& shape);

  // Where the guard before an operand starts. The one after it ends where the next starts.
  [[nodiscard]] std::int64_t start_of(std::size_t operand) const { return starts_[operand]; }
  [[nodiscard]] std::int64_t bytes() const { return starts_.back(); }
  // Whether an operand spans more than 2^31 elements.
  [[nodiscard]] bool is_far() const;
  [[nodiscard]] Views views_at(std::byte* base, Device device) const;

 private:
  const Case& case_;
  std::vector<std::int64_t> starts_{0};
  std::vector<TensorView> views_;
};

}  // namespace samebits::contract
