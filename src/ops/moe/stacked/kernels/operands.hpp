// The kernels that make the left operands of a stacked layer's two products, with a row for each packed row.
#pragma once

#include "ops/gemm/problem.hpp"
#include "ops/moe/kernels/packing.hpp"

namespace samebits::moe {

// Rows in the weights' format, with room for whole blocks of 128 values.
struct PackedOperand {
  Matrix values;
  Matrix scale;  // For e4m3.
  bool ue8m0;
  int* claimed;  // The product's count of claimed tiles, which is set to zero.
};

// Copies or quantizes each token to the rows of its routes. It lets the next kernel start only once the
// packing has finished. In a decode step it also starts the first token's `weights` on their way to L2.
void launch_gather(const Call& call, const Packing& packing, const PackedOperand& target,
                   const gemm::Stack& weights, Stream stream);

// For a product that gathers: one row for each token, which zeros fill to whole blocks, and in `sources` each
// packed row's token. It lets the next kernel start as launch_gather() does.
void launch_token_rows(const Call& call, const Packing& packing, const PackedOperand& target, int* sources,
                       Stream stream);

// `gate` and `up` are f32, readable in whole aligned vectors. It also writes the captures of FC1 and of the
// activation.
void launch_activation(const Call& call, const Packing& packing, const Matrix& gate, const Matrix& up,
                       const PackedOperand& target, Stream stream);

}  // namespace samebits::moe
