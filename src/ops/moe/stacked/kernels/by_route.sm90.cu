// Fp8Moe and DenseMoe for a few tokens, in two launches. Nothing is packed: each block finds its own route,
// and quantizes its own row. A warp streams a band of 16 weight rows through a ring of its own, and four
// warps make up wgmma's 64 rows.
//
//   FC1: a route, 32 columns of I      warps 0, 1: gate    warps 2, 3: up      --> the activation, in f32
//   FC2: a token, 16 columns of H      warp s: down of slot s, against row s   --> the sum of the slots
//
// Shared memory: [each warpgroup's stages] [each warpgroup's rows] [each warp's scales] [Control].
// Barriers: a warp's stage is full after its one arrival and its bytes. Numbered barrier 1 publishes the
// rows, and 2 the results.
#include <algorithm>
#include <type_traits>

#include "core/launch.cuh"
#include "core/tensor_map.cuh"
#include "ops/gemm/problem.hpp"
#include "ops/moe/kernels/own_routes.cuh"
#include "ops/moe/order.hpp"
#include "ops/moe/stacked/kernels/by_route.hpp"
#include "ops/rowwise/activation/order.hpp"
#include "ops/rowwise/quantize/kernels/quantize.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/stage_ring.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma_unswizzled.cuh"

namespace samebits::moe {
namespace {

using gemm::kKBlockBytes;

constexpr int kBandRows = 16;
constexpr int kBands = ptx::kWgmmaRows / kBandRows;
constexpr int kFc1Columns = ptx::kWgmmaRows / 2;
constexpr int kMaxWarps = kMaxExpertsPerToken;
constexpr int kStageKBlocks = 2;
constexpr int kStageBytes = kStageKBlocks * ptx::kWgmmaRows * kKBlockBytes;
constexpr int kMaxStages = 8;

struct Control {
  ptx::Barrier full[kMaxWarps][kMaxStages];
  float results[kMaxWarps * kBandRows];
  float route_weights[kMaxWarps];
  bool live[kMaxWarps];
};

struct Weights {
  CUtensorMap map;
  gemm::Stack scale;
  gemm::Stack bias;
  int rows;
};

// How a block takes one product through shared memory.
struct Layout {
  int warps;
  int k_blocks;
  int steps;
  int stages;
  int rows_offset;
  int rows_bytes;  // Of a warpgroup.
  int scales_offset;
  int control_offset;

  // `rows` is how many a warpgroup multiplies.
  static Layout of(int warps, int rows, std::int64_t depth_bytes, int ring_bytes) {
    const int warpgroups = ceil_div(warps, kBands);
    Layout layout{.warps = warpgroups * kBands,
                  .k_blocks = static_cast<int>(ceil_div(depth_bytes, kKBlockBytes))};
    layout.steps = ceil_div(layout.k_blocks, kStageKBlocks);
    layout.stages =
        std::clamp(ring_bytes / (warpgroups * kStageBytes), 1, std::min(layout.steps, kMaxStages));
    layout.rows_offset = warpgroups * layout.stages * kStageBytes;
    layout.rows_bytes = rows * layout.padded_k_blocks() * kKBlockBytes;
    layout.scales_offset =
        layout.rows_offset + warpgroups * layout.rows_bytes + ptx::InterleavedRows<1>::kOverreadBytes;
    layout.control_offset = layout.scales_offset + layout.warps * 2 * layout.padded_k_blocks() * 4;
    return layout;
  }

  [[nodiscard]] SAMEBITS_HD int padded_k_blocks() const { return steps * kStageKBlocks; }
  [[nodiscard]] std::size_t bytes() const { return control_offset + sizeof(Control); }
};

struct Params {
  Weights weights[2];  // Gate and up, or down.
  Layout layout;
  Call call;
  router::Call routing;
  Matrix activated;  // By route, with zeros up to a multiple of kFc1Columns.
  bool ue8m0;
  Divisor row_vecs;  // With the padding.
  bool x_in_vecs;
  bool narrows = false;  // The results, to bf16.
};

// With one row, all warps share it. With four, warp s takes row s.
template <int Rows>
struct Memory {
  const Layout& layout;
  std::byte* start;

  [[nodiscard]] __device__ __forceinline__ std::byte* ring(int warp) const {
    return start + warp / kBands * layout.stages * kStageBytes;
  }
  [[nodiscard]] __device__ __forceinline__ ptx::InterleavedRows<Rows> rows(int warp) const {
    return {start + layout.rows_offset + warp / kBands * layout.rows_bytes};
  }
  [[nodiscard]] __device__ __forceinline__ float* weight_scales(int warp) const {
    return reinterpret_cast<float*>(start + layout.scales_offset) + 2 * warp * layout.padded_k_blocks();
  }
  [[nodiscard]] __device__ __forceinline__ float* row_scales(int warp) const {
    return weight_scales(Rows == 1 ? 0 : warp) + layout.padded_k_blocks();
  }
  [[nodiscard]] __device__ __forceinline__ Control& control() const {
    return *reinterpret_cast<Control*>(start + layout.control_offset);
  }
};

// Brings eight values of a row to the weights' format. In FP8, for a whole warp.
template <class Input, int Rows>
__device__ __forceinline__ void stage_vec(const Memory<Rows>& memory, int row, int column, const RawVec8& raw,
                                          DType dtype, bool ue8m0) {
  std::byte* target = memory.rows(row).at(row % Rows, column * static_cast<int>(sizeof(Input)));
  if constexpr (std::is_same_v<Input, E4m3>) {
    const float scale =
        fp8_scale(GroupLane<kGroupVecs, true>::largest_in_group(largest_magnitude({raw}, dtype)), ue8m0);
    store_quantized<true>(reinterpret_cast<E4m3*>(target), 0, kVecSize, widen(raw, dtype), scale,
                          1.0F / scale);
    if (column % kFp8Block == 0) memory.row_scales(row)[column / kFp8Block] = scale;
  } else {
    *reinterpret_cast<uint4*>(target) = narrow_vec<Input>(widen(raw, dtype));
  }
}

// Every thread of the block calls this once.
__device__ __forceinline__ void publish_rows() {
  ptx::wait_for_all_copies();
  ptx::publish_to_async_readers();
  ptx::meet_numbered(1, blockDim.x);
}

// One warp's part of a product. Its sums depend on its own weight rows alone, so it refills its part of a
// stage without asking the others.
template <class Input, int Rows>
class Band {
 public:
  __device__ __forceinline__ Band(const Params& p, const Memory<Rows>& memory, int warp)
      : p_(p), memory_(memory), warp_(warp) {
    if (warp < p.layout.warps && lane_ < p.layout.stages) control().full[warp][lane_].init(1);
    ptx::publish_barriers();
    __syncwarp();
  }

  // Without an expert, the warp only keeps the others company.
  __device__ __forceinline__ void start(const Weights& weights, int expert, int first_row) {
    weights_ = &weights;
    expert_ = expert;
    first_row_ = first_row;
    if (expert < 0) return;
#pragma unroll 1
    for (int step = 0; step < p_.layout.stages; ++step) fetch(step, step);
    if constexpr (kScaled) {
      const float* scales =
          weights.scale[expert].row<const float>(min(first_row, weights.rows - 1) / kFp8Block);
#pragma unroll 1
      for (int i = lane_; i < p_.layout.k_blocks; i += kWarpLanes)
        ptx::copy_word_async(memory_.weight_scales(warp_) + i, scales + i);
    }
    const Matrix bias = weights.bias[expert];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first_row + lane_ / 4 + 8 * i;
      if (weights.bias.first.data != nullptr && row < weights.rows)
        bias_[i] = load_float(bias.data, bias.dtype, row);
    }
  }

  // For all bands together, after publish_rows(). It leaves their results in Control, or -0 without an
  // expert.
  __device__ __forceinline__ void multiply() const {
    const bool loads = expert_ >= 0;
    ptx::Fragment<8> blocks[kStageKBlocks] = {};
    float2 sums{};
    ptx::Stage stage;
#pragma unroll 1
    for (int step = 0; step < p_.layout.steps; ++step, stage.advance(p_.layout.stages)) {
      if (loads) control().full[warp_][stage.index].wait(stage.lap);
      const auto weights = ptx::SwizzledRows::at(ring_ + stage.index * kStageBytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStageKBlocks; ++i) {
        ptx::wgmma_k_block<Input>(blocks[kScaled ? i : 0], weights.skip_rows(i * ptx::kWgmmaRows),
                                  memory_.rows(warp_), (step * kStageKBlocks + i) * kKBlockBytes,
                                  !kScaled && step + i > 0);
      }
      ptx::wgmma_commit();
      const float2 a = reinterpret_cast<const float2*>(memory_.row_scales(warp_))[step];
      const float2 b = reinterpret_cast<const float2*>(memory_.weight_scales(warp_))[step];
      ptx::wgmma_wait<0>();
      for (ptx::Fragment<8>& block : blocks) block.pin();
      if (loads && step + p_.layout.stages < p_.layout.steps) fetch(step + p_.layout.stages, stage.index);
      if constexpr (kScaled) {
        static_assert(kStageKBlocks == 2, "a stage's scales are a float2");
        const auto add = [&](float scale, float2 own) {
          sums = {fmaf(scale, own.x, sums.x), fmaf(scale, own.y, sums.y)};
        };
        add(a.x * b.x, own_sums(blocks[0]));
        if (step * kStageKBlocks + 1 < p_.layout.k_blocks) add(a.y * b.y, own_sums(blocks[1]));
      }
    }
    if constexpr (!kScaled) sums = own_sums(blocks[0]);
    sums = expert_ >= 0 ? float2{sums.x + bias_[0], sums.y + bias_[1]} : float2{-0.0F, -0.0F};
    if (kScaled && p_.narrows) sums = {widen(narrow<Bf16>(sums.x)), widen(narrow<Bf16>(sums.y))};
    if (lane_ % 4 == own_row() / 2) {
      control().results[warp_ * kBandRows + lane_ / 4] = sums.x;
      control().results[warp_ * kBandRows + lane_ / 4 + 8] = sums.y;
    }
    ptx::meet_numbered(2, p_.layout.warps * kWarpLanes);
  }

 private:
  static constexpr bool kScaled = std::is_same_v<Input, E4m3>;

  [[nodiscard]] __device__ __forceinline__ int own_row() const { return warp_ % Rows; }
  [[nodiscard]] __device__ __forceinline__ float2 own_sums(const ptx::Fragment<8>& block) const {
    return own_row() % 2 == 0 ? float2{block.values[0], block.values[2]}
                              : float2{block.values[1], block.values[3]};
  }
  [[nodiscard]] __device__ __forceinline__ Control& control() const { return memory_.control(); }

  // The copy engine reads zeros past K and past the last row.
  __device__ __forceinline__ void fetch(int step, int stage) const {
    if (ptx::elect_one()) {
      ptx::Barrier& full = control().full[warp_][stage];
#pragma unroll
      for (int i = 0; i < kStageKBlocks; ++i) {
        ptx::load_box(
            ring_ + stage * kStageBytes + (i * ptx::kWgmmaRows + warp_ % kBands * kBandRows) * kKBlockBytes,
            weights_->map, {(step * kStageKBlocks + i) * kKBlockBytes, first_row_, expert_}, full,
            ptx::Eviction::first);
      }
      full.arrive_expecting(kStageBytes / kBands);
    }
    __syncwarp();
  }

  const Params& p_;
  const Memory<Rows>& memory_;
  int warp_;
  int lane_ = static_cast<int>(threadIdx.x % kWarpLanes);
  std::byte* ring_ = memory_.ring(warp_);
  const Weights* weights_ = nullptr;
  int expert_ = -1;
  int first_row_ = 0;
  float bias_[2] = {-0.0F, -0.0F};  // Adding -0 changes nothing, not even a zero's sign.
};

__device__ __forceinline__ int own_warp() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpLanes), 0);
}

__device__ __forceinline__ void capture(const Matrix& rows, int route, int column, float value) {
  if (rows.data != nullptr) rows.row<float>(route)[column] = narrow<float>(value);
}

// Its second warpgroup only stages the row.
template <class Input>
__global__ void __launch_bounds__(2 * ptx::kWarpgroupThreads, 5)
    fc1_by_route(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const Memory<1> memory{p.layout, ptx::computed_once(shared_memory)};
  const Call& call = p.call;
  const int warp = own_warp();
  const auto route = static_cast<int>(blockIdx.y);
  const int token = call.slots.divide(route);
  const int first_column = static_cast<int>(blockIdx.x) * kFc1Columns;
  const Weights& weights = p.weights[warp / 2 % 2];
  if (ptx::elect_one()) ptx::prefetch_tensor_map(weights.map);
  Band<Input, 1> band(p, memory, warp);

  if (warp >= kBands) {
    ptx::wait_for_prior_kernels();
    const std::byte* x = call.x.row(token);
    const auto width = static_cast<int>(call.x.columns);
    const auto load = [&](int vec) {
      return p.x_in_vecs ? load_raw<true>(x, call.x.dtype, vec * kVecSize, width)
                         : load_raw<false>(x, call.x.dtype, vec * kVecSize, width);
    };
    int vec = static_cast<int>(threadIdx.x) - ptx::kWarpgroupThreads;
#pragma unroll 1
    for (RawVec8 next = load(vec); vec < p.row_vecs.value; vec += ptx::kWarpgroupThreads) {
      const RawVec8 raw = next;
      next = load(vec + ptx::kWarpgroupThreads);
      stage_vec<Input>(memory, 0, vec * kVecSize, raw, call.x.dtype, p.ue8m0);
    }
    return publish_rows();
  }
  const int expert =
      __shfl_sync(kAllLanes, expert_after_wait(call, p.routing, token), call.slots.remainder(route));
  band.start(weights, expert, first_column + warp % 2 * kBandRows);
  publish_rows();
  ptx::allow_next_kernel();
  band.multiply();
  if (warp > 0) return;

  const int column = first_column + static_cast<int>(threadIdx.x);
  const bool live = expert >= 0 && column < weights.rows;
  const float gate = live ? memory.control().results[threadIdx.x] : 0.0F;
  const float up = live ? memory.control().results[kFc1Columns + threadIdx.x] : 0.0F;
  const float activated = live ? activate(call.activation, gate, up) : 0.0F;
  p.activated.row<float>(route)[column] = activated;
  if (column >= weights.rows) return;
  capture(call.fc1, route, column, gate);
  capture(call.fc1, route, weights.rows + column, up);
  capture(call.activated, route, column, activated);
}

// It starts only once FC1 has waited, so all that came before FC1 may be read at once. It has further warps,
// so that a thread seldom stages a second vector.
template <class Input>
__global__ void __maxnreg__(48) fc2_by_route(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const Memory<kBands> memory{p.layout, ptx::computed_once(shared_memory)};
  Control& control = memory.control();
  const Call& call = p.call;
  const int warp = own_warp();
  const int slots = call.slots.value;
  const auto token = static_cast<int>(blockIdx.y);
  const int first_column = static_cast<int>(blockIdx.x) * kBandRows;
  const int column = first_column + static_cast<int>(threadIdx.x);
  const bool stores = threadIdx.x < kBandRows && column < call.out.columns;
  ptx::allow_next_kernel();
  Band<Input, kBands> band(p, memory, warp);
  if (warp < slots) {
    if (ptx::elect_one()) ptx::prefetch_tensor_map(p.weights[0].map);
    band.start(p.weights[0], __shfl_sync(kAllLanes, own_route(call, p.routing, token).expert, warp),
               first_column);
  }
  if (threadIdx.x >= blockDim.x - kWarpLanes) {
    // Adding +0 times -0 changes nothing, not even a zero's sign.
    const OwnRoute own = own_route(call, p.routing, token, blockIdx.x == 0);
    const auto slot = static_cast<int>(threadIdx.x % kWarpLanes);
    if (slot < kMaxWarps) {
      control.live[slot] = slot < slots && own.expert >= 0;
      control.route_weights[slot] = control.live[slot] ? own.weight : 0.0F;
    }
  }
  const bool has_shared = call.shared.data != nullptr && stores;
  const float shared = has_shared ? load_float(call.shared.row(token), call.shared.dtype, column) : 0.0F;
  const float shared_factor = has_shared ? shared_weight(call, shared_gate_of(call, token)) : 0.0F;
  std::byte* out = ptx::hoisted(call.out.row(token));

  ptx::wait_for_prior_kernels();

#pragma unroll 1
  for (auto vec = static_cast<int>(threadIdx.x); vec < slots * p.row_vecs.value;
       vec += static_cast<int>(blockDim.x)) {
    const int slot = p.row_vecs.divide(vec);
    const int at = p.row_vecs.remainder(vec) * kVecSize;
    const RawVec8 raw = load_raw<true>(p.activated.row(token * slots + slot), DType::f32, at,
                                       static_cast<int>(p.activated.columns));
    stage_vec<Input>(memory, slot, at, raw, DType::f32, p.ue8m0);
  }
  publish_rows();
  if (warp >= p.layout.warps) return;
  band.multiply();
  if (!stores) return;

  float sum = 0;
#pragma unroll 2
  for (int first = 0; first < slots; first += kBands) {
#pragma unroll
    for (int slot = first; slot < first + kBands; ++slot)
      sum = fmaf(control.route_weights[slot], control.results[slot * kBandRows + threadIdx.x], sum);
  }
  store_float(out, call.out.dtype, column, has_shared ? fmaf(shared_factor, shared, sum) : sum);
#pragma unroll 1
  for (int slot = 0; slot < slots && call.fc2.data != nullptr; ++slot) {
    const float value = control.results[slot * kBandRows + threadIdx.x];
    capture(call.fc2, token * slots + slot, column, control.live[slot] ? value : 0.0F);
  }
}

// The rings of two blocks of FC1 and of one of FC2 share an SM.
Layout fc1_layout(const StackedLayer& layer) {
  return Layout::of(kBands, 1, layer.sizes().hidden * static_cast<std::int64_t>(size_of(layer.format())),
                    2 * kStageBytes);
}

Layout fc2_layout(const StackedLayer& layer) {
  return Layout::of(static_cast<int>(layer.tokens.ids.shape[1]), kBands,
                    layer.sizes().intermediate * static_cast<std::int64_t>(size_of(layer.format())),
                    6 * kStageBytes);
}

Weights weights_of(const StackedWeights& weights) {
  const gemm::Stack stack = gemm::as_stack(weights.weight);
  const auto if_given = [](const std::optional<TensorView>& view) {
    return view ? gemm::as_stack(*view) : gemm::Stack{};
  };
  BoxLayout boxes = boxes_of(stack.first, kBandRows, kKBlockBytes);
  boxes.sizes[2] = weights.weight.shape[0];
  if (boxes.sizes[2] > 1) boxes.strides[1] = stack.stride_bytes;
  return {make_tensor_map(boxes), if_given(weights.scale), if_given(weights.bias),
          static_cast<int>(stack.first.rows)};
}

template <class Input>
void launch_both(const StackedLayer& layer, const router::Call& routing, const Launch& launch) {
  const Sizes sizes = layer.sizes();
  Call call = call_of(layer.tokens, sizes);
  const auto tokens = static_cast<unsigned>(call.tokens());
  const std::int64_t padded = round_up(sizes.intermediate, kFc1Columns);
  Params p{.weights = {weights_of(layer.gate), weights_of(layer.up)},
           .layout = fc1_layout(layer),
           .call = call,
           .routing = routing,
           .activated = {launch.workspace.data(), tokens * call.slots.value, padded, padded * 4},
           .ue8m0 = layer.ue8m0};
  const auto vecs_of = [](const Layout& layout) {
    return Divisor::of(layout.padded_k_blocks() * kKBlockBytes / static_cast<int>(sizeof(Input) * kVecSize));
  };
  p.row_vecs = vecs_of(p.layout);
  p.x_in_vecs = whole_aligned_vecs(sizes.hidden, call.x);
  launch_kernel<fc1_by_route<Input>>(
      {dim3(padded / kFc1Columns, p.activated.rows), 2 * ptx::kWarpgroupThreads, p.layout.bytes()},
      launch.stream, p);

  const dim3 blocks(ceil_div(sizes.hidden, kBandRows), tokens);
  p.weights[0] = weights_of(layer.down);
  p.narrows = layer.route_dtype(launch.numerics) != DType::f32;
  p.layout = fc2_layout(layer);
  p.row_vecs = vecs_of(p.layout);
  // More would not fit in an SM beside two blocks of FC1.
  constexpr int kMostWarps = 24;
  const int warps =
      std::clamp(ceil_div(call.slots.value * p.row_vecs.value, kWarpLanes), p.layout.warps, kMostWarps);
  launch_kernel<fc2_by_route<Input>>({blocks, static_cast<unsigned>(warps * kWarpLanes), p.layout.bytes()},
                                     launch.stream, p);
}

}  // namespace

bool fits_by_route(const StackedLayer& layer) {
  return call_of(layer.tokens, layer.sizes()).is_few_tokens() &&
         std::max(fc1_layout(layer).bytes(), fc2_layout(layer).bytes()) <= kMaxSharedBytes;
}

void launch_by_route(const StackedLayer& layer, const router::Call& routing, const Launch& launch) {
  if (layer.format() == DType::e4m3) return launch_both<E4m3>(layer, routing, launch);
  layer.format() == DType::bf16 ? launch_both<Bf16>(layer, routing, launch)
                                : launch_both<F16>(layer, routing, launch);
}

}  // namespace samebits::moe
