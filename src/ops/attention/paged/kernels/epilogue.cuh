// The gate and the quantizer of FusedAttention, for kernels that have whole heads.
#pragma once

#include "numerics/elementary.hpp"
#include "ops/attention/layout.hpp"
#include "ops/rowwise/quantize/kernels/quantize.cuh"

namespace samebits::attention {

// What is left out has null data.
struct Epilogue {
  Matrix gate;  // Its rows are the heads of the first row.
  std::int64_t gate_row_bytes = 0;
  QuantizedRows quantized{};

  [[nodiscard]] SAMEBITS_HD bool gates() const { return gate.data != nullptr; }
  [[nodiscard]] SAMEBITS_HD bool quantizes() const { return quantized.q.data != nullptr; }
  [[nodiscard]] SAMEBITS_HD bool exists() const { return gates() || quantizes(); }
  [[nodiscard]] __device__ __forceinline__ const std::byte* gate_of(int row, int head) const {
    return gate.row(head) + row * gate_row_bytes;
  }

  // For a whole warp, in which 16 lanes hold 128 columns of one head. A negative row stores nothing.
  __device__ __forceinline__ void finish(const Heads& out, DType dtype, int row, int head, int head_size,
                                         int column, const RawVec8& attended) const {
    const int width = row >= 0 ? head_size : 0;
    RawVec8 result[] = {attended};
    const auto store = [&] {
      if (column < width)
        *reinterpret_cast<uint4*>(out.at(row, head) + column * 2) = {result[0].words[0], result[0].words[1],
                                                                     result[0].words[2], result[0].words[3]};
    };
    if (quantizes()) store();
    if (gates()) {
      Vec8 values = widen(attended, dtype);
      const Vec8 factors = widen(load_raw<true>(gate_of(row, head), dtype, column, width), dtype);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) values[i] *= elementary::sigmoid(factors[i]);
      result[0] = narrowed(values, dtype);
    }
    if (!quantizes()) return store();
    GroupLane<kGroupVecs, true> lane;
    lane.place(quantized, row, head * head_size + column);
    lane.quantize(result, dtype);
  }
};

}  // namespace samebits::attention
