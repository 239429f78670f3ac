#include "core/cuda_check.hpp"
#include "families/add.hpp"

namespace samebits::contract {
namespace {

constexpr int kThreads = 256;

__global__ void add_rows(Addition addition) {
  for (std::int64_t column = threadIdx.x; column < addition.out.columns; column += kThreads) {
    addition.compute(blockIdx.x, column);
  }
}

}  // namespace

void add_on_gpu(const Addition& addition, Stream stream) {
  add_rows<<<static_cast<unsigned>(addition.out.rows), kThreads, 0, stream>>>(addition);
  cuda_check(cudaGetLastError(), "launching an addition");
}

}  // namespace samebits::contract
