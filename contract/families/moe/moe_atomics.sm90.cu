#include "core/cuda_check.hpp"
#include "core/matrix.hpp"
#include "families/moe/moe_tokens.hpp"

namespace samebits::contract {
namespace {

constexpr int kThreads = 256;

__global__ void add_route(Matrix fc2, Matrix weights, Matrix out) {
  const unsigned token = blockIdx.x;
  const unsigned slot = blockIdx.y;
  const float weight = weights.row<float>(token)[slot * weights.columns / gridDim.y];
  for (std::int64_t column = threadIdx.x; column < out.columns; column += kThreads)
    atomicAdd(out.row<float>(token) + column, weight * fc2.row<float>(token * gridDim.y + slot)[column]);
}

}  // namespace

void add_by_atomics(const MoeTokens& tokens, const TensorView& fc2, Stream stream) {
  fill_bytes(tokens.out, 0, stream);
  add_route<<<dim3(fc2.shape[0], fc2.shape[1]), kThreads, 0, stream>>>(
      as_matrix(fc2), as_matrix(tokens.weights), as_matrix(tokens.out));
  cuda_check(cudaGetLastError(), "launching an atomic sum");
}

}  // namespace samebits::contract
