// Sparse attention. A block takes up to 16 of one row's queries of one KV head, through a run of whole
// segments of the row's list. It either walks them all and writes the output, or leaves each segment's sums.
//
//   warps 4-7 each look up and copy 16 keys of a tile --> stages --> warps 0-3 share the 16 queries
//
// Shared memory: [queries] [barriers] [what slices exchange] [stages, each keys, values and a mask of holes].
// After a walk, the totals take the first stage's place.
// Barriers: a stage's `keys` and `values` end once the copiers' shares have landed. Numbered barrier 1 joins
// warps 0-3 at each exchange and after each tile, when they arrive at `empty`. `totals_stored` hands the
// totals to warps 4-7.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/launch.cuh"
#include "core/workspace.hpp"
#include "ops/attention/kernels/block.cuh"
#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/kernels/tile.cuh"
#include "ops/attention/kernels/tile_ring.cuh"
#include "ops/attention/sparse/op.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/hoisted.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::sparse {

// A list that holds slots. Any list has this call and a constructor like it.
class ResolvedList {
 public:
  struct Table {};

  __device__ ResolvedList(const Queries& queries, const Table& /*table*/, int row)
      : slots_(queries.slots.row<const int>(row)) {}

  [[nodiscard]] __device__ __forceinline__ int slot_at(int place) const { return slots_[place]; }

 private:
  const int* slots_;
};

// The places of a list that one block takes: from `lead` to `end`, and then from `start` to `lead`.
struct KeyRange {
  int start;
  int lead;
  int end;

  // The tile that comes when `tile` would in ascending order.
  [[nodiscard]] __device__ __forceinline__ int in_turn_of(int tile) const {
    const int place = tile + (lead - start);
    return place < end ? place : place - round_up(end - start, attention::kTileKeys);
  }
};

// Each warp copies 16 keys, and notes which of them are holes.
template <class Shape, class List>
class ListLoader {
 public:
  static constexpr int kTiles = 8;
  static constexpr int kWarpKeys = Shape::kSliceKeys;
  static_assert(kWarpKeys == 16 && Shape::kWarpRows == 1, "a warp's holes fill 16 bits of listed_keys");

  // Places from the end on are holes, and are never read.
  __device__ ListLoader(const Queries& queries, const List& list, int kv_head, const KeyRange& range)
      : queries_(queries), list_(list), kv_head_(kv_head), range_(range) {}

  static constexpr __device__ bool widens() { return Shape::kReadsFp8; }

  __device__ __forceinline__ void look_up(int tile_start) {
    const int first = range_.in_turn_of(tile_start + coord_.lane / kTileLanes * attention::kTileKeys) +
                      coord_.warp * kWarpKeys + coord_.lane % kTileLanes * kLaneKeys;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) slots_[i] = first + i < range_.end ? list_.slot_at(first + i) : -1;
  }

  // Holes become zeros.
  template <class Between>
  __device__ __forceinline__ void fetch(int /*tile_start*/, unsigned which, attention::Stage<Shape>& stage,
                                        ptx::Eviction eviction, const Between& between) const {
    const int slot = slot_of(which, coord_.lane % kWarpKeys);
    const attention::Cache& cache = queries_.cache;
    const bool present = cache.has_slot(slot);
    const unsigned keys = __ballot_sync(attention::kAllLanes, present) & 0xFFFF;
    // The first half of the warp finds the keys, and the second the values.
    const int source = present ? slot : 0;
    const std::byte* own = coord_.lane < kWarpKeys ? queries_.head_at(cache.k, source, kv_head_)
                                                   : queries_.head_at(cache.v, source, kv_head_);
    const auto note_holes = [&] {
      if (coord_.lane == 0) reinterpret_cast<std::uint16_t*>(&stage.listed_keys)[coord_.warp] = keys;
    };
    if constexpr (Shape::kReadsFp8) {
      const auto found = present ? reinterpret_cast<std::uintptr_t>(own) : 0;
      const auto head_in = [&](int lane) {
        return std::bit_cast<const std::byte*>(__shfl_sync(attention::kAllLanes, found, lane));
      };
      const attention::Fp8Run<Shape, kWarpKeys> k(head_in);
      const attention::Fp8Run<Shape, kWarpKeys> v([&](int key) { return head_in(kWarpKeys + key); });
      k.store(stage.k, coord_.warp * kWarpKeys);
      note_holes();
      between();
      return v.store(stage.v, coord_.warp * kWarpKeys);
    }

    const int chunk = coord_.lane % Shape::kHeadChunks;
    const auto copy_heads = [&](auto& tile, int first_lane) {
#pragma unroll
      for (int first = 0; first < kWarpKeys; first += attention::kWarpSize / Shape::kHeadChunks) {
        const int key = first + coord_.lane / Shape::kHeadChunks;
        const auto head =
            __shfl_sync(attention::kAllLanes, reinterpret_cast<std::uintptr_t>(own), first_lane + key);
        ptx::copy_16_async(tile.at(coord_.warp * kWarpKeys, key, chunk),
                           std::bit_cast<const std::byte*>(head) + chunk * attention::kChunkBytes,
                           (keys >> key & 1) != 0 ? attention::kChunkBytes : 0, eviction);
      }
    };
    copy_heads(stage.k, 0);
    note_holes();
    between();
    copy_heads(stage.v, kWarpKeys);
  }

 private:
  static constexpr int kTileLanes = attention::kWarpSize / kTiles;  // That hold the slots of one tile.
  static constexpr int kLaneKeys = kWarpKeys / kTileLanes;

  [[nodiscard]] __device__ __forceinline__ int slot_of(unsigned which, int key) const {
    int slot = 0;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int held = __shfl_sync(attention::kAllLanes, slots_[i],
                                   static_cast<int>(which) * kTileLanes + key / kLaneKeys);
      if (key % kLaneKeys == i) slot = held;
    }
    return slot;
  }

  const Queries& queries_;
  List list_;
  int kv_head_;
  KeyRange range_;
  int slots_[kLaneKeys] = {};
  attention::ThreadCoord<Shape> coord_;
};

// The grid is [rows x kv_heads x bundles, pieces].
struct Job {
  Queries queries;
  Output output;      // Used if it walks.
  Partials partials;  // Its range of segments always counts; the sums only if it does not walk.
  bool walks;
  Divisor bundles = Divisor::of(ceil_div(queries.group, attention::kWarpQueries));
  Divisor kv_heads = Divisor::of(queries.cache.kv_heads);
  ptx::Eviction eviction = ptx::Eviction::first;  // Unless other rows will want the keys.
  Divisor pieces;
  // One, or all: how many rows come before the next KV head. Rows of one request then find more in L2.
  Divisor rows_in_turn;
  int stages = 0;
  int numerics = 0;

  [[nodiscard]] std::int64_t blocks() const {
    return std::int64_t{queries.rows()} * kv_heads.value * bundles.value;
  }
};

// Up to 16 of one row's queries of one KV head.
struct Bundle {
  __device__ __forceinline__ Bundle(const Job& job, int index) {
    const int list = job.bundles.divide(index);
    const int turn = job.rows_in_turn.divide(list);
    row = job.kv_heads.divide(turn) + job.rows_in_turn.remainder(list);
    kv_head = job.kv_heads.remainder(turn);
    first_query = (index - list * job.bundles.value) * attention::kWarpQueries;
  }

  int row;
  int kv_head;
  int first_query;  // Within the KV head's group.
};

template <class Shape, class List>
class ListBlock {
 public:
  __device__ ListBlock(const Job& job, attention::BlockMemory<Shape>& memory)
      : job_(job), memory_(memory), bundle_(job, static_cast<int>(blockIdx.x)) {}

  __device__ __forceinline__ void run(const typename List::Table& table) {
    if (job_.queries.counts != nullptr) ptx::wait_for_prior_kernels();
    const int end = job_.queries.end_of(bundle_.row);
    const int first = job_.partials.first_segment;
    const int last = first + job_.partials.segments;
    // The pieces share out the segments that the count reaches, and then those that it leaves empty.
    const int reached = min(max(attention::segment_count(end, kHeadSize), first), last);
    const auto first_of = [&](unsigned piece) {
      return first + job_.pieces.divide(static_cast<int>(piece) * (reached - first));
    };
    const Turns turns = turns_of(first_of(blockIdx.y), first_of(blockIdx.y + 1), end);
    hoist_addresses(turns.range);
    ptx::wait_for_prior_kernels();
    Sums total;
    const bool has_keys = walk(List(job_.queries, table, bundle_.row), turns, total);
    if (job_.walks) return store_output(total, has_keys);
    if (Shape::only_loads()) return;
#pragma unroll 1
    for (auto segment = static_cast<int>(reached + blockIdx.y); segment < last;
         segment += static_cast<int>(gridDim.y))
      store_partial(Sums{}, segment, false);
  }

 private:
  using Sums = attention::Sums<Shape>;
  using Loader = ListLoader<Shape, List>;
  static constexpr int kHeadSize = Shape::kHeadSize;
  static constexpr int kTileKeys = attention::kTileKeys;
  static_assert(Shape::kHasLoaders, "only narrow blocks walk lists");

  // The block's segments: from `lead` to `end`, and then from `first` to `lead`.
  struct Turns {
    int first;
    int lead;
    int end;
    KeyRange range;
  };

  // A list's last segment is often a few keys. Where the order is free, it goes first: its arithmetic then
  // passes while the others load, and not after them.
  [[nodiscard]] __device__ __forceinline__ Turns turns_of(int first, int end, int list_end) const {
    const auto start_of = [](int segment) { return attention::segment_start(segment, kHeadSize); };
    const int lead = job_.walks ? first : max(first, end - 1);
    return {first, lead, end, {start_of(first), start_of(lead), min(list_end, start_of(end))}};
  }

  // Also brings the parameters that they need into the constant cache.
  __device__ __forceinline__ void hoist_addresses(const KeyRange& range) {
    const Queries& queries = job_.queries;
    ptx::hoisted(queries.slots.row<const int>(bundle_.row) + range.lead + range.end);
    ptx::hoisted(queries.q.at(bundle_.row, bundle_.kv_head * queries.group));
    ptx::hoisted(queries.head_at(queries.cache.k, 0, bundle_.kv_head));
    ptx::hoisted(queries.head_at(queries.cache.v, 0, bundle_.kv_head));
    const int head = bundle_.kv_head * queries.group + bundle_.first_query + coord_.query(0);
    own_weights_ = ptx::hoisted(job_.partials.weights.at(bundle_.row, head, 0));
    own_values_ = ptx::hoisted(job_.partials.values.at(bundle_.row, head, 0) + coord_.column(0));
  }

  // Returns whether it met a key.
  __device__ __forceinline__ bool walk(const List& list, const Turns& turns, Sums& total) {
    const KeyRange& range = turns.range;
    if (range.start >= range.end) return false;
    if (Shape::only_loads()) {
      attention::TileProducer<Shape, Loader> producer(memory_, job_.stages,
                                                      Loader(job_.queries, list, bundle_.kv_head, range),
                                                      range.start, range.end, job_.eviction);
      fetch_queries();  // While the slots are on their way.
      producer.fill_all();
      return false;
    }

    if (blockIdx.y == 0) prefetch_gates();
    attention::TileQueue<Shape> tiles(memory_, job_.stages);
    const attention::TileMath<Shape> math(memory_, job_.queries.scale, job_.numerics);
    bool met_keys = false;
    int segment = turns.lead;
    int tile = range.lead;
    do {
      const int segment_end = min(range.end, attention::segment_start(segment + 1, kHeadSize));
      Sums part;
      bool has_keys = false;
      for (; tile < segment_end; tile += kTileKeys) {
        attention::Stage<Shape>& stage = tiles.front();
        if (const std::uint64_t keys = stage.listed_keys; keys != 0) {
          math.add_listed(tiles, stage, static_cast<unsigned>(keys >> coord_.warp * Loader::kWarpKeys),
                          !has_keys, part);
          has_keys = true;
        } else {
          tiles.await_values();
        }
        tiles.pop();
      }
      met_keys |= has_keys;
      if (job_.walks) {
        total.merge_in(part);
      } else {
        store_partial(part, segment, has_keys);
      }
      if (++segment == turns.end) {
        segment = turns.first;
        tile = range.start;
      }
    } while (segment != turns.lead);
    return met_keys;
  }

  // Places past the group's last query repeat it. Their results are dropped.
  __device__ __forceinline__ void fetch_queries() const {
    const Queries& queries = job_.queries;
    const int chunk = coord_.thread % Shape::kHeadChunks;
#pragma unroll
    for (int first = 0; first < Shape::kQueries; first += Shape::kThreads / Shape::kHeadChunks) {
      const int i = first + coord_.thread / Shape::kHeadChunks;
      const std::byte* head = queries.q.at(
          bundle_.row, bundle_.kv_head * queries.group + min(bundle_.first_query + i, queries.group - 1));
      ptx::copy_16_async(memory_.q.at(0, i, chunk), head + chunk * attention::kChunkBytes,
                         attention::kChunkBytes);
    }
  }

  __device__ __forceinline__ void prefetch_gates() const {
    constexpr int kQueryThreads = Shape::kThreads / Shape::kQueries;
    const Output& output = job_.output;
    const int query = bundle_.first_query + coord_.thread / kQueryThreads;
    if (!output.is_gated || query >= job_.queries.group) return;
    ptx::prefetch_to_l2(address_of(output.gate.at(bundle_.row, bundle_.kv_head * job_.queries.group + query),
                                   output.gate_dtype,
                                   coord_.thread % kQueryThreads * (kHeadSize / kQueryThreads)));
  }

  __device__ __forceinline__ void store_partial(const Sums& part, int segment, bool has_keys) const {
    const Partials& partials = job_.partials;
    const int index = segment - partials.first_segment;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (bundle_.first_query + coord_.query(which) >= job_.queries.group) break;
      const int heads_on = coord_.query(which) - coord_.query(0);
      const float level = has_keys ? part.level[which] : kNoKeys;
      if (coord_.column(0) == 0) {
        *reinterpret_cast<float2*>(own_weights_ + partials.weights.offset(heads_on, index)) = {
            level, stored_sum(part.weight[2 * which], level)};
      }
      float* values = own_values_ + partials.values.offset(heads_on, index);
#pragma unroll
      for (int piece = 0; piece < Sums::kPieces; ++piece) {
        const float* sums = &part.value[piece][2 * which];
        *reinterpret_cast<float2*>(values + piece * 8) = {stored_sum(sums[0], level),
                                                          stored_sum(sums[1], level)};
      }
    }
  }

  // Through shared memory to the loaders. They end first, so they have worked out the gates by then.
  __device__ __forceinline__ void store_output(const Sums& total, bool has_keys) const {
    struct Totals {
      alignas(16) float values[Shape::kQueries][kHeadSize];
      float factors[Shape::kQueries];
      bool has_keys;
    };
    static_assert(sizeof(Totals) <= sizeof(memory_.stages[0]), "a GPU may have room for only one stage");
    auto& totals = reinterpret_cast<Totals&>(memory_.stages);
    if (!Shape::only_loads()) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const int query = coord_.query(which);
        if (coord_.column(0) == 0)
          totals.factors[query] = attention::normaliser(total.level[which], total.weight[2 * which]);
#pragma unroll
        for (int i = 0; i < 2 * Sums::kPieces; ++i)
          totals.values[query][coord_.column(i / 2) + i % 2] = total.value[i / 2][2 * which + i % 2];
      }
      if (threadIdx.x == 0) totals.has_keys = has_keys;
      return memory_.totals_stored.arrive();
    }

    const Output& output = job_.output;
    constexpr int kHeadVecs = kHeadSize / kVecSize;
    constexpr int kQueriesAtOnce = Shape::kThreads / kHeadVecs;
    constexpr int kTurns = Shape::kQueries / kQueriesAtOnce;
    const int queries = min(Shape::kQueries, job_.queries.group - bundle_.first_query);
    const int first_head = bundle_.kv_head * job_.queries.group + bundle_.first_query;
    const int column = coord_.thread % kHeadVecs * kVecSize;
    const int first = coord_.thread / kHeadVecs;
    RawVec8 gates[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int query = first + turn * kQueriesAtOnce;
      gates[turn] = load_raw<true>(output.gate.at(bundle_.row, first_head + query), output.gate_dtype, column,
                                   output.is_gated && query < queries ? kHeadSize : 0);
    }
    Vec8 openings[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (first + turn * kQueriesAtOnce >= queries) break;
      openings[turn] = widen(gates[turn], output.gate_dtype);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) openings[turn][i] = output.opening(openings[turn][i]);
    }
    memory_.totals_stored.wait(0);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int query = first + turn * kQueriesAtOnce;
      if (query >= queries) break;
      Vec8 values = widen(load_raw<true>(totals.values[query], DType::f32, column, kHeadSize), DType::f32);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i)
        values[i] = Output::opened({totals.has_keys, values[i], totals.factors[query], openings[turn][i]});
      store_vec<true>(output.out.at(bundle_.row, first_head + query), output.out_dtype, column, kHeadSize,
                      values);
    }
  }

  const Job& job_;
  attention::BlockMemory<Shape>& memory_;
  attention::ThreadCoord<Shape> coord_;
  Bundle bundle_;
  float* own_weights_ = nullptr;  // Of the thread's first query, in the first segment.
  float* own_values_ = nullptr;
};

// The next kernel may start once the last tile is on its way. Before that, the blocks of a merge would all
// crowd into the few SMs that have room.
template <class Shape, class List>
__global__ void __launch_bounds__(Shape::kBlockThreads, Shape::kBlocksPerSm)
    attend_to_lists(const __grid_constant__ Job job, const __grid_constant__ typename List::Table table) {
  extern __shared__ __align__(128) std::byte attention_memory[];
  auto& memory = *reinterpret_cast<attention::BlockMemory<Shape>*>(attention_memory);
  attention::init_ring(memory);
  if (threadIdx.x == attention::kWarpSize) memory.totals_stored.init(Shape::kThreads);
  __syncthreads();
  ListBlock<Shape, List> block(job, memory);
  block.run(table);
}

// Unless it walks, the segments are shared among as many blocks as are resident at once.
template <class Shape, class List>
void launch_lists(Job job, const typename List::Table& table, const Launch& launch) {
  const std::int64_t room = usable_sms(launch) * Shape::kBlocksPerSm / job.blocks();
  const std::int64_t pieces = job.walks ? 1 : std::clamp<std::int64_t>(room, 1, job.partials.segments);
  job.pieces = Divisor::of(static_cast<int>(pieces));
  const attention::Ring ring = attention::ring_on<Shape, attention::BlockMemory<Shape>>(current_gpu());
  job.stages = job.eviction == ptx::Eviction::first ? attention::streaming_stages<Shape>(ring) : ring.stages;
  job.numerics = launch.numerics;
  launch_kernel<attend_to_lists<Shape, List>>(
      {dim3(job.blocks(), pieces), dim3(Shape::kBlockThreads), ring.shared_bytes}, launch.stream, job, table);
}

// The two schedules of SparseAttention, over any launcher of its kernel: launch_job(job).
inline Job walking_job(const SparseAttention& op) {
  Job job{Queries(op.queries), Output(op.out, op.gate), {}, true};
  job.partials.segments = job.queries.segments();
  return job;
}

inline SegmentSums sums_in(WorkspaceCursor& workspace, const SparseAttention& op) {
  const auto take = [&](std::int64_t width) {
    const Dims shape{op.out.shape[0], op.out.shape[1], Queries(op.queries).segments(), width};
    return TensorView::packed(workspace.take<float>(shape.product()), DType::f32, shape, op.out.device);
  };
  return {take(2), take(op.out.shape[2])};
}

inline std::size_t split_workspace_bytes(const SparseAttention& op) {
  WorkspaceCursor counter;
  sums_in(counter, op);
  return counter.bytes();
}

template <class LaunchJob>
void launch_split(const SparseAttention& op, const Launch& launch, const LaunchJob& launch_job) {
  WorkspaceCursor workspace(launch.workspace.data());
  const SegmentSums sums = sums_in(workspace, op);
  launch_job(Job{Queries(op.queries), Output(op.out, op.gate), Partials(sums), false});
  launch_merge({sums, op.out, op.gate}, /*gate_is_settled=*/true, launch);
}

// The variant of segments.sm90.cu.
bool fits_segments(const SparseAttention& op);
void split_by_segment(const SparseAttention& op, const Launch& launch);

}  // namespace samebits::sparse
