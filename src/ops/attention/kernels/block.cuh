// How a thread block of an attention kernel is divided, and its shared memory.
//
// A query is one head of one row. A block takes kQueries of them that read the same KV head, 16 to a row of
// warps. The warps of such a row, its slices, share out a tile's keys for q k^T, and V's columns for p v.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/kernel_set.hpp"
#include "ops/attention/layout.hpp"
#include "ops/attention/order.hpp"
#include "ptx/barrier.cuh"
#include "ptx/mma.cuh"

namespace samebits::attention {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kWarpQueries = 16;
inline constexpr int kStep = 16;  // The depth of one tensor-core instruction.

// Narrow blocks put four warps on 16 queries, for decoding, and four more load for them: a lone warp on each
// scheduler takes as long to issue a tile's copies as to multiply it. Wide ones use each tile for as many
// queries as their registers can hold sums for, which leaves none for loaders.
template <class HalfType, int HeadSize, bool Wide>
struct BlockShape {
  using Half = HalfType;
  static constexpr int kHeadSize = HeadSize;
  static constexpr int kWarps = Wide ? 8 : 4;
  static constexpr bool kHasLoaders = !Wide;
  static constexpr bool kReadsFp8 = false;
  static constexpr int kSlices = Wide ? (HeadSize == 256 ? 2 : 1) : 4;
  static constexpr int kMaxStages = HeadSize == 64 ? 4 : (Wide && HeadSize == 256 ? 2 : 3);
  static constexpr int kBlocksPerSm = Wide || HeadSize == 256 ? 1 : 2;

  static constexpr int kThreads = kWarps * kWarpSize;  // That multiply, and that load.
  static constexpr int kBlockThreads = kHasLoaders ? 2 * kThreads : kThreads;
  static constexpr int kWarpRows = kWarps / kSlices;
  static constexpr int kQueries = kWarpRows * kWarpQueries;
  static constexpr int kSliceKeys = kTileKeys / kSlices;
  static constexpr int kSliceColumns = HeadSize / kSlices;
  static constexpr int kHeadChunks = HeadSize * 2 / kChunkBytes;
  static_assert(kSliceKeys % kStep == 0 && kSliceColumns % kStep == 0, "a slice is whole tensor-core steps");
  static_assert(kHeadChunks % 8 == 0 && kHeadChunks <= kWarpSize,
                "a warp copies whole heads, of whole swizzle periods");

  [[nodiscard]] __device__ static bool only_loads() { return kHasLoaders && threadIdx.x >= kThreads; }
  // Barriers for the threads that multiply.
  __device__ static void sync() { ptx::sync_numbered<kThreads>(1); }
  [[nodiscard]] __device__ static bool any(bool vote) { return ptx::any_numbered<kThreads>(1, vote); }
};

// Calls body(Shape{}) with the block shape for these queries.
template <bool Wide, class Body>
auto with_shape(const TensorView& q, const Body& body) {
  const auto with_head_size = [&]<class Half>(Half) {
    if (q.shape[2] == 64) return body(BlockShape<Half, 64, Wide>{});
    if (q.shape[2] == 128) return body(BlockShape<Half, 128, Wide>{});
    return body(BlockShape<Half, 256, Wide>{});
  };
  return q.dtype == DType::bf16 ? with_head_size(Bf16{}) : with_head_size(F16{});
}

// The same block on an FP8 cache, whose heads are widened on their way to a stage.
template <class Shape>
struct Fp8CacheShape : Shape {
  static constexpr bool kReadsFp8 = true;
};

template <bool Wide, class Body>
void with_cache_shape(const TensorView& q, const TensorView& cache, const Body& body) {
  with_shape<Wide>(
      q, [&]<class Shape>(Shape shape) { is_fp8(cache) ? body(Fp8CacheShape<Shape>{}) : body(shape); });
}

// A thread's place among those that multiply, or among the loaders.
template <class Shape>
struct ThreadCoord {
  int thread = static_cast<int>(threadIdx.x) % Shape::kThreads;
  int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  int warp = static_cast<int>(threadIdx.x) / kWarpSize % Shape::kWarps;
  int warp_row = warp / Shape::kSlices;
  int slice = warp % Shape::kSlices;

  // The two queries, `which` being 0 or 1, whose sums the thread holds.
  [[nodiscard]] __device__ int query(int which) const {
    return warp_row * kWarpQueries + lane / 4 + 8 * which;
  }
  // The first of its two neighbouring columns in the slice's 8-column piece `piece`.
  [[nodiscard]] __device__ int column(int piece) const {
    return slice * Shape::kSliceColumns + piece * 8 + lane % 4 * 2;
  }
};

// Heads in shared memory. Chunks are permuted within each 128 bytes, so that the eight rows of a matrix lie
// in different banks.
template <int Rows, int Chunks>
struct alignas(128) SwizzledHeads {
  // Chunk `chunk` of row `base + row`, where `base` is a multiple of 8: apart, it folds into the instruction.
  [[nodiscard]] __device__ uint4* at(int base, int row, int chunk) {
    return &chunks[base + row][(chunk & ~7) + ((chunk ^ row) & 7)];
  }
  // The same for chunk `2 * step + half`, in a form where unrolled steps share four address registers.
  [[nodiscard]] __device__ uint4* at_step(int base, int row, int step, int half) {
    return &chunks[base][step / 4 * 8] + (row * Chunks + ((half ^ (row & 7)) ^ (step % 4 * 2)));
  }

  uint4 chunks[Rows][Chunks];
};

template <class Shape>
struct Stage {
  SwizzledHeads<kTileKeys, Shape::kHeadChunks> k;
  SwizzledHeads<kTileKeys, Shape::kHeadChunks> v;
  std::uint64_t listed_keys;  // In sparse attention, a bit for each key that is no hole.

  // The keys are dead by the time that the slices exchange their weights.
  [[nodiscard]] __device__ auto& room_for_weights() { return k; }
};

// Scoring starts while the values are still on their way.
struct StageBarriers {
  ptx::Barrier keys;
  ptx::Barrier values;
  ptx::Barrier empty;
};

// It must end a block's shared memory, which may lack the last stages.
template <class Shape>
struct BlockMemory {
  static constexpr int kExchangingWarpRows = Shape::kSlices > 1 ? Shape::kWarpRows : 1;

  SwizzledHeads<Shape::kQueries, Shape::kHeadChunks> q;
  StageBarriers barriers[Shape::kMaxStages];
  ptx::Barrier totals_stored;  // For a kernel whose loaders help to store the output.
  // What the slices of a warp row tell each other.
  float2 top_scores[kExchangingWarpRows][Shape::kSlices][8];
  std::uint8_t first_non_finite_key[Shape::kHeadSize];
  Stage<Shape> stages[Shape::kMaxStages];
};

struct Ring {
  int stages;
  std::size_t shared_bytes;
};

// For narrow blocks that stream their keys from DRAM. A third stage would only lengthen its queues, and the
// blocks would end further apart.
template <class Shape>
int streaming_stages(const Ring& ring) {
  return Shape::kHasLoaders && !Shape::kReadsFp8 && Shape::kHeadSize > 64 ? std::min(ring.stages, 2)
                                                                          : ring.stages;
}

// The longest ring that the GPU has room for. `Memory` ends with a BlockMemory.
template <class Shape, class Memory>
Ring ring_on(Device gpu) {
  constexpr std::size_t kStageBytes = sizeof(Stage<Shape>);
  constexpr std::size_t kOtherBytes = sizeof(Memory) - Shape::kMaxStages * kStageBytes;
  static_assert(kOtherBytes + kStageBytes <= kPortableSharedBytes, "every GPU must have room for one stage");
  const int stages =
      std::min(static_cast<int>((max_shared_bytes(gpu) - kOtherBytes) / kStageBytes), int{Shape::kMaxStages});
  return {stages, kOtherBytes + stages * kStageBytes};
}

}  // namespace samebits::attention
