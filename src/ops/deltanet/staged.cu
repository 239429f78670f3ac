// The delta rule for long requests. A block takes one slice of `Heads` value heads that share their keys.
// Four math warps, one for each scheduler, do only what the next token waits for, and the queries' products
// in the shadow of the shuffles. Four helper warps load the chunks and finish the queries' sums.
#include <array>

#include "core/launch.cuh"
#include "ops/deltanet/backends.hpp"
#include "ops/deltanet/staging.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::deltanet {
namespace {

constexpr int kMathThreads = kSliceColumns * kColumnLanes;
constexpr int kChunkQuads = 8;
constexpr int kMathWarps = kMathThreads / kWarpLanes;
constexpr int kHelperThreads = kChunkQuads * kQuad * kMathWarps;
constexpr int kThreads = kMathThreads + kHelperThreads;
constexpr int kBuffers = 2;

// Numbered barriers.
constexpr int kChunkComputed = 1;
constexpr int kChunkWritten = 2;

template <int Heads>
struct Chunk {
  QuadHeads heads[kChunkQuads];
  QuadSlice slices[Heads][kChunkQuads];
  // Each math lane's part of the queries' sums. The padding spreads the helpers over the banks.
  alignas(float4) float parts[Heads][kChunkQuads * kQuad][kMathWarps][kWarpLanes + kWarpColumns];
  ptx::Barrier landed;
};

__device__ __forceinline__ float of_token(const float4& quad, int token) {
  return token == 0 ? quad.x : (token == 1 ? quad.y : (token == 2 ? quad.z : quad.w));
}

__device__ __forceinline__ float4 plus(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// A block's share of a live request.
struct Task {
  Request request;
  int first_head;
  int slice;

  [[nodiscard]] __device__ int quads() const {
    return ceil_div(request.end(), kQuad) - request.settled_before / kQuad;
  }
  [[nodiscard]] __device__ int chunks() const { return ceil_div(quads(), kChunkQuads); }
  [[nodiscard]] __device__ int quads_in(int chunk) const {
    return min(quads() - chunk * kChunkQuads, kChunkQuads);
  }
  [[nodiscard]] __device__ int start_of(int chunk, int quad) const {
    return (request.settled_before / kQuad + chunk * kChunkQuads + quad) * kQuad;
  }
};

template <int Heads>
class MathLane {
 public:
  __device__ __forceinline__ MathLane(const NetCall& call, const Task& task) : call_(call), task_(task) {
#pragma unroll
    for (int h = 0; h < Heads; ++h)
      shares_[h] = settled_share(call, task.request, task.first_head + h, head_column());
  }

  __device__ __forceinline__ void take_chunk(Chunk<Heads>& chunk, int index) {
    const Request& request = task_.request;
    const int quads = task_.quads_in(index);
#pragma unroll 1
    for (int quad = 0; quad < quads;) {
      const int start = task_.start_of(index, quad);
      const int stop = request.settled_after > start ? request.settled_after : request.end();
      const int whole = start < request.settled_before ? 0 : min(quads - quad, (stop - start) / kQuad);
      if (whole > 0) {
        take_quads(chunk, quad, quad + whole);
        store_if_settled(start + whole * kQuad);
      } else {
#pragma unroll 1
        for (int position = max(start, request.settled_before); position < min(start + kQuad, request.end());
             ++position) {
          take_token(chunk, quad, position - start);
          store_if_settled(position + 1);
        }
      }
      quad += max(whole, 1);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int head_column() const {
    return task_.slice * kSliceColumns + column_;
  }

  __device__ __forceinline__ void store_if_settled(int tokens) const {
    if (tokens != task_.request.settled_after) return;
#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      shares_[h].store(stored_share(call_, task_.request.slot, task_.first_head + h, head_column()));
    }
  }

  __device__ __forceinline__ void take_token(Chunk<Heads>& chunk, int quad, int token) {
    const Share key = Share::at(chunk.heads[quad].tokens[token].key + lane_);
    const Share query = Share::at(chunk.heads[quad].tokens[token].query + lane_);
#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      const QuadSlice& slice = chunk.slices[h][quad];
      shares_[h].add(key, change_of(shares_[h], key, of_token(slice.beta, token),
                                    of_token(slice.targets[place_], token)));
      if (ends_quad(token)) shares_[h].multiply(slice.scale.w);
      part(chunk, h, quad, token) = shares_[h].dot(query);
    }
  }

  // The same steps, rotated: a turn of the loop starts with its first change known, and ends with the next.
  // No other warp hides a wait, so each level of shuffles is followed by one head's products with the query.
  __device__ __forceinline__ void take_quads(Chunk<Heads>& chunk, int first, int end) {
    Share keys[2] = {Share::at(chunk.heads[first].tokens[0].key + lane_),
                     Share::at(chunk.heads[first].tokens[1].key + lane_)};
    Share query = Share::at(chunk.heads[first].tokens[0].query + lane_);
    float changes[Heads];
#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      const QuadSlice& slice = chunk.slices[h][first];
      changes[h] = change_of(shares_[h], keys[0], slice.beta.x, slice.targets[place_].x);
    }
#pragma unroll 1
    for (int quad = first; quad < end; ++quad) {
      // What the last turn loads ahead is not used.
      const int next_quad = min(quad + 1, end - 1);
      float4 betas[Heads];
      float4 targets[Heads];
      float scales[Heads];
#pragma unroll
      for (int h = 0; h < Heads; ++h) {
        const QuadSlice& slice = chunk.slices[h][quad];
        const QuadSlice& next = chunk.slices[h][next_quad];
        betas[h] = slice.beta;
        targets[h] = slice.targets[place_];
        betas[h].x = next.beta.x;
        targets[h].x = next.targets[place_].x;
        scales[h] = slice.scale.w;
      }
#pragma unroll
      for (int token = 0; token < kQuad; ++token) {
        const auto ahead = [&](int tokens) -> const TokenHeads& {
          return chunk.heads[token + tokens < kQuad ? quad : next_quad].tokens[(token + tokens) % kQuad];
        };
        float sums[Heads];
#pragma unroll
        for (int h = 0; h < Heads; ++h) {
          shares_[h].add(keys[token % 2], changes[h]);
          if (ends_quad(token)) shares_[h].multiply(scales[h]);
          sums[h] = shares_[h].dot(keys[(token + 1) % 2]);
        }
#pragma unroll
        for (int level = 0; level < kLevels; ++level) {
          float others[Heads];
#pragma unroll
          for (int h = 0; h < Heads; ++h)
            others[h] = __shfl_xor_sync(kAllLanes, sums[h], kWarpLanes / 2 >> level);
          if (level == 0) keys[token % 2] = Share::at(ahead(2).key + lane_);
          if (level < Heads) part(chunk, level, quad, token) = shares_[level].dot(query);
          if (level == kLevels - 1) query = Share::at(ahead(1).query + lane_);
#pragma unroll
          for (int h = 0; h < Heads; ++h) sums[h] += others[h];
        }
#pragma unroll
        for (int h = 0; h < Heads; ++h) {
          changes[h] = fmaf(-of_token(betas[h], (token + 1) % kQuad), sums[h],
                            of_token(targets[h], (token + 1) % kQuad));
        }
      }
    }
  }

  static __device__ __forceinline__ float& part(Chunk<Heads>& chunk, int head, int quad, int token) {
    return chunk.parts[head][quad * kQuad + token][threadIdx.x / kWarpLanes][threadIdx.x % kWarpLanes];
  }

  static constexpr int kLevels = 3;
  static_assert(1 << kLevels == kColumnLanes && Heads <= kLevels);

  const NetCall& call_;
  const Task& task_;
  int lane_ = lane_in_column();
  int column_ = column_in_block();
  int place_ = QuadSlice::place(column_);
  Share shares_[Heads];
};

// For one thread.
template <int Heads>
__device__ __forceinline__ void load_chunk(const NetCall& call, const Staging& staging, const Task& task,
                                           Chunk<Heads>& chunk, int index) {
  if (index >= task.chunks()) return;
  const int first =
      staging.first_quad(static_cast<int>(blockIdx.z), task.request.first_row) + index * kChunkQuads;
  const unsigned quads = task.quads_in(index);
  chunk.landed.arrive_expecting(quads * (sizeof(QuadHeads) + Heads * sizeof(QuadSlice)));
  ptx::load_bytes(chunk.heads, staging.heads_of(call.query_of(task.first_head), first),
                  quads * sizeof(QuadHeads), chunk.landed);
#pragma unroll
  for (int h = 0; h < Heads; ++h) {
    ptx::load_bytes(chunk.slices[h], staging.slice_of(task.first_head + h, task.slice, first),
                    quads * sizeof(QuadSlice), chunk.landed);
  }
}

// A helper takes one math warp's columns of one token.
template <int Heads>
__device__ __forceinline__ void write_chunk(const NetCall& call, const Task& task, const Chunk<Heads>& chunk,
                                            int index) {
  const int token = static_cast<int>(threadIdx.x - kMathThreads) / kMathWarps;
  const int warp = static_cast<int>(threadIdx.x % kMathWarps);
  const int position = task.start_of(index, 0) + token;
  if (position < task.request.first || position >= task.request.end()) return;
#pragma unroll
  for (int h = 0; h < Heads; ++h) {
    const auto* parts = reinterpret_cast<const float4*>(chunk.parts[h][token][warp]);
    const auto pair = [parts](int lane) { return plus(parts[lane], parts[lane + kColumnLanes / 2]); };
    const float4 sum = plus(plus(pair(0), pair(2)), plus(pair(1), pair(3)));
    const float pending =
        ends_quad(token) ? 1.0F : of_token(chunk.slices[h][token / kQuad].scale, token % kQuad);
    float* mixed =
        call.mixed_head(task.request.row_of(position), task.first_head + h) + task.slice * kSliceColumns;
    reinterpret_cast<float4*>(mixed)[warp] = {sum.x * pending, sum.y * pending, sum.z * pending,
                                              sum.w * pending};
  }
}

template <int Heads>
__global__ void __launch_bounds__(kThreads, Heads == 1 ? 2 : 1) recur_staged(NetCall call, Staging staging) {
  extern __shared__ float4 shared[];
  auto* chunks = reinterpret_cast<Chunk<Heads>*>(shared);
  ptx::allow_next_kernel();
  const bool loads = threadIdx.x == kMathThreads;
  if (loads) {
    for (int i = 0; i < kBuffers; ++i) chunks[i].landed.init(1);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::wait_for_prior_kernels();

  const Task task{call.requests.at(static_cast<int>(blockIdx.z)), static_cast<int>(blockIdx.y) * Heads,
                  static_cast<int>(blockIdx.x)};
  if (!task.request.is_live()) return;
  // The shuffle tells the compiler that warps stay whole.
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarpLanes, 0) < kMathWarps) {
    MathLane<Heads> lane(call, task);
#pragma unroll 1
    for (int index = 0; index < task.chunks(); ++index) {
      Chunk<Heads>& chunk = chunks[index % kBuffers];
      chunk.landed.wait(index / kBuffers % 2);
      lane.take_chunk(chunk, index);
      ptx::sync_numbered<kThreads>(kChunkComputed);
    }
    return;
  }
  if (loads) {
    for (int index = 0; index < kBuffers; ++index) load_chunk(call, staging, task, chunks[index], index);
  }
#pragma unroll 1
  for (int index = 0; index < task.chunks(); ++index) {
    Chunk<Heads>& chunk = chunks[index % kBuffers];
    __syncwarp();
    ptx::sync_numbered<kThreads>(kChunkComputed);
    chunk.landed.wait(index / kBuffers % 2);
    write_chunk(call, task, chunk, index);
    __syncwarp();
    ptx::sync_numbered<kHelperThreads>(kChunkWritten);
    if (loads) load_chunk(call, staging, task, chunk, index + kBuffers);
  }
}

template <int Heads>
void launch_heads(const NetCall& call, const Staging& staging, Stream stream) {
  const Grid grid{.blocks = dim3(kSlices, call.value_heads() / Heads, call.requests.count),
                  .threads = dim3(kThreads),
                  .shared_bytes = kBuffers * sizeof(Chunk<Heads>)};
  launch_kernel<recur_staged<Heads>>(grid, stream, call, staging);
}

}  // namespace

void launch_staged(const NetCall& call, int heads_per_block, std::byte* staging, Stream stream) {
  WorkspaceCursor memory(staging);
  const Staging staged(call, memory);
  launch_staging(call, staged, stream);
  constexpr std::array kLaunches{launch_heads<1>, launch_heads<2>, launch_heads<3>};
  kLaunches.at(heads_per_block - 1)(call, staged, stream);
}

}  // namespace samebits::deltanet
