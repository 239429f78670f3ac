// The embedding in float64, for ids in range.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace samebits::reference {

inline std::vector<double> embedding(const std::vector<std::int32_t>& ids, const std::vector<double>& table,
                                     std::size_t width) {
  std::vector<double> out;
  for (const std::int32_t id : ids) {
    for (std::size_t i = 0; i < width; ++i) out.push_back(table.at(id * width + i));
  }
  return out;
}

}  // namespace samebits::reference
