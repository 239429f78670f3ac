// The two projections on mma.sync, for any GPU and any number of rows.
//
//   all threads: cp.async --> stages --> four warps share the block's rows, and each has weights of its own
//
// Shared memory: up to 8 stages, each a k-block of rows and then of weights. In the up projection, the normed
// values and the logits then take their place.
// Barriers: one __syncthreads() for each k-block, after the wait for its copies, and two around that change.
#include <algorithm>

#include "core/launch.cuh"
#include "ops/hyper/kernels/launches.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace samebits::hyper {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kTall = 16;  // The rows of mma's first operand,
constexpr int kShort = 8;  // and of its second.
constexpr int kStep = 16;  // Its depth.
constexpr int kKBlockChunks = 8;
constexpr int kKBlockDepth = kKBlockChunks * kVecSize;
constexpr int kRowsInCopy = kThreads / kKBlockChunks;
constexpr int kUpColumns = kWarps * kShort;

template <class Layout>
__device__ __forceinline__ Layout& shared_as() {
  extern __shared__ __align__(128) std::byte product_memory[];
  return *reinterpret_cast<Layout*>(product_memory);
}

// The chains of `Rows` rows with `Weights` rows of weights, which pass through a ring in k-blocks of 64
// columns.
template <int Rows, int Weights>
class Product {
  // The rows, then the weights. Chunks are permuted, so that the eight rows of a matrix lie in different
  // banks.
  using KBlock = uint4[Rows + Weights][kKBlockChunks];
  // Few rows want many loads in flight, and many rows two blocks on an SM.
  static constexpr std::size_t kRoom = kPortableSharedBytes / (Rows == kTall ? 1 : 2);
  static constexpr int kStages = std::min<int>(kRoom / sizeof(KBlock), 8);
  static constexpr int kCopies = (Rows + Weights) / kRowsInCopy;
  static_assert(kStages >= 2, "one k-block must load while another is multiplied");
  static_assert(Rows % kRowsInCopy == 0 && Weights % (kWarps * kShort) == 0,
                "copies and warps take whole pieces");

 public:
  static constexpr int kBands = Rows / kTall;
  static constexpr int kPieces = Weights / (kWarps * kShort);  // Of a warp.
  static constexpr std::size_t kSharedBytes = kStages * sizeof(KBlock);

  // row_at(i) and weights_at(i) say where each starts. `depth` is a multiple of 16.
  template <class Half, class RowAt, class WeightsAt>
  __device__ __forceinline__ void run(const RowAt& row_at, const WeightsAt& weights_at, int depth) {
    auto& ring = shared_as<KBlock[kStages]>();
    const int own_row = static_cast<int>(threadIdx.x / kKBlockChunks);
    const int own_chunk = static_cast<int>(threadIdx.x % kKBlockChunks);
    const Half* sources[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = i * kRowsInCopy + own_row;
      sources[i] = (i < Rows / kRowsInCopy ? row_at(row) : weights_at(row - Rows)) + own_chunk * kVecSize;
    }
    const auto fetch = [&](unsigned k_block) {
      const int start = static_cast<int>(k_block) * kKBlockDepth;
      if (start + own_chunk * kVecSize < depth) {
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          ptx::copy_16_async(at(ring[k_block % kStages], i * kRowsInCopy, own_row, own_chunk),
                             sources[i] + start, sizeof(uint4));
        }
      }
      ptx::commit_copies();
    };

    ptx::wait_for_prior_kernels();
#pragma unroll 1
    for (unsigned k_block = 0; k_block < kStages - 1; ++k_block) fetch(k_block);
#pragma unroll 1
    for (unsigned k_block = 0; depth > static_cast<int>(k_block) * kKBlockDepth; ++k_block) {
      // Past this barrier the k-block has landed, and the one before it has been multiplied.
      ptx::wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      fetch(k_block + kStages - 1);
      multiply<Half>(ring[k_block % kStages], depth - static_cast<int>(k_block) * kKBlockDepth);
    }
  }

  // Calls visit(row, sums), where sums(piece) are those of the thread's two weights among the piece's eight.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      visit(i * kShort + lane() / 4, [&](int piece) {
        return float2{sums_[i / 2][piece][i % 2 * 2], sums_[i / 2][piece][i % 2 * 2 + 1]};
      });
    }
  }

  static __device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / kWarpLanes); }
  static __device__ __forceinline__ int first_in_piece() { return lane() % 4 * 2; }

 private:
  static __device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpLanes); }

  // `base` is a multiple of 8.
  static __device__ __forceinline__ uint4* at(KBlock& k_block, int base, int row, int chunk) {
    return &k_block[base + row][chunk ^ (row % kKBlockChunks)];
  }

  template <class Half>
  __device__ __forceinline__ void multiply(KBlock& k_block, int depth_left) {
    ptx::Matrices weights[kPieces];  // Of two steps.
#pragma unroll
    for (int step = 0; step < kKBlockDepth / kStep; ++step) {
      if (step * kStep >= depth_left) break;
#pragma unroll
      for (int piece = 0; piece < kPieces && step % 2 == 0; ++piece) {
        weights[piece] = ptx::load_matrices(at(k_block, Rows + (warp() * kPieces + piece) * kShort,
                                               lane() % kShort, 2 * step + lane() / kShort));
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const ptx::Matrices rows =
            ptx::load_matrices(at(k_block, band * kTall, lane() % kTall, 2 * step + lane() / kTall));
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          ptx::mma_16x8x16<Half>(sums_[band][piece], rows, weights[piece].pairs[step % 2 * 2],
                                 weights[piece].pairs[step % 2 * 2 + 1]);
        }
      }
    }
  }

  float sums_[kBands][kPieces][4] = {};
};

template <int Rows>
using Down = Product<Rows, MmaTile<Rows>::kDownColumns>;
template <int Rows>
using Up = Product<Rows, kStreams * kUpColumns>;

// Blocks that share rows are neighbours, and so find them in L2.
template <int Rows>
struct Place {
  __device__ __forceinline__ Place(const Mix& mix, unsigned across)
      : tile(static_cast<int>(blockIdx.x % across)),
        first_row(static_cast<int>(blockIdx.x / across) * Rows),
        rows(min(Rows, static_cast<int>(mix.rows) - first_row)) {}

  // The last row stands in for those that the block lacks.
  [[nodiscard]] __device__ __forceinline__ int row(int index) const {
    return first_row + min(index, rows - 1);
  }

  int tile;
  int first_row;
  int rows;
};

// A block takes stream blockIdx.y. The `columns` are the rows of `down`, and then any of `inject`.
template <class Half, int Rows>
__global__ void __launch_bounds__(kThreads) down_by_mma(Mix mix, int columns) {
  constexpr int kColumns = MmaTile<Rows>::kDownColumns;
  ptx::allow_next_kernel();
  const Place<Rows> place(mix, ceil_div(columns, kColumns));
  const int stream = static_cast<int>(blockIdx.y);
  Down<Rows> product;
  product.template run<Half>(
      [&](int i) { return mix.normed.row<const Half>(place.row(i)) + stream * mix.width; },
      [&](int i) {
        const int column = min(place.tile * kColumns + i, columns - 1);
        return (column < mix.rank ? mix.down.row<const Half>(column)
                                  : mix.inject.row<const Half>(column - mix.rank)) +
               stream * mix.width;
      },
      mix.width);
  product.for_each_row([&](int row, const auto& sums) {
#pragma unroll
    for (int piece = 0; piece < Down<Rows>::kPieces; ++piece) {
      const int column = place.tile * kColumns + (Down<Rows>::warp() * Down<Rows>::kPieces + piece) * kShort +
                         Down<Rows>::first_in_piece();
      if (row < place.rows && column < columns)
        *reinterpret_cast<float2*>(mix.sums_of(place.first_row + row, stream) + column) = sums(piece);
    }
  });
}

// A warp takes 8 columns of the output, with a piece for each stream's logits.
template <class Half, int Rows>
__global__ void __launch_bounds__(kThreads) up_by_mma(Mix mix) {
  ptx::allow_next_kernel();
  const Place<Rows> place(mix, mix.width / kUpColumns);
  const int first_column = place.tile * kUpColumns;
  Up<Rows> product;
  product.template run<Half>([&](int i) { return mix.low.row<const Half>(place.row(i)); },
                             [&](int i) {
                               const int stream = i / kShort % kStreams;
                               return mix.up.row<const Half>(stream * mix.width + first_column +
                                                             i / (kStreams * kShort) * kShort + i % kShort);
                             },
                             mix.rank);

  // The logits and the normed values meet in the ring's place, so that the gates' long arithmetic is not
  // unrolled.
  struct Operands {
    uint4 normed[Rows][kStreams][kUpColumns / kVecSize];
    float logits[Rows][kStreams][kUpColumns];
  };
  static_assert(sizeof(Operands) <= Up<Rows>::kSharedBytes, "they must fit in the ring's place");
  auto& operands = shared_as<Operands>();
  __syncthreads();
  constexpr int kChunks = kUpColumns / kVecSize;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < place.rows * kStreams * kChunks; i += kThreads) {
    const unsigned row = i / (kStreams * kChunks);
    const unsigned stream = i / kChunks % kStreams;
    ptx::copy_16_async(&operands.normed[row][stream][i % kChunks],
                       mix.normed.row<Half>(place.first_row + row) + stream * mix.width + first_column +
                           i % kChunks * kVecSize,
                       sizeof(uint4));
  }
  // Rows are rotated against each other, to spread them over the banks.
  const auto logit = [&](int row, int stream, int column) -> float& {
    return operands.logits[row][stream][(column + row * kShort) % kUpColumns];
  };
  product.for_each_row([&](int row, const auto& sums) {
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      reinterpret_cast<float2&>(logit(row, stream, Up<Rows>::warp() * kShort + Up<Rows>::first_in_piece())) =
          sums(stream);
    }
  });
  ptx::wait_for_all_copies();
  __syncthreads();
  const int column = static_cast<int>(threadIdx.x % kUpColumns);
#pragma unroll 1
  for (int row = Up<Rows>::warp(); row < place.rows; row += kWarps) {
    float logits[kStreams];
    float normed[kStreams];
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      logits[stream] = logit(row, stream, column);
      normed[stream] = widen(reinterpret_cast<const Half*>(operands.normed[row][stream])[column]);
    }
    store_float(mix.out.row(place.first_row + row), mix.out.dtype, first_column + column,
                gated_mean(logits, normed));
  }
}

template <class Half, int Rows>
void launch_products(const Mix& mix, const Launch& launch) {
  const int columns = mix.rank + static_cast<int>(mix.inject.rows);
  launch_kernel<down_by_mma<Half, Rows>>(
      {.blocks = dim3(MmaTile<Rows>::down_blocks(mix.rows, columns) / kStreams, kStreams),
       .threads = dim3(kThreads),
       .shared_bytes = Down<Rows>::kSharedBytes},
      launch.stream, mix, columns);
  launch_gates(mix.gates(), launch);
  launch_kernel<up_by_mma<Half, Rows>>({.blocks = dim3(ceil_div(mix.rows, Rows) * (mix.width / kUpColumns)),
                                        .threads = dim3(kThreads),
                                        .shared_bytes = Up<Rows>::kSharedBytes},
                                       launch.stream, mix);
}

}  // namespace

template <int Rows>
void launch_mma_products(const Mix& mix, const Launch& launch) {
  (mix.down.dtype == DType::f16 ? launch_products<F16, Rows> : launch_products<Bf16, Rows>)(mix, launch);
}

template void launch_mma_products<16>(const Mix&, const Launch&);
template void launch_mma_products<64>(const Mix&, const Launch&);

}  // namespace samebits::hyper
