// How a warp gets the k-blocks of one tile column. A loader's walk<Format>() calls use(run, i) for i = 0 ..
// count - 1 in order, and meanwhile() once before the first use. The count is at least 1.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/gemm/exl3/kernels/loading.cuh"
#include "ops/gemm/exl3/kernels/tensor_decoder.cuh"
#include "ptx/async_copy.cuh"

namespace samebits::exl3 {

// The k-blocks that are asked into L2 ahead of their loads, where a block has too few warps to hide DRAM's
// latency.
inline constexpr int kPrefetchKBlocks = 4;

struct ColumnSegment {
  int tile;
  int first_k_block;
  int k_blocks;
};

// From global memory straight to registers, which takes the fewest instructions.
template <bool FewWarps>
class RegisterLoader {
 public:
  static constexpr bool kFewWarps = FewWarps;

  // Only Hopper has a kernel for many warps. With them, mul1's shared shifts leave nothing to gain.
  template <class Format>
  using Decoder =
      DecoderOf<Format, !FewWarps && !(Format::kKind == exl3::Decoder::mul1 && Format::kSharesShifts)>;

  __device__ __forceinline__ RegisterLoader(const Weights& weights, const ColumnSegment& column,
                                            std::byte* /*ring*/)
      : runs_(weights, column.first_k_block, column.tile), count_(column.k_blocks) {}

  template <class Format, class Meanwhile, class Use>
  __device__ __forceinline__ void walk(const Meanwhile& meanwhile, const Use& use) const {
    // Even and odd runs share sectors, so one prefetch covers two k-blocks.
    const int ahead = kPrefetchKBlocks + static_cast<int>(threadIdx.x / 4 % 2);
    LoadAhead<2>::walk(
        count_, [&](int k_block) { return Format::load(runs_[k_block]); }, meanwhile,
        [&](const typename Format::Run& run, int k_block) {
          if (FewWarps && (k_block % 2 == 0 || Format::kWords > 4))
            ptx::prefetch_to_l2(runs_[min(k_block + ahead, count_ - 1)]);
          use(run, k_block);
        });
  }

 private:
  RunColumn runs_;
  int count_;
};

// Through a ring in shared memory that is the warp's own. More k-blocks are under way than registers would
// hold.
class RingLoader {
 public:
  static constexpr bool kFewWarps = true;

  template <class Format>
  using Decoder = TensorDecoder<Format>;

  static SAMEBITS_HD constexpr int ring_bytes(int half_bits) { return kPairs * 8 * pitch(half_bits); }

  __device__ __forceinline__ RingLoader(const Weights& weights, const ColumnSegment& column, std::byte* ring)
      : ring_(ring), k_block_bytes_(ptx::computed_once(weights.k_block_bytes)), count_(column.k_blocks) {
    const unsigned lane = threadIdx.x % 32;
    source_ = ptx::computed_once_global(
        weights.data + std::uint64_t{column.first_k_block * 4 + lane / 8} * (k_block_bytes_ / 4) +
        (column.tile * weights.record_bytes() + lane % 8 * 16));
  }

  template <class Format, class Meanwhile, class Use>
  __device__ __forceinline__ void walk(const Meanwhile& meanwhile, const Use& use) const {
    constexpr int kPitch = pitch(Format::kHalfBits);
    constexpr int kPairBytes = 8 * kPitch;
    const unsigned lane = threadIdx.x % 32;
    std::byte* target = ring_ + ptx::computed_once(lane / 8 * kPitch + lane % 8 * 16);
    const std::byte* own_run = ring_ + ptx::computed_once(Format::run_offset(kPitch));
    const auto fill = [&](int place, int first) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int piece = 0; piece < Format::kHalfBits; piece += 8) {
          if (first + i < count_ && piece + lane % 8 < Format::kHalfBits) {
            ptx::copy_16_async(
                target + place + i * 4 * kPitch + piece * 16,
                source_ + std::uint64_t{k_block_bytes_} * static_cast<unsigned>(first + i) + piece * 16, 16);
          }
        }
      }
      ptx::commit_copies();
    };
    const auto await_pair = [] {
      ptx::wait_for_copy_groups<kPairs - 2>();
      __syncwarp();  // All lanes are also done with the pair before.
    };
    __syncwarp();  // And with the column before.
#pragma unroll
    for (int pair = 0; pair < kPairs - 1; ++pair) fill(pair * kPairBytes, 2 * pair);
    meanwhile();
    int place = 0;
    int free_place = (kPairs - 1) * kPairBytes;
    int first = 0;
#pragma unroll 1
    for (; first + 1 < count_; first += 2) {
      await_pair();
      const typename Format::Run runs[] = {Format::load(own_run + place),
                                           Format::load(own_run + place + 4 * kPitch)};
      fill(free_place, first + 2 * (kPairs - 1));
      use(runs[0], first);
      use(runs[1], first + 1);
      free_place = place;
      place = place == (kPairs - 1) * kPairBytes ? 0 : place + kPairBytes;
    }
    if (first < count_) {
      await_pair();
      use(Format::load(own_run + place), first);
    }
  }

 private:
  static constexpr int kPairs = 3;  // Of k-blocks. More are slower.

  // From one tile to the next. The gap spreads loads of several words over the banks.
  static SAMEBITS_HD constexpr int pitch(int half_bits) {
    return 16 * half_bits + (half_bits % 4 == 0 ? 32 : 0);
  }

  std::byte* ring_;
  const std::byte* source_;
  std::uint32_t k_block_bytes_;
  int count_;
};

}  // namespace samebits::exl3
