#include "ops/attention/heads/op.hpp"
#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/rowwise/kernels/by_item.cuh"

namespace samebits::attention {
namespace {

// A warp takes a head. In FP8 it reads that twice: for the scale, and then for the codes.
struct HeadWriteRule {
  explicit HeadWriteRule(const HeadWrite& op)
      : call(op), rows(op.x.shape[0]), items(static_cast<int>(op.x.shape[1]) * kWarpLanes) {}

  __device__ void operator()(int row, int item) const {
    std::byte* target = call.target(row, item / kWarpLanes);
    if (target == nullptr) return;
    const std::byte* source = call.x.at(row, item / kWarpLanes);
    const int lane = item % kWarpLanes;
    const auto for_each_vec = [&](const auto& visit) {
      for (int vec = lane; vec < call.size / kVecSize; vec += kWarpLanes) visit(vec);
    };
    if (!call.is_fp8)
      return for_each_vec([&](int vec) {
        reinterpret_cast<uint4*>(target)[vec] = reinterpret_cast<const uint4*>(source)[vec];
      });

    const auto values = [&](int vec) {
      return widen(load_raw<true>(source, call.dtype, vec * kVecSize, call.size), call.dtype);
    };
    std::uint32_t largest = 0;
    for_each_vec([&](int vec) { largest = max(largest, largest_magnitude(values(vec))); });
    const float scale = fp8_cache_scale(largest_over_lanes(largest, kWarpLanes));
    for_each_vec(
        [&](int vec) { reinterpret_cast<uint2*>(target)[vec] = fp8_cache_codes(values(vec), scale); });
    if (lane == 0) *reinterpret_cast<Fp8HeadTail*>(target + call.size) = {scale, 0};
  }

  HeadWriteCall call;
  std::int64_t rows;
  int items;
};

}  // namespace

std::span<const Variant<RopeTail>> tail_variants() { return variant_by_item<RopeTail, TailRule>(); }
std::span<const Variant<RopeShards>> shards_variants() { return variant_by_item<RopeShards, ShardsRule>(); }
std::span<const Variant<HeadWrite>> head_write_variants() {
  return variant_by_item<HeadWrite, HeadWriteRule>();
}

}  // namespace samebits::attention
