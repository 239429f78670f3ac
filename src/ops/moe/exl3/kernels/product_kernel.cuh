// FC1 or FC2 of EXL3 experts. Persistent blocks take turns at tasks: one expert's rows by 256 columns.
//
//   warp 16 finds tasks --> queue --+--> warp 17 copies weights --+--> ring --> warps 0-15 each decode 16
//                                   +--> warp 18 copies rows -----+             columns, for all the rows
//                                   +--> warp 19 stores a tall tile <------------------+
//
// Shared memory: [queue and barriers] [a TallTile, if tall] [stages of rows] [stages of weights].
// Barriers: a stage is `full` after both loaders' arrivals and their bytes, and `empty` after every math
// thread's. A batch of the queue is `full` after warp 16's lanes, and `empty` after all its readers. Numbered
// barrier 2 hands the tile to warp 19, and `tile_empty` hands it back. Number 1 joins the warps that activate
// it. Where FC1 gathers, warps 0-15 hand over a finished share in the same way, warp 19 counts it in global
// memory, and warp 18 waits for that count before it copies a task's rows.
#pragma once

#include <algorithm>

#include "core/gpu.hpp"
#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/trellis.cuh"
#include "ops/moe/exl3/kernels/gather.cuh"
#include "ops/moe/exl3/kernels/layer.hpp"
#include "ops/moe/exl3/kernels/tall_tile.cuh"
#include "ops/moe/exl3/kernels/tasks.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/wgmma.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace samebits::exl3_moe {

inline constexpr int kMathWarps = kTaskColumns / exl3::kTileSize;
inline constexpr int kMathThreads = kMathWarps * 32;
inline constexpr int kPlanningWarp = kMathWarps;
inline constexpr int kWeightsWarp = kMathWarps + 1;
inline constexpr int kRowsWarp = kMathWarps + 2;
inline constexpr int kStoringWarp = kMathWarps + 3;
inline constexpr int kMathBarrier = 1;
inline constexpr int kTileFullBarrier = 2;
inline constexpr int kProductThreads = kMathThreads + ptx::kWarpgroupThreads;
inline constexpr int kMaxStages = 16;

// A k-block of weights lies as four rows of 16 tiles. The padding puts their runs in different banks.
__host__ __device__ constexpr int tile_row_pitch(int half_bits) { return kTaskColumns * half_bits + 32; }

// The widest expert decides how many stages fit.
struct Ring {
  int stages;
  unsigned first_weights;  // In bytes from the start of shared memory.
  unsigned weight_bytes;   // For each stage.

  [[nodiscard]] __host__ __device__ unsigned weights(int stage) const {
    return first_weights + stage * weight_bytes;
  }
  [[nodiscard]] std::size_t shared_bytes() const { return weights(stages); }
};

struct alignas(16) ProductControl {
  TaskQueue queue;
  ptx::StageBarriers stages[kMaxStages];
  ptx::Barrier tile_empty;

  // For one thread.
  __device__ __forceinline__ void init(bool is_tall) {
    constexpr int kLoaders = 2;
    queue.init(kMathThreads + kLoaders + (is_tall ? 32 : 0));
    tile_empty.init(1);
    for (ptx::StageBarriers& stage : stages) {
      stage.full.init(kLoaders);
      stage.empty.init(kMathThreads);
    }
    ptx::publish_barriers();
  }
};

template <int Rows>
struct ProductMemory {
  static constexpr bool kIsTall = Rows >= kTallRows;
  // Decoding is bound by its count of instructions, and a stage costs about 25. The totals leave a tall tile
  // no room to spread those.
  static constexpr int kStageKBlocks = kIsTall ? 1 : 4;
  static constexpr unsigned kTile = round_up(unsigned{sizeof(ProductControl)}, 128U);
  static constexpr unsigned kInputs =
      round_up(kTile + (kIsTall ? unsigned{sizeof(TallTile<Rows>)} : 0), 1024U);
  static constexpr unsigned kInputBytes = Rows * kKBlockRowBytes;
  static_assert(kInputs + 3 * (kInputBytes + 4 * tile_row_pitch(8)) <= kMaxSharedBytes,
                "a tall tile must leave room for three stages at 4 bits");
  static_assert(kInputBytes % 1024 == 0, "rows must start on a period of the swizzle");

  std::byte* start;

  static Ring ring_for(const Experts& experts) {
    const unsigned weight_bytes = kStageKBlocks * 4 * tile_row_pitch(experts.max_half_bits);
    const int stages =
        std::min<int>(kMaxStages / kStageKBlocks,
                      (kMaxSharedBytes - kInputs) / (kStageKBlocks * kInputBytes + weight_bytes));
    return {stages, kInputs + stages * kStageKBlocks * kInputBytes, weight_bytes};
  }

  [[nodiscard]] __device__ __forceinline__ ProductControl& control() const {
    return *reinterpret_cast<ProductControl*>(start);
  }
  [[nodiscard]] __device__ __forceinline__ TallTile<Rows>& tile() const {
    return *reinterpret_cast<TallTile<Rows>*>(start + kTile);
  }
  [[nodiscard]] __device__ __forceinline__ std::byte* input(int k_block) const {
    return start + (kInputs + k_block * kInputBytes);
  }
};

// Weights and rows have a thread each, so that weights can set out before the rows exist.
template <int Rows>
class Loader {
 public:
  __device__ __forceinline__ Loader(ProductMemory<Rows> memory, const Ring& ring)
      : memory_(memory), ring_(ring) {}

  __device__ __forceinline__ void load_weights() {
    memory_.control().queue.template for_each<false>(batch_, [&](const Task& task, int k_blocks) {
      if (kIsTall && task.is_share) return;
      fill_stages(task, k_blocks,
                  WeightSource{task.weights, task.tile_row_bytes,
                               static_cast<std::uint32_t>(task.columns * task.half_bits),
                               tile_row_pitch(task.half_bits)});
    });
  }

  __device__ __forceinline__ void load_rows(const Layer& layer, const Product& product) {
    memory_.control().queue.template for_each<false>(batch_, [&](const Task& task, int k_blocks) {
      if (kIsTall && task.is_share) return;
      if (kIsTall && product.gathers) Shares(layer, task).wait_for_all();
      fill_stages(task, k_blocks,
                  RowSource{task.input, static_cast<std::uint32_t>(task.rows * kKBlockRowBytes), product});
    });
  }

 private:
  static constexpr bool kIsTall = ProductMemory<Rows>::kIsTall;
  static constexpr int kNumKBlocks = ProductMemory<Rows>::kStageKBlocks;

  struct WeightSource {
    const std::byte* next;
    std::uint32_t stride;
    std::uint32_t row_bytes;
    int pitch;

    [[nodiscard]] __device__ __forceinline__ std::uint32_t k_block_bytes() const { return 4 * row_bytes; }
  };

  struct RowSource {
    const std::byte* next;
    std::uint32_t bytes;
    const Product& product;

    [[nodiscard]] __device__ __forceinline__ std::uint32_t k_block_bytes() const { return bytes; }
  };

  // No stage holds k-blocks of two segments.
  template <class Source>
  __device__ __forceinline__ void fill_stages(const Task& task, int k_blocks, Source source) {
    const std::uint32_t bytes = source.k_block_bytes();
    const int segment_k_blocks = task.segment_k_blocks;
#pragma unroll 1
    for (int in_segment = 0; k_blocks > 0; stage_.advance(ring_.stages)) {
      if (in_segment == 0) in_segment = min(k_blocks, segment_k_blocks);
      const int count = min(in_segment, kNumKBlocks);
      ptx::StageBarriers& barriers = memory_.control().stages[stage_.index];
      barriers.empty.wait(stage_.lap ^ 1);
#pragma unroll 1
      for (int place = 0; place < count; ++place) fetch_k_block(source, place, barriers.full);
      barriers.full.arrive_expecting(count * bytes);
      in_segment -= count;
      k_blocks -= count;
    }
  }

  __device__ __forceinline__ void fetch_k_block(WeightSource& weights, int place,
                                                ptx::Barrier& landed) const {
    // An expert that fills tall tiles tends to have several, which find its weights in L2.
    constexpr ptx::Eviction kEviction = Rows >= kTallRows ? ptx::Eviction::normal : ptx::Eviction::first;
    std::byte* target = memory_.start + ring_.weights(stage_.index) + place * 4 * weights.pitch;
#pragma unroll
    for (int row = 0; row < 4; ++row, weights.next += weights.stride)
      ptx::load_bytes(target + row * weights.pitch, weights.next, weights.row_bytes, landed, kEviction);
  }

  // The rest of a tile keeps whatever it held, which reaches only sums that are dropped.
  __device__ __forceinline__ void fetch_k_block(RowSource& rows, int place, ptx::Barrier& landed) const {
    ptx::load_bytes(memory_.input(stage_.index * kNumKBlocks + place), rows.next, rows.bytes, landed);
    rows.next += rows.product.k_block_bytes;
  }

  ProductMemory<Rows> memory_;
  const Ring& ring_;
  ptx::Stage batch_;
  ptx::Stage stage_;
};

// Adds a k-block to the sums with mma.sync. A row's sums never meet another row's, and mma.sync rounds as
// wgmma does, so the height changes no bit.
template <int Height, class WeightDecoder, class Stream>
__device__ __forceinline__ void add_by_warp(ptx::Fragment<Height>& sums, const std::byte* rows,
                                            const WeightDecoder& decoder, const Stream& stream) {
  constexpr int kTiles = Height / 8;
  auto& tiles = reinterpret_cast<float(&)[kTiles][4]>(sums.values);
  const unsigned lane = threadIdx.x % 32;
  const unsigned piece = lane % 8 * kKBlockRowBytes + (lane / 8 ^ lane % 8) * 16;
  ptx::Matrices two_steps[kTiles];
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const ptx::Matrices weights = decoder.fragment(stream, step);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if (step % 2 == 0)
        two_steps[i] = ptx::load_matrices(rows + (piece ^ step * 32) + i * 8 * kKBlockRowBytes);
      ptx::mma_16x8x16<F16>(tiles[i], weights, two_steps[i].pairs[step % 2 * 2],
                            two_steps[i].pairs[step % 2 * 2 + 1]);
    }
  }
}

// ptxas refuses a wgmma whose sums outgrow the registers that the kernel is launched with.
template <int Height>
__device__ __forceinline__ void start_step(ptx::Fragment<Height>& sums, const ptx::Matrices& weights,
                                           ptx::SwizzledRows rows, bool keep) {
  if constexpr (Height <= kTallRows) {
    ptx::wgmma_step(sums, weights, rows, keep);
  } else {
    constexpr int kFirst = 64;
    ptx::wgmma_step(reinterpret_cast<ptx::Fragment<kFirst>&>(sums), weights, rows, keep);
    ptx::wgmma_step(reinterpret_cast<ptx::Fragment<Height - kFirst>&>(sums.values[kFirst / 2]), weights,
                    rows.skip_rows(kFirst), keep);
  }
}

// As add_by_warp(), with wgmma. While it runs, the scheduler's other three warps decode.
template <int Height, class WeightDecoder, class Stream>
__device__ __forceinline__ void add_by_warpgroup(ptx::Fragment<Height>& sums, ptx::SwizzledRows rows,
                                                 bool keep, const WeightDecoder& decoder,
                                                 const Stream& stream) {
  constexpr int kAtOnce = Height <= 80 ? 4 : Height <= 112 ? 2 : 1;  // As registers allow.
#pragma unroll
  for (int step = 0; step < 4; step += kAtOnce) {
    ptx::Matrices weights[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) weights[i] = decoder.fragment(stream, step + i);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      start_step(sums, weights[i], rows + (step + i) * ptx::kWgmmaStepBytes, keep || step + i > 0);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }
}

// Where this lane's run lies in a k-block, as exl3::Trellis places it.
__device__ __forceinline__ unsigned own_run(unsigned half_bits) {
  const unsigned thread = threadIdx.x;
  return thread % 4 * tile_row_pitch(static_cast<int>(half_bits)) + thread / 32 * 16 * half_bits +
         thread % 32 / 4 * half_bits / 2 * 4;
}

template <int Rows>
class RingReader {
 public:
  __device__ __forceinline__ RingReader(ProductMemory<Rows> memory, const Ring& ring,
                                        const exl3::Codebook& codebook)
      : memory_(memory), ring_(ring), codebook_(codebook) {}

  // The main loop, over one segment. There is at least one k-block.
  template <int HalfBits, exl3::Decoder Kind, int Height>
  __device__ __forceinline__ void sum(unsigned run, int k_blocks, ptx::Fragment<Height>& sums) {
    using Format = exl3::Trellis<HalfBits, Kind>;
    if constexpr (Rows >= kTallRows) {
      sum_by_warpgroup<Format>(run, k_blocks, sums);
    } else {
      sum_by_warp<Format>(run, k_blocks, sums);
    }
  }

  // Hands back each stage of a tall tile as it arrives.
  __device__ __forceinline__ void skip(int k_blocks) {
#pragma unroll 1
    for (; k_blocks > 0; --k_blocks, stage_.advance(ring_.stages)) {
      barriers().full.wait(stage_.lap);
      barriers().empty.arrive();
    }
  }

 private:
  template <class Format>
  [[nodiscard]] __device__ __forceinline__ auto load(unsigned run, int place) const {
    return Format::load(memory_.start + (ring_.weights(stage_.index) + run) +
                        place * 4 * tile_row_pitch(Format::kHalfBits));
  }

  [[nodiscard]] __device__ __forceinline__ ptx::StageBarriers& barriers() const {
    return memory_.control().stages[stage_.index];
  }

  template <class Format, int Height>
  __device__ __forceinline__ void sum_by_warp(unsigned run, int k_blocks, ptx::Fragment<Height>& sums) {
    constexpr int kNumKBlocks = ProductMemory<Rows>::kStageKBlocks;
    const exl3::TensorDecoder<Format> decoder(codebook_);
    sums = {};
    ptx::StageBarriers* held = nullptr;
    int left = k_blocks;
#pragma unroll 1
    do {
      barriers().full.wait(stage_.lap);
      auto words = load<Format>(run, 0);
      // An arrival can overtake an ldmatrix, which then reads the refill. The compiler would move the two
      // together, so a stage is kept until the next one's turn.
      if (left < k_blocks) held->empty.arrive();
#pragma unroll
      for (int i = 0; i < kNumKBlocks; ++i) {
        if (i > 0 && i >= left) break;
        const auto stream = Format::open(words);
        if (i + 1 < kNumKBlocks) words = load<Format>(run, i + 1);
        add_by_warp(sums, memory_.input(stage_.index * kNumKBlocks + i), decoder, stream);
      }
      held = &barriers();
      stage_.advance(ring_.stages);
      left -= kNumKBlocks;
    } while (left > 0);
    held->empty.arrive();
  }

  template <class Format, int Height>
  __device__ __forceinline__ void sum_by_warpgroup(unsigned run, int k_blocks, ptx::Fragment<Height>& sums) {
    const exl3::PlainDecoder<Format> decoder(codebook_);
    int left = k_blocks;
    // A loop that could be skipped would need sums to start from, and the compiler would set them amid
    // wgmmas.
#pragma unroll 1
    do {
      barriers().full.wait(stage_.lap);
      const auto rows = ptx::SwizzledRows::at(memory_.input(0)).skip_rows(stage_.index * Rows);
      add_by_warpgroup(sums, rows, left < k_blocks, decoder, Format::open(load<Format>(run, 0)));
      barriers().empty.arrive();
      stage_.advance(ring_.stages);
    } while (--left > 0);
    sums.pin();
  }

  ProductMemory<Rows> memory_;
  const Ring& ring_;
  const exl3::Codebook& codebook_;
  ptx::Stage stage_;
};

// For each task, a math warp picks a tile and a decoder, adds the segments and stores.
template <int Rows, exl3::Decoder Kind>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const Layer& layer, ProductMemory<Rows> memory, const Ring& ring)
      : layer_(layer), memory_(memory), reader_(memory, ring, layer.experts.codebook) {}

  __device__ __forceinline__ void multiply() {
    memory_.control().queue.template for_each<true>(
        batch_, [&](const Task& task, int k_blocks) __attribute__((always_inline)) {
          if (kIsTall && uniform(task.is_share ? 1 : 0) != 0) return gather(task);
          const int half_bits = uniform(task.half_bits);
          const int rows = half_bits == 6 || half_bits == 8 ? uniform(task.rows) : Rows;
          // A layer's last task may have half of the columns.
          if (kIsTall && uniform(task.columns - static_cast<int>(threadIdx.x / 32) * exl3::kTileSize) <= 0) {
            reader_.skip(k_blocks);
            await_tile();
          } else {
            in_tile_for<kHeightStep>(rows, {task, k_blocks, half_bits, own_run(half_bits)});
          }
          if constexpr (kIsTall) hand_over(task);
        });
  }

 private:
  static constexpr bool kIsTall = ProductMemory<Rows>::kIsTall;
  // At widths 3 and 4, a block takes the lowest tile that holds it. The others have only the tallest.
  static constexpr int kHeightStep = Rows <= kShortRows ? 8 : 16;

  struct Job {
    const Task& task;
    int k_blocks;
    int half_bits;
    unsigned run;
  };

  template <int Height>
  __device__ __forceinline__ void in_tile_for(int rows, const Job& job) {
    if constexpr (Height < Rows) {
      if (rows > Height) return in_tile_for<Height + kHeightStep>(rows, job);
    }
    const int segment_k_blocks = uniform(job.task.segment_k_blocks);
    // Unless they are set, every height's registers count as in use from one task to the next.
    ptx::Fragment<Height> sums{};
    ptx::Fragment<Height> totals{};
    sums.pin();
#pragma unroll 1
    for (int first = 0;;) {
      const int count = min(segment_k_blocks, job.k_blocks - first);
      if constexpr (Height < Rows) {
        sum_segment<6, 8>(job, count, sums);
      } else if constexpr (Kind == exl3::Decoder::mul1) {
        sum_segment<6, 8, 4, 10, 12, 5, 7, 3, 2, 14, 16>(job, count, sums);
      } else {
        sum_segment<6, 8, 4, 10, 12, 2, 14, 16>(job, count, sums);
      }
      if (first > 0) add_totals(totals, sums);
      first += count;
      if (first == job.k_blocks) break;
      keep_totals(sums, totals);
    }
    if constexpr (kIsTall) {
      await_tile();
      memory_.tile().put(sums);
    } else {
      store(job.task, sums);
    }
  }

  template <int HalfBits, int... Others, int Height>
  __device__ __forceinline__ void sum_segment(const Job& job, int k_blocks, ptx::Fragment<Height>& sums) {
    if constexpr (sizeof...(Others) > 0) {
      if (job.half_bits != HalfBits) return sum_segment<Others...>(job, k_blocks, sums);
    }
    reader_.template sum<HalfBits, Kind>(job.run, k_blocks, sums);
  }

  // As many of a thread's totals as fit beside its sums stay in registers.
  template <int Height>
  static constexpr int kTotalsInRegisters = std::clamp(72 - Height / 2, 0, Height / 2);

  __device__ __forceinline__ void await_tile() const { memory_.control().tile_empty.wait(tile_lap_ ^ 1); }

  // The storing warp counts the share, so that these need not wait for their stores.
  __device__ __forceinline__ void gather(const Task& share) {
    gather_share(layer_, share);
    await_tile();
    pass_tile();
  }

  __device__ __forceinline__ void pass_tile() {
    ptx::arrive_numbered<kMathThreads + 32>(kTileFullBarrier);
    tile_lap_ ^= 1;
  }

  __device__ __forceinline__ void hand_over(const Task& task) {
    if (uniform(static_cast<int>(task.ending)) == static_cast<int>(Ending::activate)) {
      memory_.tile().activate(layer_, task, [] { ptx::sync_numbered<kMathThreads>(kMathBarrier); });
    } else {
      ptx::publish_to_async_readers();
    }
    pass_tile();
  }

  template <int Height>
  __device__ __forceinline__ void keep_totals(const ptx::Fragment<Height>& sums,
                                              ptx::Fragment<Height>& totals) const {
    constexpr int kInRegisters = kTotalsInRegisters<Height>;
#pragma unroll
    for (int i = 0; i < kInRegisters; ++i) totals.values[i] = sums.values[i];
    if constexpr (kInRegisters < Height / 2) {
      await_tile();
#pragma unroll
      for (int i = kInRegisters; i < Height / 2; i += 4)
        memory_.tile().totals(i) = {sums.values[i], sums.values[i + 1], sums.values[i + 2],
                                    sums.values[i + 3]};
    }
  }

  template <int Height>
  __device__ __forceinline__ void add_totals(const ptx::Fragment<Height>& totals,
                                             ptx::Fragment<Height>& sums) const {
#pragma unroll
    for (int i = 0; i < Height / 2; i += 4) {
      const float4 four = i < kTotalsInRegisters<Height> ? float4{totals.values[i], totals.values[i + 1],
                                                                  totals.values[i + 2], totals.values[i + 3]}
                                                         : memory_.tile().totals(i);
      sums.values[i] += four.x;
      sums.values[i + 1] += four.y;
      sums.values[i + 2] += four.z;
      sums.values[i + 3] += four.w;
    }
  }

  template <int Height>
  static __device__ __forceinline__ void store(const Task& task, const ptx::Fragment<Height>& sums) {
    const unsigned thread = ptx::computed_once(threadIdx.x);
    const auto column = static_cast<int>(thread / 32 * exl3::kTileSize + thread % 32 / 4);
    const auto first_row = static_cast<int>(thread % 4 * 2);
    const int rows = column < task.columns ? task.rows - first_row : 0;
    const int stride = task.sums_stride;
    float* target = task.sums + (first_row * stride + column);
#pragma unroll
    for (int i = 0; i < Height / 2; ++i) {
      const int row = i / 4 * 8 + i % 2;
      if (row < rows) __stcg(target + row * stride + i / 2 % 2 * 8, sums.values[i]);
    }
  }

  const Layer& layer_;
  ProductMemory<Rows> memory_;
  RingReader<Rows> reader_;
  ptx::Stage batch_;
  std::uint32_t tile_lap_ = 0;
};

// For a whole warp, which always elects the same lane.
template <int Rows>
__device__ __forceinline__ void store_tiles(const Layer& layer, const Product& product,
                                            const ProductMemory<Rows>& memory) {
  ptx::Stage batch;
  memory.control().queue.template for_each<true>(batch, [&](const Task& task, int /*k_blocks*/) {
    ptx::meet_numbered(kTileFullBarrier, kMathThreads + 32);
    if (ptx::elect_one()) {
      if (!task.is_share && task.ending != Ending::activate) memory.tile().store(task, product.columns);
      memory.control().tile_empty.arrive();
      if (task.is_share) Shares(layer, task).add_one();
    }
    __syncwarp();
  });
  ptx::wait_for_stores();
}

template <int Rows, exl3::Decoder Kind>
__device__ __forceinline__ void take_role(const Layer& layer, const Product& product, const Ring& ring,
                                          const ProductMemory<Rows>& memory) {
  constexpr bool kMovesRegisters = Rows >= kTallRows;
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (warp < kMathWarps) {
    if constexpr (kMovesRegisters) ptx::grow_registers<112>();
    if (kMovesRegisters && product.gathers) ptx::wait_for_prior_kernels();
    return Multiplier<Rows, Kind>(layer, memory, ring).multiply();
  }
  if constexpr (kMovesRegisters) ptx::shrink_registers<32>();
  if (warp == kPlanningWarp) {
    // Only FC1 can start before the packing is finished.
    if (product.is_fc1) ptx::wait_for_prior_kernels();
    ptx::Stage batch;
    return memory.control().queue.template write<Rows >= kTallRows>(layer, product, batch);
  }
  if constexpr (Rows >= kTallRows) {
    if (warp == kStoringWarp) return store_tiles(layer, product, memory);
  }
  if (!ptx::elect_one()) return;
  if (warp == kWeightsWarp) Loader<Rows>(memory, ring).load_weights();
  if (warp == kRowsWarp) {
    ptx::wait_for_prior_kernels();
    ptx::allow_next_kernel();
    Loader<Rows>(memory, ring).load_rows(layer, product);
  }
}

// Short tiles leave registers for the row phases' blocks to wait beside them.
template <int Rows, exl3::Decoder Kind>
__global__ void __maxnreg__(Rows >= kTallRows ? 96 : 80)
    product_kernel(const __grid_constant__ Layer layer, const __grid_constant__ Product product,
                   const __grid_constant__ Ring ring) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const ProductMemory<Rows> memory{ptx::computed_once(shared_memory)};
  if (threadIdx.x == 0) memory.control().init(Rows >= kTallRows);
  __syncthreads();

  take_role<Rows, Kind>(layer, product, ring, memory);
}

template <int Rows>
void launch_product(const Layer& layer, const Product& product, const Launch& launch) {
  const Ring ring = ProductMemory<Rows>::ring_for(layer.experts);
  const Grid grid{static_cast<unsigned>(usable_sms(launch)), kProductThreads, ring.shared_bytes()};
  using enum exl3::Decoder;
  if (layer.experts.codebook.mul1)
    return launch_kernel<product_kernel<Rows, mul1>>(grid, launch.stream, layer, product, ring);
  if constexpr (Rows == kShortRows) {
    if (layer.experts.codebook.is_mcg())
      return launch_kernel<product_kernel<Rows, mcg>>(grid, launch.stream, layer, product, ring);
  }
  launch_kernel<product_kernel<Rows, summing>>(grid, launch.stream, layer, product, ring);
}

}  // namespace samebits::exl3_moe
