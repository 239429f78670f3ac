// The phases around the products. Each is cut into shares that one team can do alone.
#pragma once

#include "ops/activation/order.hpp"
#include "ops/exl3/hadamard.cuh"
#include "ops/exl3_moe/layer.hpp"
#include "ops/moe/combine.cuh"

namespace samebits::exl3_moe {

using moe::RoutePlace;
using moe::Team;

// Sixteen lanes take a block of 128 columns of one route.
struct RouteBlock {
  static constexpr int kInShare = Team::kThreads / exl3::kBlockLanes;

  bool exists;  // Lanes past the end repeat the last block, for their warp's shuffles.
  int route;
  int column;

  static __host__ __device__ int shares(const Layer& layer, const Divisor& blocks) {
    return ceil_div(layer.call.routes() * blocks.value, kInShare);
  }

  __device__ __forceinline__ RouteBlock(const Layer& layer, const Divisor& blocks, const Team& team,
                                        int share) {
    const int wanted = share * kInShare + team.thread / exl3::kBlockLanes;
    const int index = min(wanted, layer.call.routes() * blocks.value - 1);
    exists = index == wanted;
    route = blocks.divide(index);
    column = (index - route * blocks.value) * exl3::kHadamardSize + team.thread % exl3::kBlockLanes * kOctet;
  }
};

// A skipped route reads expert 0, and stores nothing.
class Projection {
 public:
  __device__ __forceinline__ Projection(const Experts& experts, const RoutePlace& place, int projection)
      : experts_(experts), expert_(max(place.expert, 0)), projection_(projection) {}

  [[nodiscard]] __device__ __forceinline__ TableEntry entry() const { return experts_.table[index()]; }

  [[nodiscard]] __device__ __forceinline__ Octet input_scales(int column) const {
    return scales(projection_ != kDown, column);
  }

  [[nodiscard]] __device__ __forceinline__ uint4 transform_input(const RawOctet& raw, DType dtype,
                                                                 const Octet& scales) const {
    const exl3::Side side{.rows = {.dtype = dtype},
                          .hadamard_scale = exl3::hadamard_scale(entry().input_exponent)};
    return exl3::transform_input<exl3::InputLayout::sorted_rows>(side, raw, scales);
  }

  [[nodiscard]] __device__ __forceinline__ Octet transform_output(Octet totals, int column) const {
    const float unit = exl3::hadamard_scale(-entry().input_exponent);
    const Octet svh = scales(projection_ == kDown, column);
    Octet bias = filled_octet(-0.0F);
    if (experts_.bias != nullptr) {
      const float* row =
          experts_.bias + std::int64_t{expert_} * (2 * experts_.intermediate + experts_.hidden);
      bias = load_floats(row + projection_ * experts_.intermediate + column);
    }
    exl3::start_hadamard(totals);
#pragma unroll
    for (int stride = 1; stride < exl3::kBlockLanes; stride *= 2)
      exl3::butterfly_across_lanes(totals, stride);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) totals[i] = fmaf(totals[i] * unit, svh[i], bias[i]);
    return totals;
  }

  static __device__ __forceinline__ Octet load_floats(const float* source) {
    return widen(load_raw<true>(source, DType::f32, 0, 1), DType::f32);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int index() const { return expert_ * kProjections + projection_; }

  [[nodiscard]] __device__ __forceinline__ Octet scales(bool hidden_side, int column) const {
    const F16* row = hidden_side
                         ? experts_.hidden_scales + std::int64_t{index()} * experts_.hidden
                         : experts_.intermediate_scales + std::int64_t{index()} * experts_.intermediate;
    return exl3::load_scales({.scales = row}, column);
  }

  const Experts& experts_;
  int expert_;
  int projection_;
};

// For the lane that loaded `column`.
__device__ __forceinline__ void store_input(const Product& product, const RoutePlace& place, int column,
                                            const uint4& transformed) {
  const auto at = static_cast<unsigned>(exl3::input_place<exl3::InputLayout::sorted_rows>(0, column, 0));
  const unsigned piece = (at / kOctet ^ place.rank) % 8;
  std::byte* row =
      product.input + at / exl3::kSlabSize * product.slab_bytes + std::int64_t{place.row} * kSlabRowBytes;
  reinterpret_cast<uint4*>(row)[piece] = transformed;
}

// A row's totals over a depth of `depth`. MaySplit costs registers.
template <bool MaySplit>
__device__ __forceinline__ Octet load_totals(const Product& product, int row, int column, int depth) {
  const float* source = product.sums + std::int64_t{row} * product.columns + column;
  Octet totals = Projection::load_floats(source);
  if (!MaySplit || !product.split) return totals;
  const int slabs = depth / exl3::kSlabSize;
#pragma unroll
  for (int segment = 1; segment < exl3::kMaxSegments; ++segment) {
    // Loaded in any case, so that no load waits for the depth.
    const Octet sums = Projection::load_floats(source + segment * product.segment_size);
    const bool exists = segment * exl3::segment_slabs(slabs) < slabs;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) totals[i] = exists ? totals[i] + sums[i] : totals[i];
  }
  return totals;
}

__device__ __forceinline__ void transform_inputs(const Layer& layer, const RoutePlace* places,
                                                 const Team& team, int share) {
  const RouteBlock block(layer, layer.hidden_blocks, team, share);
  const RoutePlace place = places[block.route];
  const RawOctet x = exl3::load_input({.rows = layer.call.x, .in_octets = layer.x_in_octets},
                                      layer.call.slots.divide(block.route), block.column);
  const Projection gate(layer.experts, place, kGate);
  const Projection up(layer.experts, place, kUp);
  const uint4 for_gate = gate.transform_input(x, layer.call.x.dtype, gate.input_scales(block.column));
  const uint4 for_up = up.transform_input(x, layer.call.x.dtype, up.input_scales(block.column));
  if (!block.exists || place.expert < 0) return;
  store_input(layer.fc1, place, block.column, for_gate);
  store_input(layer.fc1, place, layer.experts.hidden + block.column, for_up);
}

// From FC1's sums to FC2's input.
template <bool MaySplit>
__device__ __forceinline__ void activate_routes(const Layer& layer, const Team& team, int share) {
  const Experts& experts = layer.experts;
  const RouteBlock block(layer, layer.intermediate_blocks, team, share);
  const RoutePlace place = layer.packing.places[block.route];
  const Projection down(experts, place, kDown);
  const Octet suh = down.input_scales(block.column);
  const bool live = place.expert >= 0 && block.column < down.entry().intermediate;
  Octet gate = load_totals<MaySplit>(layer.fc1, place.row, block.column, experts.hidden);
  Octet up = load_totals<MaySplit>(layer.fc1, place.row, experts.intermediate + block.column, experts.hidden);
  gate = Projection(experts, place, kGate).transform_output(gate, block.column);
  up = Projection(experts, place, kUp).transform_output(up, block.column);

  const auto capture = [&](const Matrix& target, int column, const Octet& octet) {
    if (target.data == nullptr || !block.exists) return;
    store_octet<false>(target.row(block.route), DType::f32, column, column + kOctet,
                       live ? octet : filled_octet(0));
  };
  capture(layer.call.fc1, block.column, gate);
  capture(layer.call.fc1, experts.intermediate + block.column, up);
  RawOctet activated;
#pragma unroll
  for (int i = 0; i < kOctet; ++i)
    activated.words[i] = __float_as_uint(activate(layer.call.activation, gate[i], up[i]));
  capture(layer.call.activated, block.column, widen(activated, DType::f32));
  const uint4 transformed = down.transform_input(activated, DType::f32, suh);
  if (live && block.exists) store_input(layer.fc2, place, block.column, transformed);
}

__host__ __device__ inline int combine_shares(const Layer& layer) {
  return layer.call.tokens() * layer.hidden_blocks.value;
}

// From FC2's sums to the output.
template <bool MaySplit>
__device__ __forceinline__ void combine_routes(const Layer& layer, moe::Combiner& combiner, const Team& team,
                                               int share) {
  const int token = layer.hidden_blocks.divide(share);
  const int first_column = (share - token * layer.hidden_blocks.value) * exl3::kHadamardSize;
  combiner.combine(
      layer.call, layer.packing, team, token, first_column, [&](const RoutePlace& place, int column) {
        const Projection down(layer.experts, place, kDown);
        return down.transform_output(
            load_totals<MaySplit>(layer.fc2, place.row, column, down.entry().intermediate), column);
      });
}

}  // namespace samebits::exl3_moe
