// The EXL3 product for few rows, which is bound by the instructions that decode. Each warp takes one segment
// of one tile column on its own, and leaves its sums for the output transform to add in order.
//
//                        block x = 0                 block x = 1
//                  warp 0   warp 1   ...       warp 0   warp 1   ...       16 weight columns for each
//   segment y = 0    |        |                  |        |                warp, down its k-blocks;
//   segment y = 1    |        |                  |        |                z is 8 or 16 rows
//
// Shared memory: [the segment's activations, in f16] [a ring for each busy warp, with RingColumn].
// Barriers: numbered barrier 1, once, publishes the activations. After it no warp waits for another.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/divisor.hpp"
#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/hadamard.cuh"
#include "ops/gemm/exl3/kernels/shared_launch.cuh"
#include "ops/gemm/exl3/kernels/trellis.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/barrier.cuh"
#include "ptx/dependent_launch.cuh"

namespace samebits::exl3 {

inline constexpr int kVecsInPiece = 8 * kKBlockSize / kVecSize;  // One k-block of eight rows.

inline constexpr int kMinWarps = 16;  // In a block. With more busy ones, their own loads hide DRAM's latency.

// The k-blocks that are asked into L2 ahead of their loads, where a block has too few warps for that.
inline constexpr int kPrefetchKBlocks = 4;

struct WarpParams {
  Side in;
  Weights weights;
  Segments segments;
  Buffers buffers;
  Divisor block_pairs;  // Pairs of transform blocks that cover any one segment.
  int tiles_in_block;
  int first_staging_warp;
  int first_block = 0;
};

// Brings a segment of RowTiles * 8 rows to shared memory, as [k-block][row tile] pieces of the fragments
// layout. `warp` counts through the `warps` that do this, a multiple of four.
template <int RowTiles>
__device__ __forceinline__ void stage_inputs(const WarpParams& p, int first_row, int first_k_block,
                                             int k_blocks, uint4* staged, int warp, int warps) {
  const int thread = warp * 32 + static_cast<int>(threadIdx.x % 32);
  const int rows = min(RowTiles * 8, static_cast<int>(p.in.rows.rows) - first_row);
  if (p.buffers.input != nullptr) {
    const int tile = thread / kVecsInPiece % RowTiles;
    const uint4* source =
        reinterpret_cast<const uint4*>(p.buffers.input) +
        (std::int64_t{first_row / 8 + tile} * p.weights.k_blocks + first_k_block) * kVecsInPiece +
        thread % kVecsInPiece;
    for (int i = thread; i < k_blocks * RowTiles * kVecsInPiece && tile * 8 + thread / 4 % 8 < rows;
         i += 32 * warps) {
      ptx::copy_16_async(staged + i, source + i / (RowTiles * kVecsInPiece) * kVecsInPiece, 16);
    }
    return ptx::wait_for_all_copies();
  }
  // A segment may start or end in the middle of a transform's block. A warp takes two blocks of one row.
  const int first_column = first_k_block / 2 * kHadamardSize;
  const int end_column = round_up(first_k_block + k_blocks, 2) * kKBlockSize;
  const Divisor pairs = p.block_pairs;
  constexpr int kAtOnce = 2;
#pragma unroll 1
  for (int first = warp; first < rows * pairs.value; first += kAtOnce * warps) {
    RawVec8 raw[kAtOnce];
    RawVec8 scales[kAtOnce];
    const auto row_of = [&](int i) { return pairs.divide(first + i * warps); };
    const auto column_of = [&](int i) {
      return first_column + ((first + i * warps - row_of(i) * pairs.value) * 32 + thread % 32) * kVecSize;
    };
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i > 0 && row_of(i) >= rows) break;
      raw[i] = load_input(p.in, first_row + row_of(i), column_of(i));
      scales[i] = load_raw<true>(p.in.scales, DType::f16, column_of(i), end_column);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i > 0 && row_of(i) >= rows) break;
      const uint4 vec = transform_input<InputLayout::fragments>(p.in, raw[i], widen(scales[i], DType::f16));
      const int k_block = column_of(i) / kKBlockSize - first_k_block;
      const int place = static_cast<int>(input_place<InputLayout::fragments>(
                            row_of(i), column_of(i) % kKBlockSize, kKBlockSize)) /
                        kVecSize;
      if (k_block >= 0 && k_block < k_blocks) staged[k_block * RowTiles * kVecsInPiece + place] = vec;
    }
  }
}

// Every warp of the block calls this once, each at its own place in the code.
__device__ __forceinline__ void wait_for_inputs() { ptx::meet_numbered(1, blockDim.x); }

// Decodes a k-block step by step, into the operand of mma.sync. `inputs` are this lane's staged rows.
template <class Format, class WeightDecoder, int RowTiles>
__device__ __forceinline__ void decode_and_multiply(const WeightDecoder& decoder,
                                                    const typename Format::Run& run,
                                                    const uint4* (&inputs)[RowTiles], int k_block,
                                                    float (&sums)[RowTiles][4]) {
  const auto stream = Format::open(run);
  uint4 two_steps[RowTiles];
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const ptx::Matrices weights = decoder.fragment(stream, step);
#pragma unroll
    for (int i = 0; i < RowTiles; ++i) {
      if (step % 2 == 0) two_steps[i] = inputs[i][k_block * RowTiles * kVecsInPiece + step / 2 * 32];
      ptx::mma_16x8x16<F16>(sums[i], weights, step % 2 == 0 ? two_steps[i].x : two_steps[i].z,
                            step % 2 == 0 ? two_steps[i].y : two_steps[i].w);
    }
  }
}

// One warp's task. It has at least one k-block.
struct ColumnSegment {
  int tile;
  int first_k_block;
  int k_blocks;
};

// A segment whose weights go straight to registers, which takes the fewest instructions.
template <bool FewWarps>
struct RegisterColumn {
  static constexpr bool kFewWarps = FewWarps;

  __device__ __forceinline__ RegisterColumn(const Weights& weights, const ColumnSegment& segment,
                                            std::byte* /*ring*/)
      : runs(weights, segment.first_k_block, segment.tile), k_blocks(segment.k_blocks) {}

  RunColumn runs;
  int k_blocks;
};

// Fetches batches of k-blocks, and never past the segment's end. Using a register waits for its load.
template <class Format, bool FewWarps>
class RegisterLoader {
 public:
  using Run = typename Format::Run;
  // Wider k-blocks would not fit in the registers, and take longer to arrive anyway.
  static constexpr int kBatch = sizeof(Run) <= 16 ? 2 : 1;
  using Batch = Run[kBatch];

  __device__ __forceinline__ explicit RegisterLoader(const RegisterColumn<FewWarps>& column)
      : column_(column) {}

  // The k-blocks that fill whole batches.
  [[nodiscard]] __device__ __forceinline__ int batched() const { return batched_; }

  [[nodiscard]] __device__ __forceinline__ Run fetch(int k_block) const {
    return Format::load(column_.runs[k_block]);
  }

  __device__ __forceinline__ void fetch_first(Batch& batch) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = fetch(min(i, column_.k_blocks - 1));
  }

  // `current` starts at k-block `first`. All loads share a scoreboard, so a wait after the new ones would
  // wait for them too: their address seems to depend on `current`, which puts the wait first.
  __device__ __forceinline__ void wait_and_fetch(const Batch& current, int first, Batch& next) const {
    // Loading the last batch again is cheaper than a branch.
    const auto start =
        static_cast<int>(min(first + kBatch, batched_ - kBatch) | (current[0].words[0] & hidden_zero_));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) next[i] = fetch(start + i);
    __syncwarp();  // Keeps the compiler from moving the loads down among the decoding.
  }

  // Even and odd runs share sectors, so one prefetch covers two k-blocks.
  __device__ __forceinline__ void prefetch_beyond(int k_block) const {
    if (FewWarps && (k_block % 2 == 0 || Format::kWords > 4))
      ptx::prefetch_to_l2(column_.runs[min(k_block + ahead_, column_.k_blocks - 1)]);
  }

 private:
  const RegisterColumn<FewWarps>& column_;
  int ahead_ = kPrefetchKBlocks + static_cast<int>(threadIdx.x / 4 % 2);
  int batched_ = column_.k_blocks / kBatch * kBatch;
  unsigned hidden_zero_ = ptx::computed_once(column_.k_blocks) >> 30;
};

// The main loop from registers. Two batches take turns in place: one arrives while the other is multiplied.
template <class Format, bool FewWarps, int RowTiles>
__device__ __forceinline__ void sum_column(const RegisterColumn<FewWarps>& column, const Codebook& codebook,
                                           const uint4* (&inputs)[RowTiles], bool is_first_column,
                                           float (&sums)[RowTiles][4]) {
  using Loader = RegisterLoader<Format, FewWarps>;
  constexpr int kBatch = Loader::kBatch;
  // Only Hopper has a kernel for many warps. With them, mul1's shared shifts leave nothing to gain.
  constexpr bool kOnTensorCores = !FewWarps && !(Format::kKind == Decoder::mul1 && Format::kSharesShifts);
  const DecoderOf<Format, kOnTensorCores> decoder(codebook);
  const Loader loader(column);
  const auto multiply = [&](const typename Format::Run& run, int k_block) {
    loader.prefetch_beyond(k_block);
    decode_and_multiply<Format>(decoder, run, inputs, k_block, sums);
  };

  typename Loader::Batch even;
  typename Loader::Batch odd;
  loader.fetch_first(even);
  if (is_first_column) wait_for_inputs();
#pragma unroll 1
  for (int first = 0; first < loader.batched(); first += 2 * kBatch) {
    loader.wait_and_fetch(even, first, odd);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) multiply(even[i], first + i);
    if (first + kBatch >= loader.batched()) break;
    loader.wait_and_fetch(odd, first + kBatch, even);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) multiply(odd[i], first + kBatch + i);
  }
#pragma unroll 1
  for (int k_block = loader.batched(); k_block < column.k_blocks; ++k_block)
    multiply(loader.fetch(k_block), k_block);
}

// A segment whose weights pass through a ring in shared memory that is the warp's own. More k-blocks are then
// under way than registers would hold.
struct RingColumn {
  static constexpr bool kFewWarps = true;
  static constexpr int kStages = 3;  // Each is a pair of k-blocks. More are slower.

  // From one tile to the next. The gap spreads loads of several words over the banks.
  static SAMEBITS_HD constexpr int pitch(int half_bits) {
    return 16 * half_bits + (half_bits % 4 == 0 ? 32 : 0);
  }
  static SAMEBITS_HD constexpr int ring_bytes(int half_bits) { return kStages * 8 * pitch(half_bits); }

  __device__ __forceinline__ RingColumn(const Weights& weights, const ColumnSegment& segment,
                                        std::byte* own_ring)
      : ring(own_ring), k_block_bytes(ptx::computed_once(weights.k_block_bytes)), k_blocks(segment.k_blocks) {
    const unsigned lane = threadIdx.x % 32;
    source = ptx::computed_once_global(
        weights.data + std::uint64_t{segment.first_k_block * 4 + lane / 8} * (k_block_bytes / 4) +
        (segment.tile * weights.record_bytes() + lane % 8 * 16));
  }

  std::byte* ring;
  const std::byte* source;  // Eight lanes copy each tile of a k-block.
  std::uint32_t k_block_bytes;
  int k_blocks;
};

// Fetches pairs of k-blocks by cp.async. A stage is named by its distance in bytes from the ring's start.
template <class Format>
class RingLoader {
 public:
  static constexpr int kStages = RingColumn::kStages;
  static constexpr int kPitch = RingColumn::pitch(Format::kHalfBits);
  static constexpr int kStageBytes = 8 * kPitch;

  __device__ __forceinline__ explicit RingLoader(const RingColumn& column) : column_(column) {}

  // Closes a group of copies even past the segment's end, so that groups count stages.
  __device__ __forceinline__ void fetch(int stage, int first_k_block) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int piece = 0; piece < Format::kHalfBits; piece += 8) {
        if (first_k_block + i < column_.k_blocks && piece + lane_ % 8 < Format::kHalfBits) {
          ptx::copy_16_async(
              target_ + stage + i * 4 * kPitch + piece * 16,
              column_.source +
                  std::uint64_t{column_.k_block_bytes} * static_cast<unsigned>(first_k_block + i) +
                  piece * 16,
              16);
        }
      }
    }
    ptx::commit_copies();
  }

  // For the oldest stage. All lanes are then also done with the one before it.
  __device__ __forceinline__ void wait() const {
    ptx::wait_for_copy_groups<kStages - 2>();
    __syncwarp();
  }

  // This lane's run of the stage's k-block 0 or 1.
  [[nodiscard]] __device__ __forceinline__ typename Format::Run read(int stage, int which) const {
    return Format::load(column_.ring + (stage + own_run_) + which * 4 * kPitch);
  }

 private:
  const RingColumn& column_;
  unsigned lane_ = threadIdx.x % 32;
  std::byte* target_ = column_.ring + ptx::computed_once(lane_ / 8 * kPitch + lane_ % 8 * 16);
  std::int64_t own_run_ = ptx::computed_once(Format::run_offset(kPitch));
};

// The main loop from a ring.
template <class Format, int RowTiles>
__device__ __forceinline__ void sum_column(const RingColumn& column, const Codebook& codebook,
                                           const uint4* (&inputs)[RowTiles], bool is_first_column,
                                           float (&sums)[RowTiles][4]) {
  constexpr int kStages = RingColumn::kStages;
  constexpr int kStageBytes = RingLoader<Format>::kStageBytes;
  const TensorDecoder<Format> decoder(codebook);
  const RingLoader<Format> loader(column);

  __syncwarp();  // All lanes are done with the column before.
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) loader.fetch(i * kStageBytes, 2 * i);
  if (is_first_column) wait_for_inputs();
  int stage = 0;
  int vacant = (kStages - 1) * kStageBytes;
  int first = 0;
#pragma unroll 1
  for (; first + 1 < column.k_blocks; first += 2) {
    loader.wait();
    const typename Format::Run runs[] = {loader.read(stage, 0), loader.read(stage, 1)};
    loader.fetch(vacant, first + 2 * (kStages - 1));
    decode_and_multiply<Format>(decoder, runs[0], inputs, first, sums);
    decode_and_multiply<Format>(decoder, runs[1], inputs, first + 1, sums);
    vacant = stage;
    stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
  }
  if (first < column.k_blocks) {
    loader.wait();
    decode_and_multiply<Format>(decoder, loader.read(stage, 0), inputs, first, sums);
  }
}

template <int RowTiles>
__device__ __forceinline__ void store_partials(const WarpParams& p, int first_row, int tile,
                                               const float (&sums)[RowTiles][4]) {
  // Otherwise the addresses would be worked out before the sums, and take registers from them.
  const int lane = static_cast<int>(ptx::computed_once(threadIdx.x) % 32);
  const std::int64_t segment = ptx::computed_once(blockIdx.y);
  const int rows = static_cast<int>(p.in.rows.rows);
  float* partials = p.buffers.partials + partial_place(tile * kTileSize + lane / 4);
#pragma unroll
  for (int i = 0; i < 4 * RowTiles; ++i) {
    const int row = first_row + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < rows)
      partials[(segment * rows + row) * p.weights.columns() + partial_place(i / 2 % 2 * 8)] =
          sums[i / 4][i % 4];
  }
}

template <class Column, class Group, int RowTiles, int Capacity>
__global__ void __maxnreg__(72) warp_product(const __grid_constant__ SharedLaunch<WarpParams, Capacity> all) {
  const WarpParams& p = all.own();
  const int block = all.own_block();
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto* staged = reinterpret_cast<uint4*>(ptx::computed_once(shared_memory));
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int warp = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x / 32), 0);
  const int warps = static_cast<int>(blockDim.x / 32);
  const int first_tile = block * p.tiles_in_block + warp;
  const int end_tile = min(p.weights.column_tiles, (block + 1) * p.tiles_in_block);
  const int first_k_block = static_cast<int>(blockIdx.y) * p.segments.k_blocks;
  const int k_blocks = min(p.segments.k_blocks, p.weights.k_blocks - first_k_block);
  const int first_row = static_cast<int>(blockIdx.z) * RowTiles * 8;
  const int rows = static_cast<int>(p.in.rows.rows);

  ptx::allow_next_kernel();
  if (p.buffers.input == nullptr && static_cast<int>(threadIdx.x) < 4 * k_blocks)
    ptx::prefetch_to_l2(p.in.scales + first_k_block * kKBlockSize + threadIdx.x * 16);
  if (first_tile < end_tile)
    RunColumn(p.weights, first_k_block, first_tile)
        .prefetch(min(Column::kFewWarps ? kPrefetchKBlocks : RowTiles, k_blocks));
  ptx::wait_for_prior_kernels();
  if (warp >= p.first_staging_warp) {
    // Unless the compiler knows that a warp's lanes agree on this, every later batch starts with a check.
    // That costs instructions, but keeps the loads at the batch's start, which is worth more to few warps.
    const int stager =
        (std::is_same_v<Column, RegisterColumn<true>> ? static_cast<int>(threadIdx.x / 32) : warp) -
        p.first_staging_warp;
    stage_inputs<RowTiles>(p, first_row, first_k_block, k_blocks, staged, stager,
                           warps - p.first_staging_warp);
  }
  // Busy warps wait later, once their first weights are under way.
  if (first_tile >= end_tile) wait_for_inputs();
  std::byte* ring = reinterpret_cast<std::byte*>(staged + p.segments.k_blocks * RowTiles * kVecsInPiece) +
                    warp * RingColumn::ring_bytes(p.weights.half_bits);

#pragma unroll 1
  for (int tile = first_tile; tile < end_tile; tile += warps) {
    // Lanes of rows that do not exist read the last one that does, which costs shared memory less.
    const uint4* inputs[RowTiles];
#pragma unroll
    for (int i = 0; i < RowTiles; ++i) {
      const int row = min(i * 8 + lane / 4, rows - first_row - 1);
      inputs[i] = staged + ptx::computed_once(row / 8 * kVecsInPiece + row % 8 * 4 + lane % 4);
    }
    float sums[RowTiles][4] = {};
    const Column column(p.weights, {tile, first_k_block, k_blocks}, ring);
    Group::template with_trellis<!std::is_same_v<Group, AllWidths>>(p.weights, [&]<class Format>(Format) {
      sum_column<Format>(column, p.weights.codebook, inputs, tile == first_tile, sums);
    });
    store_partials(p, first_row, tile, sums);
  }
}

template <int Capacity>
struct WarpLaunch {
  SharedLaunch<WarpParams, Capacity> all;
  Grid grid;
  int busy_warps;
};

template <int RowTiles, int Capacity>
WarpLaunch<Capacity> share_out_warps(Jobs jobs, const Launch& launch) {
  // An SM has registers for 28 warps.
  constexpr int kFusedWarps = 24;  // The idle ones transform the activations.
  constexpr int kMaxWarps = 28;
  const Problem& first = jobs.front().problem;
  const Segments& segments = first.segments;
  const int row_blocks = ceil_div(first.rows(), RowTiles * 8);
  const auto tiles_of = [](const Job& job) { return job.problem.weights.column_tiles; };
  // In fours, one for each of an SM's schedulers, and in even rounds.
  const int tiles_in_block =
      items_in_block(jobs, usable_sms(launch) / (row_blocks * segments.count), 4, tiles_of);
  const int busy_warps = round_up(ceil_div(tiles_in_block, ceil_div(tiles_in_block, kMaxWarps)), 4);
  const int warps = busy_warps <= 8 && jobs.front().buffers.input == nullptr
                        ? kFusedWarps
                        : std::max(busy_warps, kMinWarps);
  SharedLaunch<WarpParams, Capacity> all;
  for (const Job& job : jobs) {
    all.add({job.problem.in, job.problem.weights, segments, job.buffers,
             Divisor::of(ceil_div(segments.k_blocks + segments.k_blocks % 2, 4)), tiles_in_block,
             warps - busy_warps >= 8 ? busy_warps : 0},
            ceil_div(tiles_of(job), tiles_in_block));
  }
  return {all,
          {dim3(all.blocks(), segments.count, row_blocks), 32U * warps, staged_bytes(first, RowTiles * 8)},
          busy_warps};
}

template <class Group, int RowTiles, int Capacity = 1>
void launch_warps(Jobs jobs, const Launch& launch) {
  auto [all, grid, busy_warps] = share_out_warps<RowTiles, Capacity>(jobs, launch);
  const std::size_t with_rings = grid.shared_bytes + busy_warps * RingColumn::ring_bytes(Group::kWidest);
  const bool has_rings = busy_warps <= kMinWarps && with_rings <= kMaxSharedBytes;
  // Asking for over half of the shared memory spreads the blocks one to an SM.
  grid.shared_bytes = std::max(has_rings ? with_rings : grid.shared_bytes, kMaxSharedBytes / 2 + 1024);
  if (has_rings)
    return launch_kernel<warp_product<RingColumn, Group, RowTiles, Capacity>>(grid, launch.stream, all);
  launch_kernel<warp_product<RegisterColumn<false>, Group, RowTiles, Capacity>>(grid, launch.stream, all);
}

}  // namespace samebits::exl3
