// Paged attention on mma.sync. A block takes one bundle of a request's queries, for one KV head, through a
// run of whole segments. If it walks, the run is all of them and it merges them as it goes. If the keys are
// split, it takes one piece of them and leaves each segment's sums for merge_partials.
//
//   narrow:  warps 4-7 copy tiles of 64 keys --> stages --> warps 0-3 share 16 queries
//   wide:    all 8 warps copy                --> stages --> each of them, or each pair, takes 16 queries
//
// For FusedAttention, a narrow block also starts with RoPE and the cache write, and ends a walk with the gate
// and the quantizer.
//
// Shared memory: [the bundle] [queries] [barriers] [what slices exchange] [stages of keys and values].
// Barriers: a stage's `keys` and `values` end once all their copies have landed. Numbered barrier 1 joins the
// multiplying warps at each exchange and after each tile; in a narrow block they then arrive at `empty`.
// Numbered barrier 2 joins the loaders once they have cached new tokens.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "ops/attention/kernels/block.cuh"
#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/kernels/merge.cuh"
#include "ops/attention/kernels/tile.cuh"
#include "ops/attention/kernels/tile_ring.cuh"
#include "ops/attention/paged/kernels/epilogue.cuh"
#include "ops/attention/paged/kernels/prologue.cuh"
#include "ops/attention/paged/op.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/hoisted.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/registers.cuh"

namespace samebits::attention {

// What turns a row's sums into its output. Those of a row without keys are zero, so the filler can do.
__device__ __forceinline__ float output_factor(int length, float level, float weight) {
  return length > 0 ? normaliser(level, weight) : filler(length);
}

// The sums of single segments, in the workspace.
struct Partials {
  Partials() = default;
  Partials(const Call& call, std::byte* workspace)
      : segments(segment_count(call.max_kv_length, call.cache.head_size)),
        values(reinterpret_cast<float*>(workspace)),
        levels_and_weights(reinterpret_cast<float2*>(values + count(call) * call.cache.head_size)),
        lengths(reinterpret_cast<int*>(levels_and_weights + count(call))) {}

  static std::size_t bytes(const Call& call) {
    return count(call) * (call.cache.head_size * sizeof(float) + sizeof(float2)) + call.rows * sizeof(int);
  }

  // `query` is row * heads + head.
  [[nodiscard]] __device__ std::int64_t index(std::int64_t query, int segment) const {
    return query * segments + segment;
  }

  int segments = 0;
  float* values = nullptr;               // [rows, heads, segments, head_size]
  float2* levels_and_weights = nullptr;  // [rows, heads, segments]
  int* lengths = nullptr;                // [rows]

 private:
  static std::size_t count(const Call& call) {
    return static_cast<std::size_t>(call.rows) * call.heads *
           segment_count(call.max_kv_length, call.cache.head_size);
  }
};

// Copies tiles of one request's keys and values from their pages. Each warp copies a run of at most 16 keys,
// which lies in one page.
template <class Shape>
class PagedLoader {
 public:
  static constexpr int kTiles = kWarpSize;  // Each lane finds the page of one.
  static constexpr bool kWidensLater = Shape::kReadsFp8;

  // Positions from `end` on are never read.
  __device__ PagedLoader(const Call& call, Divisor page_size, const Request& request, int kv_head, int end)
      : cache_(call.cache),
        page_size_(page_size),
        pages_(call.kv_indices + request.first_page),
        kv_head_(kv_head),
        end_(end) {}

  static constexpr __device__ bool widens() { return Shape::kReadsFp8; }

  __device__ __forceinline__ void look_up(int tile_start) {
    const int position = tile_start + coord_.lane * kTileKeys + coord_.warp * kWarpKeys;
    page_ = position < end_ ? pages_[page_size_.divide(position)] : 0;
  }

  // Starts a tile on its way to L2.
  __device__ __forceinline__ void prefetch(int tile_start, unsigned which) const {
    constexpr int kLineBytes = 128;
    constexpr int kLines =
        ceil_div(Shape::kReadsFp8 ? Shape::kHeadSize + kFp8HeadTailBytes : Shape::kHeadSize * 2, kLineBytes);
    const int position = tile_start + coord_.warp * kWarpKeys;
    const int offset = page_size_.remainder(position);
    const int page = __shfl_sync(kAllLanes, page_, static_cast<int>(which));
#pragma unroll
    for (int i = coord_.lane; i < kWarpKeys * kLines; i += kWarpSize) {
      if (position + i / kLines >= end_ || !cache_.has_page(page)) break;
      ptx::prefetch_to_l2(cache_.k.at(page, offset + i / kLines, kv_head_) + i % kLines * kLineBytes);
      ptx::prefetch_to_l2(cache_.v.at(page, offset + i / kLines, kv_head_) + i % kLines * kLineBytes);
    }
  }

  template <class Between>
  __device__ __forceinline__ void fetch(int tile_start, unsigned which, Stage<Shape>& stage,
                                        ptx::Eviction eviction, const Between& between) const {
    const int position = tile_start + coord_.warp * kWarpKeys;
    const int offset = page_size_.remainder(position);
    const int page = __shfl_sync(kAllLanes, page_, static_cast<int>(which));
    const auto copy_run = [&](const Pages& pages, auto& tile, std::uint32_t missing) {
      if (!cache_.has_page(page)) {
        // The warp's rows are adjacent, and swizzling moves no chunk out of its row.
        uint4* run = tile.chunks[coord_.warp * kWarpKeys];
        const int chunks = coord_.lane == 0 ? kWarpKeys * Shape::kHeadChunks : 0;
#pragma unroll 1
        for (int i = 0; i < chunks; ++i) run[i] = {missing, missing, missing, missing};
        return;
      }
      if (Shape::kReadsFp8)
        return rows_in(tile).copy(pages.at(page, offset, kv_head_), pages.token_bytes, end_ - position,
                                  eviction);
      const std::byte* source = pages.at(page, offset + key(0), kv_head_) + chunk() * kChunkBytes;
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy, source += kKeysInCopy * pages.token_bytes)
        ptx::copy_16_async(target(tile, copy), source, key(copy) < end_ - position ? kChunkBytes : 0,
                           eviction);
    };
    // NaN keys break exactly the rows that attend to a page outside the cache.
    copy_run(cache_.k, stage.k, ~0U);
    between();
    copy_run(cache_.v, stage.v, 0);
  }

  template <class Between>
  __device__ __forceinline__ void widen(Stage<Shape>& stage, const Between& between) const {
    rows_in(stage.k).widen(stage.k, coord_.warp * kWarpKeys);
    between();
    rows_in(stage.v).widen(stage.v, coord_.warp * kWarpKeys);
  }

 private:
  static constexpr int kWarpKeys = kTileKeys / Shape::kWarps;
  static constexpr int kKeysInCopy = kWarpSize / Shape::kHeadChunks;
  static constexpr int kCopies = kWarpKeys / kKeysInCopy;
  static_assert(kWarpKeys == 8 || kWarpKeys == 16, "a warp's keys must be whole swizzle periods of one page");

  [[nodiscard]] __device__ auto& rows_in(SwizzledHeads<kTileKeys, Shape::kHeadChunks>& tile) const {
    return *reinterpret_cast<Fp8Rows<Shape, kWarpKeys>*>(tile.chunks[coord_.warp * kWarpKeys]);
  }
  [[nodiscard]] __device__ int key(int copy) const {
    return copy * kKeysInCopy + coord_.lane / Shape::kHeadChunks;
  }
  [[nodiscard]] __device__ int chunk() const { return coord_.lane % Shape::kHeadChunks; }
  [[nodiscard]] __device__ uint4* target(SwizzledHeads<kTileKeys, Shape::kHeadChunks>& tile, int copy) const {
    return tile.at(coord_.warp * kWarpKeys, key(copy), chunk());
  }

  const Cache& cache_;
  Divisor page_size_;
  const int* pages_;
  int kv_head_;
  int end_;
  int page_ = 0;
  ThreadCoord<Shape> coord_;
};

// The grid is [bundles x kv_heads, pieces]. The host does not know how rows fall to requests, so bundles are
// numbered as if `slack` queries, the most that a request's last bundle can leave unused, followed each
// request.
struct Schedule {
  int bundles;
  int slack;
  Divisor group;
  Divisor page_size;
  Divisor kv_heads;
  bool split;
  ptx::Eviction eviction = ptx::Eviction::normal;
  Divisor pieces;
  Partials partials;
  int stages = 0;
  int numerics = 0;
  // If not zero, the index arrays are read beside the kernel before, and so many tiles are started.
  int early_tiles = 0;
  Prologue prologue;  // Of a narrow block.
  Epilogue epilogue;  // Of a narrow walk.
};

struct Bundle {
  Request request;
  int first_query;  // Counted from the request's first, as row * group + head within the group.
};

template <class Shape>
struct PagedMemory {
  Bundle bundle;
  BlockMemory<Shape> block;
};

template <class Shape>
class PagedBlock {
 public:
  __device__ PagedBlock(const Call& call, const Schedule& schedule, PagedMemory<Shape>& memory)
      : call_(call),
        schedule_(schedule),
        memory_(memory),
        kv_head_(schedule.kv_heads.remainder(static_cast<int>(blockIdx.x))),
        // Later rows take longer, so they start first.
        bundle_index_(schedule.bundles - 1 - schedule.kv_heads.divide(static_cast<int>(blockIdx.x))) {}

  __device__ __forceinline__ void run() {
    if (!Shape::kHasLoaders || schedule_.early_tiles == 0) {
      ptx::warm_parameter(call_);
      ptx::warm_parameter(schedule_);
      ptx::wait_for_prior_kernels();
    }
    ptx::allow_next_kernel();  // Only now, so that the merge may read the tables before its own wait.
    if (!find_bundle()) return wait_if_early();
    const Request& request = bundle_.request;
    const int last_row =
        min(schedule_.group.divide(bundle_.first_query + Shape::kQueries - 1), request.rows - 1);
    const int keys = call_.keys_up_to(request, last_row);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      lengths_[which] = is_live(which) ? call_.length(request, row_in_request(which)) : kPaddingRow;
    }

    // A piece takes the segments that start in its even share of the keys.
    const unsigned share = schedule_.pieces.divide(keys + schedule_.pieces.value - 1);
    const auto first_segment_of = [&](unsigned piece) {
      return segment_count(min(static_cast<int>(piece * share), keys), Shape::kHeadSize);
    };
    Sums<Shape> total;
    walk(first_segment_of(blockIdx.y),
         min(keys, segment_start(first_segment_of(blockIdx.y + 1), Shape::kHeadSize)), total);
    if (Shape::only_loads()) return;
    if (schedule_.split) {
      record_lengths();
    } else if (Shape::kHasLoaders && schedule_.epilogue.exists()) {
      finish_heads(total);
    } else {
      store_output(total);
    }
  }

 private:
  using Half = typename Shape::Half;
  using Loader = PagedLoader<Shape>;
  static constexpr DType kDType = std::is_same_v<Half, Bf16> ? DType::bf16 : DType::f16;

  // Only a narrow block does anything before this.
  static __device__ __forceinline__ void wait_if_early() {
    if (Shape::kHasLoaders) ptx::wait_for_prior_kernels();
  }

  // All threads search the requests at once, so that this costs one trip to memory.
  __device__ __forceinline__ bool find_bundle() {
    const int owned_first = call_.qo_indptr[0];
    const int owned_end = call_.qo_indptr[call_.requests];
    bool disordered = false;
    bool found = false;
#pragma unroll 1
    for (int index = threadIdx.x; index < call_.requests; index += Shape::kBlockThreads) {
      const Request request = call_.request(index);
      disordered |= !call_.rows_in_order(index);
      const std::int64_t start =
          std::int64_t{request.first_row} * call_.group + std::int64_t{index} * schedule_.slack;
      const std::int64_t first_query = (bundle_index_ - start / Shape::kQueries) * Shape::kQueries;
      if (first_query >= 0 && first_query < std::int64_t{request.rows} * call_.group) {
        memory_.bundle = {request, static_cast<int>(first_query)};
        found = true;
      }
    }
    disordered = __syncthreads_or(disordered) != 0;
    if (blockIdx.y == 0) {
      const bool none_owned = disordered || call_.requests == 0;
      fill_unowned(none_owned ? 0 : owned_first, none_owned ? 0 : owned_end,
                   disordered ? kInvalidRow : kPaddingRow);
    }
    if (__syncthreads_or(found) == 0 || disordered) return false;
    bundle_ = memory_.bundle;
    return true;
  }

  // Rows outside [first, end), shared out among the bundles. The last come first, as padding leaves them
  // idle.
  __device__ __forceinline__ void fill_unowned(int first, int end, int length) const {
#pragma unroll 1
    for (std::int64_t i = schedule_.bundles - 1 - bundle_index_; i < call_.rows - (end - first);
         i += schedule_.bundles) {
      wait_if_early();
      const std::int64_t row = i < first ? i : i + (end - first);
      if (schedule_.split) {
        if (kv_head_ == 0 && threadIdx.x == 0) schedule_.partials.lengths[row] = length;
        continue;
      }
      if (Shape::kHasLoaders && schedule_.epilogue.exists()) {
        const RawVec8 raw = narrowed(filled_vec(filler(length)), kDType);
        for_each_vec(call_.group, static_cast<int>(threadIdx.x), Shape::kBlockThreads,
                     [&](int head, bool exists, int column) {
                       schedule_.epilogue.finish(call_.out, kDType, exists ? static_cast<int>(row) : -1,
                                                 kv_head_ * call_.group + head, Shape::kHeadSize, column,
                                                 raw);
                     });
        continue;
      }
#pragma unroll 1
      for (int head = kv_head_ * call_.group; head < (kv_head_ + 1) * call_.group; ++head) {
#pragma unroll 1
        for (int column = threadIdx.x; column < Shape::kHeadSize; column += Shape::kBlockThreads) {
          store_float(call_.out.at(row, head), call_.out_dtype, column, filler(length));
        }
      }
    }
  }

  __device__ __forceinline__ void walk(int segment, int end, Sums<Shape>& total) {
    const int start = segment_start(segment, Shape::kHeadSize);
    if (start >= end) return wait_if_early();
    TileProducer<Shape, Loader> producer(memory_.block, schedule_.stages,
                                         Loader(call_, schedule_.page_size, bundle_.request, kv_head_, end),
                                         start, end, schedule_.eviction);
    if (Shape::only_loads())
      producer.start_early(schedule_.early_tiles, bundle_.request.tokens - bundle_.request.rows);
    const bool has_prologue = Shape::kHasLoaders && schedule_.prologue.exists();
    if (has_prologue) {
      run_prologue(start, end);
    } else {
      wait_if_early();
    }
    if (Shape::only_loads()) return producer.fill_all();
    if (!has_prologue) fetch_queries();  // While the page numbers are on their way.
    if constexpr (Shape::kHasLoaders) {
      ptx::wait_for_all_copies();
      Shape::sync();
    } else {
#pragma unroll 1
      for (int i = 1; i < schedule_.stages; ++i) producer.fill_next();
    }

    TileQueue<Shape> tiles(memory_.block, schedule_.stages);
    const TileMath<Shape> math(memory_.block, call_.scale, schedule_.numerics);
    const int keys_seen_by_all =
        call_.keys_up_to(bundle_.request, schedule_.group.divide(bundle_.first_query));
    for (int tile = start; tile < end; ++segment) {
      const int segment_first = tile;
      const int segment_end = min(end, segment_start(segment + 1, Shape::kHeadSize));
      Sums<Shape> part;
      for (; tile < segment_end; tile += kTileKeys) {
        if constexpr (!Shape::kHasLoaders) {
          producer.fill_next();
          producer.widen_next();
        }
        Stage<Shape>& stage = tiles.front();
        const int seen[2] = {lengths_[0] - tile, lengths_[1] - tile};
        if (min(end, tile + kTileKeys) > keys_seen_by_all) {
          tiles.await_values();
          if (math.has_non_finite_values(stage)) math.remove_non_finite(stage, seen, part);
        }
        math.add(tiles, stage, seen, tile == segment_first, part);
        tiles.pop();
      }
      if (schedule_.split) {
        store_partial(part, segment, segment_first);
      } else {
        total.merge_in(part);
      }
    }
  }

  // The multiplying warps finish the queries, and the loaders the new keys and values from `start` to `end`,
  // which they then read back like any others. Blocks that need the same token write the same bits.
  __device__ __forceinline__ void run_prologue(int start, int end) const {
    const Prologue& prologue = schedule_.prologue;
    const Request& request = bundle_.request;
    const bool loads = Shape::only_loads();
    const int settled = request.tokens - request.rows;
    const int first_token = max(start, settled);
    const int heads = loads ? 2 * max(end - first_token, 0) : live_queries();
    // For the places past the last query.
#pragma unroll 1
    for (int i = coord_.thread; i < Shape::kQueries * Shape::kHeadChunks && !loads; i += Shape::kThreads)
      memory_.block.q.chunks[0][i] = {};
    if (!loads) Shape::sync();
    const Matrix& norm = loads ? prologue.k_norm : prologue.q_norm;
    if (heads > 0) prologue.prefetch(norm, loads ? first_token : settled, coord_.thread);
    ptx::wait_for_prior_kernels();
    for_each_vec(heads, coord_.thread, Shape::kThreads, [&](int i, bool exists, int column) {
      const int query = bundle_.first_query + i;
      const int row = loads ? first_token - settled + i / 2 : schedule_.group.divide(query);
      const int position = exists ? settled + row : -1;
      const bool is_value = loads && i % 2 == 1;
      const std::int64_t at = request.first_row + row;
      const std::byte* source =
          !loads     ? call_.q.at(at, kv_head_ * call_.group + schedule_.group.remainder(query))
          : is_value ? prologue.v.row(at, kv_head_)
                     : prologue.k.row(at, kv_head_);
      const int page =
          loads && exists ? call_.kv_indices[request.first_page + schedule_.page_size.divide(position)] : -1;
      const uint4 vec = prologue.template finish<Shape::kHeadSize>(
          source, kDType, column, exists ? Shape::kHeadSize : 0, norm, !is_value, position);
      if (!loads && exists) *memory_.block.q.at(0, i, column / kVecSize) = vec;
      const Pages& pages = is_value ? call_.cache.v : call_.cache.k;
      std::byte* target = call_.cache.has_page(page)
                              ? pages.at(page, schedule_.page_size.remainder(position), kv_head_)
                              : nullptr;
      if constexpr (Shape::kReadsFp8) {
        if (loads)
          store_fp8_head(target, column, widen(RawVec8{{vec.x, vec.y, vec.z, vec.w}}, kDType),
                         Shape::kHeadChunks);
      } else if (target != nullptr) {
        *reinterpret_cast<uint4*>(target + column * 2) = vec;
      }
    });
    if (loads && heads > 0) ptx::sync_numbered<Shape::kThreads>(2);
  }

  [[nodiscard]] __device__ int live_queries() const {
    return min(Shape::kQueries, bundle_.request.rows * call_.group - bundle_.first_query);
  }

  __device__ __forceinline__ void fetch_queries() const {
    const int chunk = coord_.thread % Shape::kHeadChunks;
#pragma unroll 2
    for (int i = coord_.thread / Shape::kHeadChunks; i < Shape::kQueries;
         i += Shape::kThreads / Shape::kHeadChunks) {
      // Places past the request's last query repeat it. Their results are dropped.
      const int query = min(bundle_.first_query + i, bundle_.request.rows * call_.group - 1);
      const std::byte* head = call_.q.at(bundle_.request.first_row + schedule_.group.divide(query),
                                         kv_head_ * call_.group + schedule_.group.remainder(query));
      ptx::copy_16_async(memory_.block.q.at(0, i, chunk), head + chunk * kChunkBytes, kChunkBytes);
    }
  }

  // The thread's two queries.
  [[nodiscard]] __device__ int query(int which) const { return bundle_.first_query + coord_.query(which); }
  [[nodiscard]] __device__ int row_in_request(int which) const {
    return schedule_.group.divide(query(which));
  }
  [[nodiscard]] __device__ bool is_live(int which) const {
    return row_in_request(which) < bundle_.request.rows;
  }
  [[nodiscard]] __device__ int row(int which) const {
    return bundle_.request.first_row + row_in_request(which);
  }
  [[nodiscard]] __device__ int head(int which) const {
    return kv_head_ * call_.group + schedule_.group.remainder(query(which));
  }

  __device__ __forceinline__ void record_lengths() const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (blockIdx.y == 0 && coord_.column(0) == 0 && head(which) == 0 && is_live(which)) {
        schedule_.partials.lengths[row(which)] = lengths_[which];
      }
    }
  }

  __device__ __forceinline__ void store_partial(const Sums<Shape>& part, int segment, int start) const {
    const Partials& partials = schedule_.partials;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (lengths_[which] <= start) continue;
      const std::int64_t index = partials.index(row(which) * call_.heads + head(which), segment);
      if (coord_.column(0) == 0)
        partials.levels_and_weights[index] = {part.level[which], part.weight[2 * which]};
      float* values = partials.values + index * Shape::kHeadSize;
#pragma unroll
      for (int piece = 0; piece < Sums<Shape>::kPieces; ++piece) {
        *reinterpret_cast<float2*>(values + coord_.column(piece)) = {part.value[piece][2 * which],
                                                                     part.value[piece][2 * which + 1]};
      }
    }
  }

  // Calls visit(head, exists, column) for the vectors of so many heads, in whole warps.
  template <class Visit>
  static __device__ __forceinline__ void for_each_vec(int heads, int thread, int threads,
                                                      const Visit& visit) {
#pragma unroll 1
    for (int vec = thread; vec < round_up(heads * Shape::kHeadChunks, kWarpSize); vec += threads)
      visit(vec / Shape::kHeadChunks, vec < heads * Shape::kHeadChunks, vec % Shape::kHeadChunks * kVecSize);
  }

  // The heads change hands in the queries' place, so that each thread has whole vectors.
  __device__ __forceinline__ void finish_heads(const Sums<Shape>& total) const {
    auto& heads = memory_.block.q.chunks;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float factor = output_factor(lengths_[which], total.level[which], total.weight[2 * which]);
#pragma unroll
      for (int piece = 0; piece < Sums<Shape>::kPieces; ++piece) {
        const float* sums = &total.value[piece][2 * which];
        reinterpret_cast<std::uint32_t*>(heads[coord_.query(which)])[coord_.column(piece) / 2] =
            narrow_pair<Half>(normalise(sums[0], factor), normalise(sums[1], factor));
      }
    }
    Shape::sync();
    for_each_vec(live_queries(), coord_.thread, Shape::kThreads, [&](int i, bool exists, int column) {
      const int own = bundle_.first_query + i;
      const uint4 words = heads[i][column / kVecSize];
      schedule_.epilogue.finish(call_.out, kDType,
                                exists ? bundle_.request.first_row + schedule_.group.divide(own) : -1,
                                kv_head_ * call_.group + schedule_.group.remainder(own), Shape::kHeadSize,
                                column, {{words.x, words.y, words.z, words.w}});
    });
  }

  __device__ __forceinline__ void store_output(const Sums<Shape>& total) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (!is_live(which)) continue;
      const float factor = output_factor(lengths_[which], total.level[which], total.weight[2 * which]);
      std::byte* out = call_.out.at(row(which), head(which));
      const auto store_pairs = [&](const auto& pack) {
#pragma unroll
        for (int piece = 0; piece < Sums<Shape>::kPieces; ++piece) {
          const float* sums = &total.value[piece][2 * which];
          auto pair = pack(normalise(sums[0], factor), normalise(sums[1], factor));
          reinterpret_cast<decltype(pair)*>(out)[coord_.column(0) / 2 + piece * 4] = pair;
        }
      };
      if (call_.out_dtype == DType::f32) {
        store_pairs([](float low, float high) { return float2{low, high}; });
      } else {
        store_pairs([](float low, float high) { return narrow_pair<Half>(low, high); });
      }
    }
  }

  const Call& call_;
  const Schedule& schedule_;
  PagedMemory<Shape>& memory_;
  ThreadCoord<Shape> coord_;
  int kv_head_;
  int bundle_index_;
  Bundle bundle_{};
  int lengths_[2] = {};
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kBlockThreads, Shape::kBlocksPerSm)
    attend_to_pages(const __grid_constant__ Call call, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(128) std::byte attention_memory[];
  auto& memory = *reinterpret_cast<PagedMemory<Shape>*>(attention_memory);
  init_ring(memory.block);  // The search for the bundle has the barrier.
  PagedBlock<Shape>(call, schedule, memory).run();
}

}  // namespace samebits::attention
