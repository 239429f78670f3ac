#include <algorithm>

#include "core/cuda_check.hpp"
#include "harness/region.hpp"

namespace samebits::contract {
namespace {

constexpr int kRegionsAtOnce = 32;
constexpr int kThreads = 256;

struct RegionList {
  Region regions[kRegionsAtOnce];
};

__global__ void visit_regions(const __grid_constant__ RegionList list, Difference* differences) {
  const Region region = list.regions[blockIdx.y];
  const Difference found =
      visit(region, differences == nullptr, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
  if (found.bytes == 0) return;
  atomicAdd(&differences[blockIdx.y].bytes, found.bytes);
  atomicMax(&differences[blockIdx.y].from_end, found.from_end);
}

}  // namespace

void visit_on_gpu(std::span<const Region> regions, Difference* differences, Stream stream) {
  constexpr std::int64_t kBytesForABlock = 8192;
  constexpr std::int64_t kMaxBlocks = 1024;
  for (std::size_t first = 0; first < regions.size(); first += kRegionsAtOnce) {
    const auto count = static_cast<unsigned>(std::min<std::size_t>(kRegionsAtOnce, regions.size() - first));
    RegionList list;
    std::int64_t largest = 1;
    for (unsigned i = 0; i < count; ++i) {
      list.regions[i] = regions[first + i];
      largest = std::max(largest, list.regions[i].rows * list.regions[i].width);
    }
    const auto blocks = static_cast<unsigned>(std::min(ceil_div(largest, kBytesForABlock), kMaxBlocks));
    visit_regions<<<dim3(blocks, count), kThreads, 0, stream>>>(
        list, differences == nullptr ? nullptr : differences + first);
    cuda_check(cudaGetLastError(), "launching the contract's comparison");
  }
}

}  // namespace samebits::contract
