// The phases around the products. Each is cut into work items that one warpgroup can do alone.
#pragma once

#include "ops/gemm/exl3/kernels/hadamard.cuh"
#include "ops/moe/exl3/kernels/layer.hpp"
#include "ops/moe/kernels/combine.cuh"
#include "ops/rowwise/activation/kernels/activate.cuh"

namespace samebits::exl3_moe {

using moe::RoutePlace;
using moe::Warpgroup;

// Sixteen lanes take a run of one route's blocks.
struct RouteRun {
  static constexpr int kInItem = Warpgroup::kThreads / exl3::kBlockLanes;

  bool exists;  // Lanes past the end repeat the last run, for their warp's shuffles.
  int route;
  unsigned column;  // This lane's, in the first block.

  static __host__ __device__ int items(const Layer& layer, const Runs& runs) {
    return ceil_div(layer.call.routes() * runs.per_row.value, kInItem);
  }

  __device__ __forceinline__ RouteRun(const Layer& layer, const Runs& runs, const Warpgroup& warpgroup,
                                      int item) {
    const int wanted = item * kInItem + warpgroup.thread / exl3::kBlockLanes;
    const int index = min(wanted, layer.call.routes() * runs.per_row.value - 1);
    exists = index == wanted;
    route = runs.per_row.divide(index);
    column = (index - route * runs.per_row.value) * runs.blocks * exl3::kHadamardSize +
             warpgroup.thread % exl3::kBlockLanes * kVecSize;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_block(const Runs& runs, const Visit& visit) const {
#pragma unroll 1
    for (unsigned block = 0; block < runs.blocks; ++block) visit(column + block * exl3::kHadamardSize);
  }
};

__device__ __forceinline__ Vec8 load_floats(const float* source) {
  return widen(load_raw<true>(source, DType::f32, 0, 1), DType::f32);
}

__device__ __forceinline__ Vec8 hadamard(Vec8 totals) {
  exl3::start_hadamard(totals);
#pragma unroll
  for (int stride = 1; stride < exl3::kBlockLanes; stride *= 2) exl3::butterfly_across_lanes(totals, stride);
  return totals;
}

// What turns that into output.
struct OutputScaling {
  float unit;
  Vec8 scales;
  Vec8 bias;

  [[nodiscard]] __device__ __forceinline__ Vec8 of(Vec8 vec) const {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) vec[i] = fmaf(vec[i] * unit, scales[i], bias[i]);
    return vec;
  }
};

// One side of one of an expert's layers. A skipped route reads expert 0, and stores nothing. Gate's can stand
// for up's too.
template <int Projection, bool IsInput>
class Transform {
 public:
  __device__ __forceinline__ Transform(const Experts& experts, const RoutePlace& place,
                                       int projection = Projection) {
    constexpr bool kIsHidden = IsInput == (Projection != kDown);
    const std::int64_t expert = max(place.expert, 0);
    const std::int64_t index = expert * kProjections + projection;
    entry_ = experts.table[index];
    scales_ = kIsHidden ? experts.hidden_scales + index * experts.hidden
                        : experts.intermediate_scales + index * experts.intermediate;
    if (!IsInput && experts.bias != nullptr)
      bias_ = experts.bias + expert * (2 * experts.intermediate + experts.hidden) +
              projection * experts.intermediate;
  }

  [[nodiscard]] __device__ __forceinline__ int intermediate() const { return entry_.intermediate; }

  // A step of its own, so that a thread can start all of its loads before it waits for one.
  [[nodiscard]] __device__ __forceinline__ RawVec8 load_scales(unsigned column) const {
    return load_raw<true>(scales_ + column, DType::f16, 0, 1);
  }

  template <exl3::InputLayout Layout = exl3::InputLayout::sorted_rows>
  [[nodiscard]] __device__ __forceinline__ uint4 of_input(const Vec8& values, const RawVec8& suh) const {
    return exl3::transform_input<Layout>(values, widen(suh, DType::f16), input_unit());
  }
  [[nodiscard]] __device__ __forceinline__ float input_unit() const {
    return exl3::hadamard_scale(entry_.input_exponent);
  }

  [[nodiscard]] __device__ __forceinline__ Vec8 load_bias(unsigned column) const {
    return bias_ != nullptr ? load_floats(bias_ + column) : filled_vec(-0.0F);
  }
  [[nodiscard]] __device__ __forceinline__ OutputScaling scaling(const RawVec8& svh, const Vec8& bias) const {
    return {exl3::hadamard_scale(-entry_.input_exponent), widen(svh, DType::f16), bias};
  }
  [[nodiscard]] __device__ __forceinline__ Vec8 of_output(const Vec8& totals, const RawVec8& svh,
                                                          unsigned column) const {
    const Vec8 bias = load_bias(column);
    const Vec8 transformed = hadamard(totals);
    return scaling(svh, bias).of(transformed);
  }

 private:
  TableEntry entry_;
  const F16* scales_;
  const float* bias_ = nullptr;
};

// For the lane that loaded `column`.
__device__ __forceinline__ std::byte* input_place(const Product& product, const RoutePlace& place,
                                                  unsigned column) {
  const auto own = static_cast<unsigned>(
      exl3::input_place<exl3::InputLayout::sorted_rows>(0, threadIdx.x % 8 * kVecSize, 0));
  std::byte* row =
      product.input + std::int64_t{place.row} * kKBlockRowBytes + (own / kVecSize ^ place.rank % 8U) * 16;
  return row + column / exl3::kKBlockSize * product.k_block_bytes;
}

__device__ __forceinline__ void store_input(const Product& product, const RoutePlace& place, unsigned column,
                                            const uint4& transformed) {
  *reinterpret_cast<uint4*>(input_place(product, place, column)) = transformed;
}

// A row's totals over a depth of `depth`. MaySplit costs registers.
template <bool MaySplit>
__device__ __forceinline__ Vec8 load_totals(const Product& product, int row, unsigned column, int depth) {
  const float* source = product.sums + std::int64_t{row} * product.columns + column;
  Vec8 totals = load_floats(source);
  if (!MaySplit || !product.split) return totals;
  const int k_blocks = depth / exl3::kKBlockSize;
#pragma unroll
  for (int segment = 1; segment < exl3::kMaxSegments; ++segment) {
    // Loaded in any case, so that no load waits for the depth.
    const Vec8 sums = load_floats(source + segment * product.segment_size);
    const bool exists = segment * exl3::segment_k_blocks(k_blocks) < k_blocks;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) totals[i] = exists ? totals[i] + sums[i] : totals[i];
  }
  return totals;
}

__device__ __forceinline__ void transform_inputs(const Layer& layer, const RoutePlace* places,
                                                 const Warpgroup& warpgroup, int item) {
  const RouteRun run(layer, layer.input_runs, warpgroup, item);
  const RoutePlace place = places[run.route];
  const Transform<kGate, true> gate(layer.experts, place);
  const Transform<kUp, true> up(layer.experts, place);
  const int token = layer.call.slots.divide(run.route);
  run.for_each_block(layer.input_runs, [&](unsigned column) {
    const RawVec8 gate_suh = gate.load_scales(column);
    const RawVec8 up_suh = up.load_scales(column);
    const Vec8 x = widen(
        exl3::load_input({.rows = layer.call.x, .in_vecs = layer.x_in_vecs}, token, static_cast<int>(column)),
        layer.call.x.dtype);
    const uint4 for_gate = gate.of_input(x, gate_suh);
    const uint4 for_up = up.of_input(x, up_suh);
    if (!run.exists || place.expert < 0) return;
    store_input(layer.fc1, place, column, for_gate);
    store_input(layer.fc1, place, layer.experts.hidden + column, for_up);
  });
}

// From FC1's sums to FC2's input. await() returns once the sums are there.
template <bool MaySplit, class Await>
__device__ __forceinline__ void activate_routes(const Layer& layer, const Warpgroup& warpgroup, int item,
                                                const Await& await) {
  const Experts& experts = layer.experts;
  const RouteRun run(layer, layer.activation_runs, warpgroup, item);
  const RoutePlace place = layer.packing.places[run.route];
  const Transform<kGate, false> after_gate(experts, place);
  const Transform<kUp, false> after_up(experts, place);
  const Transform<kDown, true> before_down(experts, place);
  run.for_each_block(layer.activation_runs, [&](unsigned column) {
    const RawVec8 scales[] = {after_gate.load_scales(column), after_up.load_scales(column),
                              before_down.load_scales(column)};
    await();
    Vec8 gate = load_totals<MaySplit>(layer.fc1, place.row, column, experts.hidden);
    Vec8 up = load_totals<MaySplit>(layer.fc1, place.row, experts.intermediate + column, experts.hidden);
    gate = after_gate.of_output(gate, scales[kGate], column);
    up = after_up.of_output(up, scales[kUp], column);

    const bool live = place.expert >= 0 && column < before_down.intermediate();
    const auto capture = [&](const Matrix& target, unsigned at, const Vec8& vec) {
      if (target.data == nullptr || !run.exists) return;
      store_vec<false>(target.row<float>(run.route) + at, DType::f32, 0, kVecSize,
                       live ? vec : filled_vec(0));
    };
    capture(layer.call.fc1, column, gate);
    capture(layer.call.fc1, experts.intermediate + column, up);
    const Vec8 activated = activate(layer.call.activation, gate, up);
    capture(layer.call.activated, column, activated);
    const uint4 transformed = before_down.of_input(activated, scales[kDown]);
    if (live && run.exists) store_input(layer.fc2, place, column, transformed);
  });
}

__host__ __device__ inline int combine_items(const Layer& layer) {
  return layer.call.tokens() * layer.hidden_blocks.value;
}

// From FC2's sums to the output.
template <bool MaySplit, class Await>
__device__ __forceinline__ void combine_routes(const Layer& layer, moe::Combiner& combiner,
                                               const Warpgroup& warpgroup, int item, const Await& await) {
  const int token = layer.hidden_blocks.divide(item);
  const int first_column = (item - token * layer.hidden_blocks.value) * exl3::kHadamardSize;
  const auto fetch = [&](const RoutePlace& place, unsigned column) {
    const Transform<kDown, false> after_down(layer.experts, place);
    const RawVec8 svh = after_down.load_scales(column);
    await();
    return after_down.of_output(
        load_totals<MaySplit>(layer.fc2, place.row, column, after_down.intermediate()), svh, column);
  };
  combiner.combine(layer.call, layer.packing, warpgroup, token, first_column, fetch);
}

}  // namespace samebits::exl3_moe
