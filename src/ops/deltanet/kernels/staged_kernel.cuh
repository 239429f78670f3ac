// The delta rule for long requests. Block (x, y, z) takes 16 columns of `Heads` value heads that share their
// keys, through all of request z. Four math warps, one for each scheduler, do only what the next quad waits
// for, and the queries' products in the shadow of the shuffles.
//
//   math warps    chunk 0   | chunk 1           | chunk 2
//   helpers       load 0, 1 | finish 0, load 2  | finish 1, load 3
//
// Shared memory: two chunks, each [queries and keys] [targets and gates] [the math's results] [`landed`].
// Barriers: `landed` ends with a chunk's copies. All threads meet at kChunkComputed, drawn as a bar, and the
// helpers at kChunkWritten before they refill a chunk.
#pragma once

#include "core/launch.cuh"
#include "ops/deltanet/kernels/staging.cuh"
#include "ops/deltanet/op.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::deltanet {

inline constexpr int kMathThreads = kSliceColumns * kColumnLanes;
inline constexpr int kMathWarps = kMathThreads / kWarpLanes;
inline constexpr int kBuffers = 2;

// Without `Bulk`, every helper copies a share of each chunk, and chunks fit any GPU's shared memory.
template <int Heads, bool Bulk, bool ByChannel = false>
struct StagedShape {
  static_assert(Heads == 1 || !ByChannel, "heads with decays by channel share no keys");
  static constexpr bool kByChannel = ByChannel;
  static constexpr int kHeads = Heads;
  static constexpr bool kBulk = Bulk;
  static constexpr int kChunkQuads = Bulk ? 8 : 4;
  static constexpr int kHelperThreads = kChunkQuads * kSliceColumns;
  static constexpr int kThreads = kMathThreads + kHelperThreads;
};

// Numbered barriers.
inline constexpr int kChunkComputed = 1;
inline constexpr int kChunkWritten = 2;

template <class Shape, bool = Shape::kByChannel>
struct ChunkChannels {};
template <class Shape>
struct ChunkChannels<Shape, true> {
  ChannelHeads channels[Shape::kChunkQuads];
};

template <class Shape>
struct Chunk : ChunkChannels<Shape> {
  QuadHeads heads[Shape::kChunkQuads];
  QuadSlice slices[Shape::kHeads][Shape::kChunkQuads];
  // Each math lane's part of the queries' sums. The padding spreads the helpers over the banks.
  Four parts[Shape::kChunkQuads][Shape::kHeads][kMathWarps][kWarpLanes + kWarpColumns];
  Four changes[Shape::kChunkQuads][Shape::kHeads][kSliceColumns];
  ptx::Barrier landed;
};

__device__ __forceinline__ Four plus(Four a, Four b) {
#pragma unroll
  for (int token = 0; token < kQuad; ++token) a.of[token] += b.of[token];
  return a;
}

// A block's share of a live request.
template <class Shape>
struct Task {
  Request request;
  int first_head;
  int slice;

  [[nodiscard]] __device__ int quads() const {
    return ceil_div(request.end(), kQuad) - request.stored_before / kQuad;
  }
  [[nodiscard]] __device__ int chunks() const { return ceil_div(quads(), Shape::kChunkQuads); }
  [[nodiscard]] __device__ int quads_in(int chunk) const {
    return min(quads() - chunk * Shape::kChunkQuads, Shape::kChunkQuads);
  }
  [[nodiscard]] __device__ int start_of(int chunk, int quad) const {
    return request.stored_before + (chunk * Shape::kChunkQuads + quad) * kQuad;
  }
};

template <class Shape>
class MathLane {
 public:
  __device__ __forceinline__ MathLane(const NetCall& call, const Task<Shape>& task)
      : call_(call), task_(task) {
#pragma unroll
    for (int h = 0; h < Shape::kHeads; ++h) {
      fragments_[h] = settled_fragment(call, task.request, task.first_head + h, head_column());
      // Frees the values from the registers of the wide loads, to which each turn would else move them back.
#pragma unroll
      for (float& value : fragments_[h].values) value = narrow<float>(value);
      // With keys of zero, these leave even the sign of a zero as it is.
      changes_[h] = {-0.0F, -0.0F, -0.0F, -0.0F};
      scales_[h] = 1;
    }
#pragma unroll
    for (float& decay : decays_.values) decay = 1;
  }

  __device__ __forceinline__ void take_chunk(Chunk<Shape>& chunk, int index) {
    const int quads = task_.quads_in(index);
    const int until_stored = (task_.request.stored_after - task_.start_of(index, 0)) / kQuad;
#pragma unroll 1
    for (int quad = 0; quad < quads;) {
      const int end = until_stored > quad ? min(until_stored, quads) : quads;
#pragma unroll 1
      for (; quad < end; ++quad) take_quad(chunk, quad);
      if (end == until_stored) store();
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int head_column() const {
    return task_.slice * kSliceColumns + column_;
  }

  __device__ __forceinline__ void decay(Fragment& fragment, int head) const {
    Shape::kByChannel ? fragment.multiply(decays_) : fragment.multiply(scales_[head]);
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int h = 0; h < Shape::kHeads; ++h) {
      Fragment fragment = fragments_[h];
#pragma unroll
      for (int token = 0; token < kQuad; ++token) fragment.add(keys_[token], changes_[h].of[token]);
      decay(fragment, h);
      fragment.store(stored_fragment(call_, task_.request.slot, task_.first_head + h, head_column()));
    }
  }

  // A turn starts by applying the changes of the turn before. That leaves the compiler no later place for the
  // queries' products than among the shuffles. What stands in for tokens that the last quad lacks reaches no
  // earlier token, and is never stored.
  __device__ __forceinline__ void take_quad(Chunk<Shape>& chunk, int quad) {
    const QuadHeads& heads = chunk.heads[quad];
#pragma unroll
    for (int token = 0; token < kQuad; ++token) {
#pragma unroll
      for (int h = 0; h < Shape::kHeads; ++h) fragments_[h].add(keys_[token], changes_[h].of[token]);
      keys_[token] = Fragment::at(heads.tokens[token].key + lane_);
    }
#pragma unroll
    for (int h = 0; h < Shape::kHeads; ++h) decay(fragments_[h], h);

    Fragment queries[kQuad];
#pragma unroll
    for (int token = 0; token < kQuad; ++token)
      queries[token] = Fragment::at(heads.tokens[token].query + lane_);
    Four sums[Shape::kHeads];
    for_each_sum([&](int h, int token) { sums[h].of[token] = fragments_[h].dot(keys_[token]); });
    const auto add_lanes = [&](int distance) {
      for_each_sum([&](int h, int token) {
        sums[h].of[token] += __shfl_xor_sync(kAllLanes, sums[h].of[token], distance * kWarpColumns);
      });
    };
    static_assert(kColumnLanes == 8, "three levels of shuffles sum a column");
    add_lanes(4);
    Four betas[Shape::kHeads];
    Four targets[Shape::kHeads];
    Four overlaps[kQuad];
#pragma unroll
    for (int h = 0; h < Shape::kHeads; ++h) {
      const QuadSlice& slice = chunk.slices[h][quad];
      targets[h] = slice.targets[place_];
      betas[h] = slice.beta;
      scales_[h] = slice.scale.of[kQuad - 1];
    }
#pragma unroll
    for (int token = 0; token < kQuad; ++token) overlaps[token] = heads.key_overlaps[token];
    add_lanes(2);
    add_lanes(1);

    Four parts[Shape::kHeads];
    for_each_sum([&](int h, int token) { parts[h].of[token] = fragments_[h].dot(queries[token]); });
    for_each_sum([&](int h, int token) {
      const float known = caught_up(sums[h].of[token], overlaps[token].of, changes_[h].of, token);
      changes_[h].of[token] = fmaf(-betas[h].of[token], known, targets[h].of[token]);
    });
#pragma unroll
    for (int h = 0; h < Shape::kHeads; ++h) {
      chunk.parts[quad][h][threadIdx.x / kWarpLanes][threadIdx.x % kWarpLanes] = parts[h];
      if (lane_ == 0) chunk.changes[quad][h][column_] = changes_[h];
    }
    if constexpr (Shape::kByChannel) {
#pragma unroll
      for (int token = 0; token < kQuad; ++token)
        keys_[token] = Fragment::at(chunk.channels[quad].undecayed_keys[token] + lane_);
      decays_ = Fragment::at(chunk.channels[quad].decays + lane_);
    }
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each_sum(const Visit& visit) {
#pragma unroll
    for (int token = 0; token < kQuad; ++token) {
#pragma unroll
      for (int h = 0; h < Shape::kHeads; ++h) visit(h, token);
    }
  }

  const NetCall& call_;
  const Task<Shape>& task_;
  int lane_ = lane_in_column();
  int column_ = column_in_block();
  int place_ = QuadSlice::place(column_);
  Fragment fragments_[Shape::kHeads];
  // Of the latest quad, which fragments_ still lack.
  Fragment keys_[kQuad] = {};
  Four changes_[Shape::kHeads];
  float scales_[Shape::kHeads];
  Fragment decays_;  // By channel, in their place.
};

// For one thread if the copies are bulk, and else for all helpers. `bytes` is a multiple of 16.
template <class Shape>
__device__ __forceinline__ void copy_to_chunk(void* target, const void* source, unsigned bytes,
                                              ptx::Barrier& landed) {
  if constexpr (Shape::kBulk) {
    ptx::load_bytes(target, source, bytes, landed);
  } else {
#pragma unroll 2
    for (unsigned i = threadIdx.x - kMathThreads; i < bytes / sizeof(uint4); i += Shape::kHelperThreads)
      ptx::copy_16_async(static_cast<uint4*>(target) + i, static_cast<const uint4*>(source) + i,
                         sizeof(uint4));
  }
}

template <class Shape>
__device__ __forceinline__ void load_chunk(const NetCall& call, const Staging& staging,
                                           const Task<Shape>& task, Chunk<Shape>& chunk, int index) {
  if (index >= task.chunks()) return;
  const int first =
      staging.first_quad(static_cast<int>(blockIdx.z), task.request.first_row) + index * Shape::kChunkQuads;
  const unsigned quads = task.quads_in(index);
  constexpr std::size_t kChannelBytes = Shape::kByChannel ? sizeof(ChannelHeads) : 0;
  if constexpr (Shape::kBulk)
    chunk.landed.arrive_expecting(quads *
                                  (sizeof(QuadHeads) + Shape::kHeads * sizeof(QuadSlice) + kChannelBytes));
  if constexpr (Shape::kByChannel)
    copy_to_chunk<Shape>(chunk.channels, staging.channels_of(task.first_head, first), quads * kChannelBytes,
                         chunk.landed);
  copy_to_chunk<Shape>(chunk.heads, staging.heads_of(call.query_of(task.first_head), first),
                       quads * sizeof(QuadHeads), chunk.landed);
#pragma unroll
  for (int h = 0; h < Shape::kHeads; ++h) {
    copy_to_chunk<Shape>(chunk.slices[h], staging.slice_of(task.first_head + h, task.slice, first),
                         quads * sizeof(QuadSlice), chunk.landed);
  }
  if constexpr (!Shape::kBulk) chunk.landed.arrive_after_copies();
}

// A helper takes one column of one quad.
template <class Shape>
__device__ __forceinline__ void write_chunk(const NetCall& call, const Task<Shape>& task,
                                            const Chunk<Shape>& chunk, int index) {
  const int quad = static_cast<int>(threadIdx.x - kMathThreads) / kSliceColumns;
  const int column = static_cast<int>(threadIdx.x % kSliceColumns);
  if (quad >= task.quads_in(index)) return;
#pragma unroll
  for (int h = 0; h < Shape::kHeads; ++h) {
    const Four* parts = &chunk.parts[quad][h][column / kWarpColumns][column % kWarpColumns];
    const auto pair = [parts](int lane) {
      return plus(parts[lane * kWarpColumns], parts[lane * kWarpColumns + kWarpLanes / 2]);
    };
    const Four sums = plus(plus(pair(0), pair(2)), plus(pair(1), pair(3)));
    const Four changes = chunk.changes[quad][h][column];
    const Four scale = chunk.slices[h][quad].scale;
#pragma unroll
    for (int token = 0; token < kQuad; ++token) {
      const int position = task.start_of(index, quad) + token;
      const Four overlaps = chunk.heads[quad].query_overlaps[token];
      const float result = caught_up(sums.of[token], overlaps.of, changes.of, token + 1) * scale.of[token];
      if (position >= task.request.first && position < task.request.end())
        call.mixed_head(task.request.row_of(position),
                        task.first_head + h)[task.slice * kSliceColumns + column] = result;
    }
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1) recur_staged(NetCall call, Staging staging) {
  extern __shared__ float4 shared[];
  auto* chunks = reinterpret_cast<Chunk<Shape>*>(shared);
  ptx::allow_next_kernel();
  const bool leads = threadIdx.x == kMathThreads;
  const bool loads = leads || !Shape::kBulk;
  if (leads) {
    for (int i = 0; i < kBuffers; ++i) chunks[i].landed.init(Shape::kBulk ? 1 : Shape::kHelperThreads);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::wait_for_prior_kernels();

  const Task<Shape> task{call.requests.at(static_cast<int>(blockIdx.z)),
                         static_cast<int>(blockIdx.y) * Shape::kHeads, static_cast<int>(blockIdx.x)};
  if (!task.request.is_live()) return;
  // The shuffle tells the compiler that warps stay whole.
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarpLanes, 0) < kMathWarps) {
    MathLane<Shape> lane(call, task);
#pragma unroll 1
    for (int index = 0; index < task.chunks(); ++index) {
      Chunk<Shape>& chunk = chunks[index % kBuffers];
      chunk.landed.wait(index / kBuffers % 2);
      lane.take_chunk(chunk, index);
      ptx::meet_numbered(kChunkComputed, Shape::kThreads);
    }
    return;
  }
  if (loads) {
    for (int index = 0; index < kBuffers; ++index) load_chunk(call, staging, task, chunks[index], index);
  }
#pragma unroll 1
  for (int index = 0; index < task.chunks(); ++index) {
    Chunk<Shape>& chunk = chunks[index % kBuffers];
    __syncwarp();
    ptx::meet_numbered(kChunkComputed, Shape::kThreads);
    chunk.landed.wait(index / kBuffers % 2);
    write_chunk(call, task, chunk, index);
    __syncwarp();
    ptx::sync_numbered<Shape::kHelperThreads>(kChunkWritten);
    if (loads) load_chunk(call, staging, task, chunk, index + kBuffers);
  }
}

template <class Shape>
void launch_shape(const NetCall& call, const Staging& staging, Stream stream) {
  static_assert(kBuffers * sizeof(Chunk<Shape>) <= (Shape::kBulk ? kMaxSharedBytes : kPortableSharedBytes),
                "both chunks must fit in shared memory");
  const Grid grid{.blocks = dim3(kSlices, call.value_heads() / Shape::kHeads, call.requests.count),
                  .threads = dim3(Shape::kThreads),
                  .shared_bytes = kBuffers * sizeof(Chunk<Shape>)};
  launch_kernel<recur_staged<Shape>>(grid, stream, call, staging);
}

extern template void launch_shape<StagedShape<1, true>>(const NetCall&, const Staging&, Stream);
extern template void launch_shape<StagedShape<1, true, true>>(const NetCall&, const Staging&, Stream);
extern template void launch_shape<StagedShape<2, true>>(const NetCall&, const Staging&, Stream);
extern template void launch_shape<StagedShape<3, true>>(const NetCall&, const Staging&, Stream);

}  // namespace samebits::deltanet
