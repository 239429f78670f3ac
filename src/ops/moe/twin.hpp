// The CPU backend of every format's layer: its linear twin on each expert's rows, and the ordered sum.
#pragma once

#include <cstdint>
#include <functional>

#include "ops/moe/call.hpp"

namespace samebits::moe {

enum class Projection : std::uint8_t { gate, up, down };

struct TwinExperts {
  std::function<std::int64_t(int expert)> intermediate;
  // x has the call's dtype for gate and up, and is f32 for down. `out` is f32.
  std::function<void(int expert, Projection, const TensorView& x, const TensorView& out)> linear;
};

void run_twin(const Call& call, const TwinExperts& experts);

// What indexes the rows of FC2.
enum class RowsBy : std::uint8_t { route, id };

// The ordered sum alone, for one part of a call.
void combine_twin(const Call& call, const Matrix& fc2, RowsBy rows_by);

}  // namespace samebits::moe
