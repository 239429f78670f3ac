// The kernel of the ops of row_attention.hpp, on mma.sync. Each block takes one RowWork of 16 heads.
//
//   warps 4-7 each look up 16 keys of a tile, and copy or widen them --> stages --> warps 0-3 share the heads
//
// Shared memory and barriers are those of block.cuh. An op brings Sources, whose with_source()
// names the Source of its TileProducer. That is made from the RowWork.
#pragma once

#include "core/launch.cuh"
#include "ops/attention/kernels/row_keys.cuh"
#include "ops/attention/kernels/row_schedule.cuh"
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

template <class Shape, class Sources, class Call>
class RowBlock {
 public:
  __device__ RowBlock(const Call& call, const RowSchedule& schedule, BlockMemory<Shape>& memory)
      : call_(call),
        schedule_(schedule),
        memory_(memory),
        work_(call, schedule, static_cast<int>(blockIdx.x), blockIdx.y) {}

  __device__ __forceinline__ void run() {
    if (Shape::only_loads()) return load();

    TileQueue<Shape> tiles(memory_, schedule_.stages);
    const TileMath<Shape> math(memory_, call_.queries.scale, schedule_.numerics);
    Sums<Shape> total;
    bool met_keys = false;
    for (int segment = work_.first_segment; segment < work_.end_segment; ++segment) {
      Sums<Shape> part;
      bool has_keys = false;
      for (int left = work_.keys_in(segment); left > 0; left -= kTileKeys) {
        Stage<Shape>& stage = tiles.front();
        const std::uint64_t keys = stage.listed_keys;
        const auto own = static_cast<unsigned>(keys >> coord_.warp * Shape::kSliceKeys);
        keys != 0 ? math.add_listed(tiles, stage, own, !has_keys, part) : tiles.await_values();
        has_keys |= keys != 0;
        tiles.pop();
      }
      met_keys |= has_keys;
      if (schedule_.splits()) {
        work_.store_partial(schedule_.partials, segment, held(part, has_keys));
      } else {
        total.merge_in(part);
      }
    }
    if (!schedule_.splits()) work_.template store_output<typename Shape::Half>(held(total, met_keys));
  }

 private:
  [[nodiscard]] __device__ __forceinline__ HeldSums<Shape::kSliceColumns> held(const Sums<Shape>& sums,
                                                                               bool has_keys) const {
    return {coord_.query(0),
            coord_.column(0),
            {{has_keys, sums.level[0], sums.weight[0]}, {has_keys, sums.level[1], sums.weight[2]}},
            sums.value[0]};
  }

  __device__ __forceinline__ void load() const {
    const int start = work_.start();
    const int end = work_.end();
    if (start >= end) return;
    work_.template copy_queries<Shape::kHeadChunks>(memory_.q, Shape::kQueries);
    Sources::template with_source<Shape>(call_, [&]<class Source>(std::type_identity<Source>) {
      TileProducer<Shape, Source>(memory_, schedule_.stages, Source(work_), start, end, ptx::Eviction::normal)
          .fill_all();
    });
  }

  const Call& call_;
  const RowSchedule& schedule_;
  BlockMemory<Shape>& memory_;
  ThreadCoord<Shape> coord_;
  RowWork<Call> work_;
};

template <class Shape, class Sources, class Call>
__global__ void __launch_bounds__(Shape::kBlockThreads, Shape::kBlocksPerSm)
    attend_rows(const __grid_constant__ Call call, const __grid_constant__ RowSchedule schedule) {
  extern __shared__ __align__(128) std::byte attention_memory[];
  ptx::allow_next_kernel();
  auto& memory = *reinterpret_cast<BlockMemory<Shape>*>(attention_memory);
  init_ring(memory);
  __syncthreads();
  ptx::wait_for_prior_kernels();
  RowBlock<Shape, Sources, Call>(call, schedule, memory).run();
}

template <int KeySize, int ValueSize, class Sources, class Call>
void launch_rows(const Call& call, int numerics, const Launch& launch) {
  RowSchedule schedule(call.queries, kWarpQueries, numerics);
  if (launch.variant == kSplit)
    schedule.split(call, launch, RowShape<Bf16, KeySize, ValueSize>::kBlocksPerSm);
  const auto with_half = [&]<class Half>(Half) {
    using Shape = RowShape<Half, KeySize, ValueSize>;
    const Ring ring = ring_on<Shape, BlockMemory<Shape>>(current_gpu());
    schedule.stages = ring.stages;
    launch_kernel<attend_rows<Shape, Sources, Call>>(
        {dim3(schedule.lists, schedule.pieces.value), dim3(Shape::kBlockThreads), ring.shared_bytes},
        launch.stream, call, schedule);
  };
  call.queries.dtype == DType::bf16 ? with_half(Bf16{}) : with_half(F16{});
  if (schedule.splits()) launch_merge(call, schedule.partials, launch.stream);
}

}  // namespace samebits::attention
