// The kernel of the ops of row_attention.hpp, on mma.sync. A block takes 16 of one row's heads through a run
// of whole segments. It either walks them all and writes the output, or leaves each segment's sums for
// merge_rows.
//
//   warps 4-7 each look up 16 keys of a tile, and copy or widen them --> stages --> warps 0-3 share the heads
//
// Shared memory and barriers are those of block.cuh. An op brings the Source of its TileProducer, which is
// made from the call, the list and the KV head.
#pragma once

#include <algorithm>
#include <bit>
#include <string_view>

#include "core/divisor.hpp"
#include "core/launch.cuh"
#include "core/workspace.hpp"
#include "ops/attention/kernels/merge.cuh"
#include "ops/attention/kernels/tile.cuh"
#include "ops/attention/row_attention.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::attention {

// Values of 512 are the start of their keys. A call's keys may be shorter than KeySize, and end in zeros.
template <class Half, int KeySize, int ValueSize>
struct RowShape : BlockShape<Half, 128, false> {
  static constexpr int kHeadSize = KeySize;
  static constexpr int kValueSize = ValueSize;
  static constexpr bool kKeysAreValues = ValueSize == 512;
  static constexpr int kHeadChunks = KeySize * 2 / kChunkBytes;
  static constexpr int kSliceColumns = ValueSize / RowShape::kSlices;
  static constexpr int kMaxStages = 2;
  static constexpr int kBlocksPerSm = kKeysAreValues ? 1 : 2;
};

template <class Half, int KeySize, int ValueSize>
struct Stage<RowShape<Half, KeySize, ValueSize>> {
  SwizzledHeads<kTileKeys, KeySize * 2 / kChunkBytes> k;
  SwizzledHeads<kTileKeys, ValueSize * 2 / kChunkBytes> v;
  std::uint64_t listed_keys;

  [[nodiscard]] __device__ auto& room_for_weights() { return k; }
};

template <class Half, int KeySize>
struct Stage<RowShape<Half, KeySize, 512>> {
  using Rows = SwizzledHeads<kTileKeys, KeySize * 2 / kChunkBytes>;

  union {
    Rows k;
    Rows v;
  };
  uint4 weights[kTileKeys / kStep][kWarpSize];
  std::uint64_t listed_keys;

  [[nodiscard]] __device__ auto& room_for_weights() { return weights; }
};

// For a whole warp.
__device__ __forceinline__ const std::byte* pointer_of_lane(const std::byte* own, int lane) {
  return std::bit_cast<const std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(own), lane));
}

// The sums of single segments, in the workspace. A level of -infinity marks one without keys.
struct RowPartials {
  RowPartials() = default;
  RowPartials(const RowQueries& queries, int most_segments, WorkspaceCursor& workspace)
      : segments(most_segments),
        levels_and_weights(workspace.take<float2>(std::int64_t{queries.rows} * queries.heads * segments)),
        values(workspace.take<float>(std::int64_t{queries.rows} * queries.heads * segments *
                                     queries.value_size)) {}

  int segments = 0;                      // Zero if the blocks walk.
  float2* levels_and_weights = nullptr;  // [rows, heads, segments]
  float* values = nullptr;               // [rows, heads, segments, value size]
};

// The grid is [rows x KV heads x bundles, pieces].
struct RowSchedule {
  RowSchedule(const RowQueries& queries, int numerics_version)
      : bundles(Divisor::of(ceil_div(queries.group, kWarpQueries))),
        kv_heads(Divisor::of(queries.heads / queries.group)),
        lists(queries.rows * kv_heads.value * bundles.value),
        numerics(numerics_version) {}

  Divisor bundles;
  Divisor kv_heads;
  int lists;
  int numerics;
  RowPartials partials;
  int stages = 0;
};

template <class Shape, class Source, class Call>
class RowBlock {
 public:
  __device__ RowBlock(const Call& call, const RowSchedule& schedule, BlockMemory<Shape>& memory)
      : call_(call), schedule_(schedule), memory_(memory) {
    const auto block = static_cast<int>(blockIdx.x);
    const int head_of_row = schedule.bundles.divide(block);
    row_ = call.queries.rows - 1 - schedule.kv_heads.divide(head_of_row);  // Later rows take longer.
    kv_head_ = schedule.kv_heads.remainder(head_of_row);
    first_head_ = kv_head_ * call.queries.group + schedule.bundles.remainder(block) * Shape::kQueries;
  }

  __device__ __forceinline__ void run() {
    const List list = call_.list_of(row_);
    const auto segments = static_cast<unsigned>(list.segments());
    const auto first = static_cast<int>(blockIdx.y * segments / gridDim.y);
    const auto end = static_cast<int>((blockIdx.y + 1) * segments / gridDim.y);
    if (Shape::only_loads()) return load(list, list.start(first), list.start(end));

    TileQueue<Shape> tiles(memory_, schedule_.stages);
    const TileMath<Shape> math(memory_, call_.queries.scale, schedule_.numerics);
    Sums<Shape> total;
    bool met_keys = false;
    for (int segment = first; segment < end; ++segment) {
      Sums<Shape> part;
      bool has_keys = false;
      for (int left = list.start(segment + 1) - list.start(segment); left > 0; left -= kTileKeys) {
        Stage<Shape>& stage = tiles.front();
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
    if (schedule_.partials.segments == 0) store_output(total, list, met_keys);
  }

 private:
  using List = typename Call::List;

  [[nodiscard]] __device__ int end_head() const { return (kv_head_ + 1) * call_.queries.group; }

  __device__ __forceinline__ void load(const List& list, int start, int end) const {
    if (start >= end) return;
    TileProducer<Shape, Source> producer(memory_, schedule_.stages, Source(call_, list, kv_head_), start, end,
                                         ptx::Eviction::normal);
    // Places past the last head repeat it. Their results are dropped.
#pragma unroll 1
    for (int i = coord_.thread; i < Shape::kQueries * Shape::kHeadChunks; i += Shape::kThreads) {
      const int query = i / Shape::kHeadChunks;
      const int chunk = i % Shape::kHeadChunks;
      const bool exists = chunk * kChunkBytes < call_.queries.key_size * 2;
      const std::byte* head = call_.queries.q.at(row_, min(first_head_ + query, end_head() - 1));
      ptx::copy_16_async(memory_.q.at(0, query, chunk), exists ? head + chunk * kChunkBytes : head,
                         exists ? kChunkBytes : 0);
    }
    producer.fill_all();
  }

  __device__ __forceinline__ void store_partial(const Sums<Shape>& part, int segment, bool has_keys) const {
    const RowPartials& partials = schedule_.partials;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int head = first_head_ + coord_.query(which);
      if (head >= end_head()) continue;
      const std::int64_t index =
          (std::int64_t{row_} * call_.queries.heads + head) * partials.segments + segment;
      if (coord_.column(0) == 0)
        partials.levels_and_weights[index] = {has_keys ? part.level[which] : -INFINITY,
                                              part.weight[2 * which]};
      float* values = partials.values + index * Shape::kValueSize;
#pragma unroll
      for (int piece = 0; piece < Sums<Shape>::kPieces; ++piece) {
        const float* sums = &part.value[piece][2 * which];
        *reinterpret_cast<float2*>(values + coord_.column(piece)) = {sums[0], sums[1]};
      }
    }
  }

  __device__ __forceinline__ void store_output(const Sums<Shape>& total, const List& list,
                                               bool has_keys) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int head = first_head_ + coord_.query(which);
      if (head >= end_head()) continue;
      const float factor =
          call_.output_factor(list, head, {has_keys, total.level[which], total.weight[2 * which]});
      std::byte* out = call_.queries.out.at(row_, head);
#pragma unroll
      for (int piece = 0; piece < Sums<Shape>::kPieces; ++piece) {
        const float low = normalise(total.value[piece][2 * which], factor);
        const float high = normalise(total.value[piece][2 * which + 1], factor);
        if (call_.queries.out_dtype == DType::f32) {
          reinterpret_cast<float2*>(out)[coord_.column(piece) / 2] = {low, high};
        } else {
          reinterpret_cast<std::uint32_t*>(out)[coord_.column(piece) / 2] =
              narrow_pair<typename Shape::Half>(low, high);
        }
      }
    }
  }

  const Call& call_;
  const RowSchedule& schedule_;
  BlockMemory<Shape>& memory_;
  ThreadCoord<Shape> coord_;
  int row_;
  int kv_head_;
  int first_head_;
};

template <class Shape, class Source, class Call>
__global__ void __launch_bounds__(Shape::kBlockThreads, Shape::kBlocksPerSm)
    attend_rows(const __grid_constant__ Call call, const __grid_constant__ RowSchedule schedule) {
  extern __shared__ __align__(128) std::byte attention_memory[];
  ptx::allow_next_kernel();
  auto& memory = *reinterpret_cast<BlockMemory<Shape>*>(attention_memory);
  init_ring(memory);
  __syncthreads();
  ptx::wait_for_prior_kernels();
  RowBlock<Shape, Source, Call>(call, schedule, memory).run();
}

// One block for each query.
template <class Call>
__global__ void __launch_bounds__(512 / kMergedColumns)
    merge_rows(const __grid_constant__ Call call, const RowPartials partials, const Divisor heads) {
  ptx::allow_next_kernel();
  const auto query = static_cast<int>(blockIdx.x);
  const std::int64_t first = std::int64_t{query} * partials.segments;
  const auto* columns =
      reinterpret_cast<const float2*>(partials.values + first * call.queries.value_size) + threadIdx.x;
  ptx::wait_for_prior_kernels();
  const typename Call::List list = call.list_of(heads.divide(query));
  const MergedSums total =
      merge_segments({partials.levels_and_weights + first, 1, columns, blockDim.x}, list.segments());
  const float factor = call.output_factor(
      list, heads.remainder(query), {__any_sync(kAllLanes, total.saw_keys) != 0, total.level, total.weight});
  store_merged(call.queries.out.at(heads.divide(query), heads.remainder(query)), call.queries.out_dtype,
               {normalise(total.values.x, factor), normalise(total.values.y, factor)});
}

inline constexpr std::string_view kWalk = "walk";
inline constexpr std::string_view kSplit = "split";

// To split, it shares the segments among as many blocks as there are SMs.
template <int KeySize, int ValueSize, template <class> class Source, class Call>
void launch_rows(const Call& call, int numerics, const Launch& launch) {
  const RowQueries& queries = call.queries;
  RowSchedule schedule(queries, numerics);
  int pieces = 1;
  if (launch.variant == kSplit) {
    WorkspaceCursor workspace(launch.workspace.data());
    schedule.partials = {queries, call.most_segments(), workspace};
    pieces = std::clamp(usable_sms(launch) / schedule.lists, 1, schedule.partials.segments);
  }
  const auto with_half = [&]<class Half>(Half) {
    using Shape = RowShape<Half, KeySize, ValueSize>;
    const Ring ring = ring_on<Shape, BlockMemory<Shape>>(current_gpu());
    schedule.stages = ring.stages;
    launch_kernel<attend_rows<Shape, Source<Shape>, Call>>(
        {dim3(schedule.lists, pieces), dim3(Shape::kBlockThreads), ring.shared_bytes}, launch.stream, call,
        schedule);
  };
  queries.dtype == DType::bf16 ? with_half(Bf16{}) : with_half(F16{});
  if (launch.variant != kSplit) return;
  launch_kernel<merge_rows<Call>>({dim3(queries.rows * queries.heads), dim3(ValueSize / kMergedColumns)},
                                  launch.stream, call, schedule.partials, Divisor::of(queries.heads));
}

template <class Call, class Op>
std::size_t split_workspace_bytes(const Op& op) {
  const Call call(op);
  WorkspaceCursor counter;
  const RowPartials unused(call.queries, call.most_segments(), counter);
  return counter.bytes();
}

// It splits only where that gives each list a second block, which also bounds the workspace.
template <class Call>
std::string_view choose_rows(const Call& call, Device gpu) {
  const bool has_room = RowSchedule(call.queries, kOrderSince).lists <= gpu_info(gpu.index).sm_count / 2;
  return has_room && call.most_segments() > 1 ? kSplit : kWalk;
}

}  // namespace samebits::attention
