// The portable product of a block of rows with 128 weight columns, for linear layers and experts alike.
//
//   all threads   fill a ring of k-blocks with cp.async
//   each warp     decodes 16 or 32 columns into mma.sync's register operand, which serves all rows
//
// Shared memory: [stages, each a k-block of rows and then of weights] [parked totals, at 128 rows].
// At the end the totals, by row, take the place of both.
// Barriers: a __syncthreads() for each k-block, after the wait for its copies, and two around the totals.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/gemm/exl3/kernels/hadamard.cuh"
#include "ops/gemm/exl3/kernels/trellis.cuh"
#include "ptx/async_copy.cuh"

namespace samebits::exl3 {

// A decoder for a width that is known only at run time, in two parts. The first cuts a lane's run into a word
// for each pair of weights, and is short. The second is the same for every width, so a kernel needs only one
// copy of it.
//
// Each word ends with a pair's second state. Its first state ends a few bits earlier.
class PairWindows {
 public:
  // From the same run of neighbouring tiles. For the whole warp.
  template <int Tiles>
  static __device__ __forceinline__ void read(const std::byte* run, int half_bits,
                                              PairWindows (&windows)[Tiles]) {
    read_among<8, 6, 10, 12, 4, 7, 5, 16, 14, 3, 2>(run, half_bits, windows);
  }

  // As Trellis::fragment, and like it shared out between the two integer pipes.
  template <bool Mul1>
  [[nodiscard]] __device__ __forceinline__ ptx::Matrices fragment(int step, int half_bits,
                                                                  const Codebook& codebook) const {
    const int gap = (half_bits + 1) / 2;
    const std::uint32_t raise = ptx::computed_once(0x10000U >> gap);  // Or it would become a shift.
    const auto pair = [&](int index) {
      const std::uint32_t word = words_[step * kInStep + index];
      if constexpr (Mul1) return mul1_pair(word >> gap & 0xFFFF, word & 0xFFFF, false);
      return sum_pair(__dp2a_lo(word * raise, 0x0100U, 0U), __dp2a_lo(word, 0x0001U, 0U), codebook);
    };
    return {{pair(0), pair(2), pair(1), pair(3)}};
  }

 private:
  static constexpr int kInStep = 4;

  template <int HalfBits, class Stream>
  static __device__ __forceinline__ PairWindows of(const Stream& stream) {
    PairWindows windows;
#pragma unroll
    for (int pair = 0; pair < 4 * kInStep; ++pair) {
      const int end = 32 + (pair + 1) * HalfBits;
      const int word = (end - 1) / 32;
      const int after = (word + 1) * 32 - end;
      windows.words_[pair] = after == 0 ? stream.words[word]
                                        : __funnelshift_r(stream.words[word], stream.words[word - 1], after);
    }
    return windows;
  }

  template <int First, int... Rest, int Tiles>
  static __device__ __forceinline__ void read_among(const std::byte* run, int half_bits,
                                                    PairWindows (&windows)[Tiles]) {
    if constexpr (sizeof...(Rest) > 0) {
      if (half_bits != First) return read_among<Rest...>(run, half_bits, windows);
    }
    using Format = Trellis<First, Decoder::mul1>;
#pragma unroll
    for (int i = 0; i < Tiles; ++i)
      windows[i] = of<First>(Format::open(Format::load(run + i * kTileSize * First)));
  }

  std::uint32_t words_[4 * kInStep];
};

struct MmaTask {
  const std::byte* weights;  // These two point at the task's own start.
  const std::byte* input;    // Sorted by place_in_k_block.
  std::uint32_t tile_row_bytes;
  std::uint32_t input_row_bytes;
  std::int64_t input_k_block_bytes;
  bool input_is_swizzled;  // As in the ring: a k-block's 16-byte piece i of row r lies at i ^ r % 8.
  int rows;
  int k_blocks;
  int segment_k_blocks;
  int half_bits;
  Codebook codebook;
};

template <int Rows>
class MmaTile {
 public:
  // Two tile columns for each warp halve its reads of shared memory.
  static constexpr int kWarpTiles = Rows >= 64 ? 2 : 1;
  static constexpr int kThreads = 32 * kHadamardSize / kTileSize / kWarpTiles;
  static constexpr int kBlocksOnSm = Rows <= 16 ? 3 : 2;  // As far as registers go.

  static constexpr std::size_t shared_bytes(int max_half_bits) {
    return std::max<std::size_t>(kStages * stage_bytes(max_half_bits) + kParkedBytes,
                                 sizeof(float) * Rows * kTotalsPitch);
  }

  __device__ __forceinline__ MmaTile(const MmaTask& task, std::byte* shared)
      : task_(task), shared_(shared), pitch_(tile_row_pitch(task.half_bits)) {}

  // Leaves the totals in shared memory, from where each thread takes a vector of some of the rows.
  __device__ __forceinline__ void multiply() const {
    Sums totals;
    add_segments(totals);
    __syncthreads();
    lay_out_by_rows(totals);
    __syncthreads();
  }

  [[nodiscard]] __device__ __forceinline__ int own_column() const { return lane_ % kBlockLanes * kVecSize; }

  // Calls visit(row, the vector's low half, its high half) in whole warps, so there may be one row too many.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(const Visit& visit) const {
#pragma unroll 1
    for (int first = warp_ * 2; first < task_.rows; first += kThreads / kBlockLanes) {
      const int row = first + lane_ / kBlockLanes;
      const auto* vec = reinterpret_cast<const float4*>(total(row, own_column()));
      visit(row, vec[0], vec[1]);
    }
  }

  // `low` is where the low half of this thread's vector goes in the first row.
  __device__ __forceinline__ void store(float* low, std::int64_t row_stride, int to_high_half) const {
    for_each_row([&](int row, const float4& low_half, const float4& high_half) {
      if (row >= task_.rows) return;
      __stcg(reinterpret_cast<float4*>(low + row * row_stride), low_half);
      __stcg(reinterpret_cast<float4*>(low + row * row_stride + to_high_half), high_half);
    });
  }

 private:
  // Short tiles spend less time on a k-block, and need more in flight. Two blocks fit in 100 KiB up to 6
  // bits.
  static constexpr int kStages = Rows <= 16 ? 6 : Rows <= 32 ? 4 : Rows <= 64 ? 3 : 2;
  static constexpr int kPieceBytes = 16;
  static constexpr int kRowBytes = kKBlockSize * 2;
  static constexpr int kInputBytes = Rows * kRowBytes;
  static constexpr int kRowTiles = Rows / 8;
  static constexpr int kHeightStep = Rows > 64 ? Rows : std::min(Rows / 2, 16);
  static constexpr int kMaxHalfBits = 16;
  static constexpr int kTotalsPitch = kHadamardSize + 4;  // Spreads a fragment over all banks.
  // The tallest tile has no registers for most of its totals, which wait after the ring.
  static constexpr int kParkedRowTiles = Rows > 64 ? 12 : 0;
  static constexpr int kParkedBytes = sizeof(float4) * kThreads * kWarpTiles * kParkedRowTiles;

  static_assert(kHeightStep % 8 == 0 && Rows % kHeightStep == 0, "every height is whole operands of 8 rows");

  using Sums = float[kWarpTiles][kRowTiles][4];
  using Totals = float4[kWarpTiles * kRowTiles];

  // A stage holds a k-block of the rows, and then four rows of tiles, whose padding puts them in different
  // banks.
  static SAMEBITS_HD constexpr int tile_row_pitch(int half_bits) { return kHadamardSize * half_bits + 32; }
  static SAMEBITS_HD constexpr int stage_bytes(int half_bits) {
    return kInputBytes + 4 * tile_row_pitch(half_bits);
  }

  // One thread's share of the copies. Rows that do not exist keep whatever the ring held, which reaches only
  // sums that are dropped.
  class Copier {
   public:
    __device__ __forceinline__ Copier(const MmaTask& task, int pitch) : task_(task), left_(task.k_blocks) {
      const unsigned thread = threadIdx.x;
      const unsigned tile_row = thread / kTileRowThreads;
      const unsigned first_byte = thread % kTileRowThreads * kPieceBytes;
      weights_ = task.weights + std::uint64_t{tile_row} * task.tile_row_bytes + first_byte;
      weights_place_ = ptx::computed_once(kInputBytes + tile_row * pitch + first_byte);
      weight_bytes_left_ = kHadamardSize * task.half_bits - static_cast<int>(first_byte);
      const unsigned row = thread / 8;
      const unsigned piece = (task.input_is_swizzled ? thread : thread ^ row) % 8;
      input_ = task.input + std::uint64_t{row} * task.input_row_bytes + piece * kPieceBytes;
      input_place_ = ptx::computed_once(thread * kPieceBytes);
      rows_left_ = task.rows - static_cast<int>(row);
    }

    // Closes a group of copies even after the last k-block, so that groups count k-blocks.
    __device__ __forceinline__ void copy_next_k_block(std::byte* stage) {
      if (left_-- > 0) {
#pragma unroll
        for (int at = 0; at < kHadamardSize * kMaxHalfBits; at += kTileRowThreads * kPieceBytes) {
          if (at < weight_bytes_left_)
            ptx::copy_16_async(stage + weights_place_ + at, weights_ + at, kPieceBytes);
        }
#pragma unroll
        for (int row = 0; row < Rows; row += kThreads / 8) {
          if (row < rows_left_) {
            ptx::copy_16_async(stage + input_place_ + row * kRowBytes, input_ + row * task_.input_row_bytes,
                               kPieceBytes);
          }
        }
        weights_ += 4 * task_.tile_row_bytes;
        input_ += task_.input_k_block_bytes;
      }
      ptx::commit_copies();
    }

   private:
    static constexpr int kTileRowThreads = kThreads / 4;

    const MmaTask& task_;
    int left_;
    const std::byte* weights_;
    unsigned weights_place_;
    int weight_bytes_left_;
    const std::byte* input_;
    unsigned input_place_;
    int rows_left_;
  };

  template <class Visit>
  static __device__ __forceinline__ void for_each_sum(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kWarpTiles * kRowTiles * 4; ++i) visit(i / 4 / kRowTiles, i / 4 % kRowTiles, i % 4);
  }

  // Calls visit(tile, rows, four totals), wherever those wait.
  template <class Visit>
  __device__ __forceinline__ void for_each_total(Totals& totals, const Visit& visit) const {
    auto* parked = reinterpret_cast<float4*>(shared_ + kStages * stage_bytes(task_.half_bits)) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kWarpTiles * kRowTiles; ++i) {
      const bool is_parked = i < kWarpTiles * kParkedRowTiles;
      float4 four = is_parked ? parked[i * kThreads] : totals[i];
      visit(i % kWarpTiles, i / kWarpTiles, four);
      (is_parked ? parked[i * kThreads] : totals[i]) = four;
    }
  }

  __device__ __forceinline__ void add_segments(Sums& result) const {
    const int stage_size = stage_bytes(task_.half_bits);
    Copier copier(task_, pitch_);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) copier.copy_next_k_block(shared_ + stage * stage_size);
    int vacant = (kStages - 1) * stage_size;
    int current = 0;

    // Adding the first segment's sum to -0 changes nothing, not even a zero's sign.
    Totals totals = {};
    for_each_total(totals, [](int /*tile*/, int /*rows*/, float4& four) {
      four = {-0.0F, -0.0F, -0.0F, -0.0F};
    });
#pragma unroll 1
    for (int first = 0; first < task_.k_blocks; first += task_.segment_k_blocks) {
      Sums sums = {};
#pragma unroll 1
      for (int left = min(task_.segment_k_blocks, task_.k_blocks - first); left > 0; --left) {
        ptx::wait_for_copy_groups<kStages - 2>();
        __syncthreads();  // This k-block has landed, and all warps are done with the one before.
        copier.copy_next_k_block(shared_ + vacant);
        add_k_block(shared_ + current, sums);
        vacant = current;
        current = current == (kStages - 1) * stage_size ? 0 : current + stage_size;
      }
      for_each_total(totals, [&](int tile, int rows, float4& four) {
        const auto& sum = sums[tile][rows];
        four = {four.x + sum[0], four.y + sum[1], four.z + sum[2], four.w + sum[3]};
      });
    }
    for_each_total(totals, [&](int tile, int rows, const float4& four) {
      auto& total = result[tile][rows];
      total[0] = four.x, total[1] = four.y, total[2] = four.z, total[3] = four.w;
    });
  }

  __device__ __forceinline__ void add_k_block(const std::byte* stage, Sums& sums) const {
    const int record_bytes = kTileSize * task_.half_bits;
    const std::byte* run = stage + kInputBytes + lane_ % 4 * pitch_ + warp_ * kWarpTiles * record_bytes +
                           lane_ / 4 * task_.half_bits / 2 * 4;
    PairWindows windows[kWarpTiles];
    PairWindows::read(run, task_.half_bits, windows);
    add_lowest<kHeightStep>(stage, windows, sums);
  }

  // Multiplying absent rows would bind a card with slower tensor cores.
  template <int Height>
  __device__ __forceinline__ void add_lowest(const std::byte* stage, const PairWindows (&windows)[kWarpTiles],
                                             Sums& sums) const {
    if constexpr (Height < Rows) {
      if (task_.rows > Height) return add_lowest<Height + kHeightStep>(stage, windows, sums);
    }
    if (task_.codebook.mul1) return add_steps<Height, true>(stage, windows, sums);
    add_steps<Height, false>(stage, windows, sums);
  }

  template <int Height, bool Mul1>
  __device__ __forceinline__ void add_steps(const std::byte* stage, const PairWindows (&windows)[kWarpTiles],
                                            Sums& sums) const {
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      ptx::Matrices weights[2][kWarpTiles];
#pragma unroll
      for (int i = 0; i < 2 * kWarpTiles; ++i) {
        weights[i / kWarpTiles][i % kWarpTiles] = windows[i % kWarpTiles].template fragment<Mul1>(
            step + i / kWarpTiles, task_.half_bits, task_.codebook);
      }
#pragma unroll
      for (int rows = 0; rows < Height / 8; ++rows) {
        const ptx::Matrices two_steps =
            ptx::load_matrices(stage + (piece_ ^ step * 32) + rows * 8 * kRowBytes);
#pragma unroll
        for (int i = 0; i < 2 * kWarpTiles; ++i) {
          const int half = i / kWarpTiles;
          ptx::mma_16x8x16<F16>(sums[i % kWarpTiles][rows], weights[half][i % kWarpTiles],
                                two_steps.pairs[2 * half], two_steps.pairs[2 * half + 1]);
        }
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ float* total(int row, int column) const {
    return reinterpret_cast<float*>(shared_) + row * kTotalsPitch + column;
  }

  __device__ __forceinline__ void lay_out_by_rows(const Sums& totals) const {
    float* own = total(lane_ % 4 * 2, warp_ * kWarpTiles * kTileSize + lane_ / 4);
    for_each_sum([&](int tile, int rows, int i) {
      own[(rows * 8 + i % 2) * kTotalsPitch + tile * kTileSize + i / 2 * 8] = totals[tile][rows][i];
    });
  }

  const MmaTask& task_;
  std::byte* shared_;
  int pitch_;
  int lane_ = static_cast<int>(threadIdx.x % 32);
  int warp_ = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0);
  // What this lane gives to ldmatrix for the first two steps.
  unsigned piece_ = ptx::computed_once(lane_ % 8 * kRowBytes + (lane_ / 8 ^ lane_ % 8) * kPieceBytes);
};

}  // namespace samebits::exl3
