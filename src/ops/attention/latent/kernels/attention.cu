// Latent attention on mma.sync. A block takes 16 of one row's heads through a run of whole segments. It
// either walks them all and writes the output, or leaves each segment's sums for merge_latents.
//
//   warps 4-7 each look up 16 rows of a tile, and copy or widen them --> stages --> warps 0-3 share the heads
//
// Shared memory and barriers are those of attention/kernels/. A stage's keys are its values too.
#include <algorithm>
#include <array>
#include <bit>

#include "core/launch.cuh"
#include "core/workspace.hpp"
#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/kernels/merge.cuh"
#include "ops/attention/kernels/tile.cuh"
#include "ops/attention/latent/op.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::attention {

template <class Half>
struct LatentShape : BlockShape<Half, 256, false> {
  static constexpr int kHeadSize = kLatentRowSize;
  static constexpr int kHeadChunks = kHeadSize * 2 / kChunkBytes;
  static constexpr int kSliceColumns = kLatentSize / LatentShape::kSlices;
  static constexpr int kMaxStages = 2;
};

template <class Half>
struct Stage<LatentShape<Half>> {
  using Rows = SwizzledHeads<kTileKeys, LatentShape<Half>::kHeadChunks>;

  union {
    Rows k;
    Rows v;
  };
  uint4 weights[kTileKeys / kStep][kWarpSize];
  std::uint64_t listed_keys;

  [[nodiscard]] __device__ auto& room_for_weights() { return weights; }
};

}  // namespace samebits::attention

namespace samebits::latent {
namespace {

using attention::kChunkBytes;
using attention::kTileKeys;

// The sums of single segments, in the workspace. A level of -infinity marks one without keys.
struct Partials {
  Partials() = default;
  Partials(const Call& call, WorkspaceCursor& workspace)
      : segments(segment_count(call.longest())),
        levels_and_weights(workspace.take<float2>(std::int64_t{call.rows} * call.heads * segments)),
        values(workspace.take<float>(std::int64_t{call.rows} * call.heads * segments * kLatentSize)) {}

  int segments = 0;                      // Zero if the blocks walk.
  float2* levels_and_weights = nullptr;  // [rows, heads, segments]
  float* values = nullptr;               // [rows, heads, segments, 512]
};

// The grid is [rows x bundles, pieces].
struct Schedule {
  Divisor bundles;
  Partials partials;
  int stages = 0;
};

template <class Shape>
class RowLoader {
 public:
  static constexpr int kWarpKeys = Shape::kSliceKeys;
  static constexpr int kTiles = kWarpLanes / kWarpKeys;  // Each lane finds one slot.

  __device__ RowLoader(const Call& call, const List& list) : call_(call), list_(list) {}

  [[nodiscard]] __device__ bool widens() const { return call_.format != RowFormat::plain; }

  __device__ __forceinline__ void look_up(int tile_start) {
    slot_ = call_.slot_at(
        list_, tile_start + coord_.lane / kWarpKeys * kTileKeys + first_key() + coord_.lane % kWarpKeys);
  }

  // Holes become zeros.
  template <class Between>
  __device__ __forceinline__ void fetch(int /*tile_start*/, unsigned which, attention::Stage<Shape>& stage,
                                        ptx::Eviction eviction, const Between& between) const {
    const int slot =
        __shfl_sync(kAllLanes, slot_, static_cast<int>(which) * kWarpKeys + coord_.lane % kWarpKeys);
    const Keys keys{call_.cache.at(max(slot, 0)), __ballot_sync(kAllLanes, slot >= 0) & 0xFFFF};
    const auto copy = [&](int key, int chunk, std::size_t offset) {
      ptx::copy_16_async(stage.k.at(first_key(), key, chunk), keys.row(key) + offset,
                         keys.has(key) ? kChunkBytes : 0, eviction);
    };

    const int rotary_chunk = coord_.lane % kRotaryChunks;
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += kWarpLanes / kRotaryChunks) {
      copy(first + coord_.lane / kRotaryChunks, kLatentChunks + rotary_chunk,
           rotary_offset(call_.format) + std::size_t{kChunkBytes} * rotary_chunk);
    }
    if (widens()) {
      widen_latents(keys, stage);
    } else {
#pragma unroll
      for (int i = 0; i < kWarpKeys * kLaneChunks; ++i) {
        const int chunk = i % kLaneChunks * kWarpLanes + coord_.lane;
        copy(i / kLaneChunks, chunk, std::size_t{kChunkBytes} * chunk);
      }
    }
    if (coord_.lane == 0) reinterpret_cast<std::uint16_t*>(&stage.listed_keys)[coord_.warp] = keys.present;
    between();
  }

 private:
  static constexpr int kLatentChunks = kLatentSize * 2 / kChunkBytes;
  static constexpr int kRotaryChunks = Shape::kHeadChunks - kLatentChunks;
  static constexpr int kLaneChunks = kLatentChunks / kWarpLanes;

  // The warp's. Lane i knows where key i lies.
  struct Keys {
    const std::byte* own;
    unsigned present;

    [[nodiscard]] __device__ bool has(int key) const { return (present >> key & 1) != 0; }
    // For a whole warp.
    [[nodiscard]] __device__ const std::byte* row(int key) const {
      return std::bit_cast<const std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(own), key));
    }
  };

  [[nodiscard]] __device__ int first_key() const { return coord_.warp * kWarpKeys; }

  // A lane takes 16 values of each row. All loads start before the first is used.
  __device__ __forceinline__ void widen_latents(const Keys& keys, attention::Stage<Shape>& stage) const {
    const bool is_fp8 = call_.format == RowFormat::fp8;
    uint4 codes[kWarpKeys] = {};  // NVFP4 has its group's scale in z.
    float scales[kWarpKeys] = {};
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const std::byte* stored = keys.row(key);
      if (keys.has(key) && is_fp8) {
        const auto& row = *reinterpret_cast<const Fp8Row*>(stored);
        codes[key] = reinterpret_cast<const uint4*>(row.codes)[coord_.lane];
        scales[key] = row.scales[coord_.lane * kLaneChunks * kVecSize / Fp8Row::kGroup];
      } else if (keys.has(key)) {
        const auto& row = *reinterpret_cast<const Nvfp4Row*>(stored);
        const uint2 nibbles = reinterpret_cast<const uint2*>(row.codes)[coord_.lane];
        codes[key] = {nibbles.x, nibbles.y, row.scales[coord_.lane].bits, 0};
        scales[key] = row.token_scale;
      }
    }

#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const uint4 own = codes[key];
      const float scale = is_fp8 ? scales[key] : widen(E4m3{static_cast<std::uint8_t>(own.z)}) * scales[key];
      *stage.k.at(first_key(), key, 2 * coord_.lane) = attention::widen_fp8<typename Shape::Half>(
          is_fp8 ? uint2{own.x, own.y} : attention::e2m1_as_e4m3(own.x), scale);
      *stage.k.at(first_key(), key, 2 * coord_.lane + 1) = attention::widen_fp8<typename Shape::Half>(
          is_fp8 ? uint2{own.z, own.w} : attention::e2m1_as_e4m3(own.y), scale);
    }
  }

  const Call& call_;
  List list_;
  int slot_ = -1;
  attention::ThreadCoord<Shape> coord_;
};

template <class Shape>
class LatentBlock {
 public:
  __device__ LatentBlock(const Call& call, const Schedule& schedule, attention::BlockMemory<Shape>& memory)
      : call_(call),
        schedule_(schedule),
        memory_(memory),
        row_(call.rows - 1 -
             schedule.bundles.divide(static_cast<int>(blockIdx.x))),  // Later rows take longer.
        first_head_(schedule.bundles.remainder(static_cast<int>(blockIdx.x)) * Shape::kQueries) {}

  __device__ __forceinline__ void run() {
    const List list = call_.list_of(row_);
    const auto segments = static_cast<unsigned>(segment_count(max(list.length, 0)));
    const auto first = static_cast<int>(blockIdx.y * segments / gridDim.y);
    const int end =
        min(list.length, segment_start(static_cast<int>((blockIdx.y + 1) * segments / gridDim.y)));
    if (Shape::only_loads()) return load(list, segment_start(first), end);

    attention::TileQueue<Shape> tiles(memory_, schedule_.stages);
    const attention::TileMath<Shape> math(memory_, call_.scale, attention::kOrderSince);
    Sums total;
    bool met_keys = false;
    for (int segment = first; segment_start(segment) < end; ++segment) {
      const int segment_end = min(end, segment_start(segment + 1));
      Sums part;
      bool has_keys = false;
      for (int tile = segment_start(segment); tile < segment_end; tile += kTileKeys) {
        attention::Stage<Shape>& stage = tiles.front();
        const std::uint64_t keys = stage.listed_keys;
        const auto own = static_cast<unsigned>(keys >> coord_.warp * Shape::kSliceKeys);
        keys != 0 ? math.add_listed(tiles, stage, own, !has_keys, part) : tiles.await_values();
        has_keys |= keys != 0;
        tiles.pop();
      }
      met_keys |= has_keys;
      if (schedule_.partials.segments > 0) {
        store_partial(part, segment, has_keys);
      } else {
        total.merge_in(part);
      }
    }
    if (schedule_.partials.segments == 0) store_output(total, list.length, met_keys);
  }

 private:
  using Sums = attention::Sums<Shape>;

  __device__ __forceinline__ void load(const List& list, int start, int end) const {
    if (start >= end) return;
    attention::TileProducer<Shape, RowLoader<Shape>> producer(memory_, schedule_.stages, {call_, list}, start,
                                                              end, ptx::Eviction::normal);
    // Places past the last head repeat it. Their results are dropped.
#pragma unroll 1
    for (int i = coord_.thread; i < Shape::kQueries * Shape::kHeadChunks; i += Shape::kThreads) {
      const int query = i / Shape::kHeadChunks;
      const int chunk = i % Shape::kHeadChunks;
      ptx::copy_16_async(memory_.q.at(0, query, chunk),
                         call_.q.at(row_, min(first_head_ + query, call_.heads - 1)) + chunk * kChunkBytes,
                         kChunkBytes);
    }
    producer.fill_all();
  }

  __device__ __forceinline__ void store_partial(const Sums& part, int segment, bool has_keys) const {
    const Partials& partials = schedule_.partials;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int head = first_head_ + coord_.query(which);
      if (head >= call_.heads) continue;
      const std::int64_t index = (std::int64_t{row_} * call_.heads + head) * partials.segments + segment;
      if (coord_.column(0) == 0)
        partials.levels_and_weights[index] = {has_keys ? part.level[which] : -INFINITY,
                                              part.weight[2 * which]};
      float* values = partials.values + index * kLatentSize;
#pragma unroll
      for (int piece = 0; piece < Sums::kPieces; ++piece) {
        const float* sums = &part.value[piece][2 * which];
        *reinterpret_cast<float2*>(values + coord_.column(piece)) = {sums[0], sums[1]};
      }
    }
  }

  __device__ __forceinline__ void store_output(const Sums& total, int length, bool has_keys) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int head = first_head_ + coord_.query(which);
      if (head >= call_.heads) continue;
      const float factor = output_factor(length, has_keys, total.level[which], total.weight[2 * which]);
      std::byte* out = call_.out.at(row_, head);
#pragma unroll
      for (int piece = 0; piece < Sums::kPieces; ++piece) {
        const float low = attention::normalise(total.value[piece][2 * which], factor);
        const float high = attention::normalise(total.value[piece][2 * which + 1], factor);
        if (call_.out_dtype == DType::f32) {
          reinterpret_cast<float2*>(out)[coord_.column(piece) / 2] = {low, high};
        } else {
          reinterpret_cast<std::uint32_t*>(out)[coord_.column(piece) / 2] =
              narrow_pair<typename Shape::Half>(low, high);
        }
      }
    }
  }

  const Call& call_;
  const Schedule& schedule_;
  attention::BlockMemory<Shape>& memory_;
  attention::ThreadCoord<Shape> coord_;
  int row_;
  int first_head_;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kBlockThreads, 1)
    attend_to_latents(const __grid_constant__ Call call, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(128) std::byte attention_memory[];
  ptx::allow_next_kernel();
  auto& memory = *reinterpret_cast<attention::BlockMemory<Shape>*>(attention_memory);
  attention::init_ring(memory);
  __syncthreads();
  ptx::wait_for_prior_kernels();
  LatentBlock<Shape>(call, schedule, memory).run();
}

constexpr int kMergeThreads = kLatentSize / attention::kMergedColumns;

// One block for each query.
__global__ void __launch_bounds__(kMergeThreads)
    merge_latents(const __grid_constant__ Call call, const Partials partials, const Divisor heads) {
  ptx::allow_next_kernel();
  const auto query = static_cast<int>(blockIdx.x);
  const std::int64_t first = std::int64_t{query} * partials.segments;
  const auto* columns = reinterpret_cast<const float2*>(partials.values + first * kLatentSize) + threadIdx.x;
  ptx::wait_for_prior_kernels();

  const int length = call.length_of(heads.divide(query));
  const attention::MergedSums total = attention::merge_segments(
      {partials.levels_and_weights + first, 1, columns, kMergeThreads}, segment_count(max(length, 0)));
  const float factor =
      output_factor(length, __any_sync(kAllLanes, total.saw_keys) != 0, total.level, total.weight);
  attention::store_merged(
      call.out.at(heads.divide(query), heads.remainder(query)), call.out_dtype,
      {attention::normalise(total.values.x, factor), attention::normalise(total.values.y, factor)});
}

int bundles_of(const Call& call) { return ceil_div(call.heads, attention::kWarpQueries); }

void attend(const LatentAttention& op, const Partials& partials, int pieces, const Launch& launch) {
  const Call call(op);
  const auto with_half = [&]<class Half>(Half) {
    using Shape = attention::LatentShape<Half>;
    const attention::Ring ring = attention::ring_on<Shape, attention::BlockMemory<Shape>>(op.q.device);
    launch_kernel<attend_to_latents<Shape>>(
        {dim3(call.rows * bundles_of(call), pieces), dim3(Shape::kBlockThreads), ring.shared_bytes},
        launch.stream, call, Schedule{Divisor::of(bundles_of(call)), partials, ring.stages});
  };
  op.q.dtype == DType::bf16 ? with_half(Bf16{}) : with_half(F16{});
}

void walk(const LatentAttention& op, const Launch& launch) { attend(op, {}, 1, launch); }

// The segments are shared among as many blocks as are resident at once.
void split(const LatentAttention& op, const Launch& launch) {
  const Call call(op);
  WorkspaceCursor workspace(launch.workspace.data());
  const Partials partials(call, workspace);
  attend(op, partials, std::clamp(usable_sms(launch) / (call.rows * bundles_of(call)), 1, partials.segments),
         launch);
  launch_kernel<merge_latents>({dim3(call.rows * call.heads), dim3(kMergeThreads)}, launch.stream, call,
                               partials, Divisor::of(call.heads));
}

std::size_t split_workspace_bytes(const LatentAttention& op) {
  WorkspaceCursor counter;
  const Partials unused(Call(op), counter);
  return counter.bytes();
}

}  // namespace

std::span<const Variant<LatentAttention>> attention_variants() {
  static constexpr std::array<Variant<LatentAttention>, 2> kVariants{
      {{"walk", walk}, {"split", split, nullptr, split_workspace_bytes}}};
  return kVariants;
}

// It splits only where that gives each list a second block, which also bounds the workspace.
std::string_view choose_attention(const LatentAttention& op) {
  const Call call(op);
  const bool has_room = call.rows * bundles_of(call) <= gpu_info(op.q.device.index).sm_count / 2;
  return has_room && segment_count(call.longest()) > 1 ? "split" : "walk";
}

}  // namespace samebits::latent
