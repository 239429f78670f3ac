// Taking parts of a result to the CPU, where the twin would need too long for all of it.
#pragma once

#include <cstdint>
#include <vector>

#include "samebits/tensor.hpp"

namespace samebits::bench {

// Up to `wanted` indices below `count`, spread from the first to the last.
std::vector<std::int64_t> sample_indices(std::int64_t count, std::int64_t wanted);

// Those rows of a matrix, on the CPU.
Tensor gather_rows(const TensorView& matrix, const std::vector<std::int64_t>& rows);

// For matrices on the CPU, of one shape and dtype.
bool same_bytes(const TensorView& left, const TensorView& right);

}  // namespace samebits::bench
