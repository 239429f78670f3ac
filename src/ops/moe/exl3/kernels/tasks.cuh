// A product's tasks. Finding one takes two trips to memory, so a warp looks up many at once, ahead of the
// warps that carry them out.
#pragma once

#include "ops/moe/exl3/kernels/layer.hpp"
#include "ptx/stage_ring.cuh"

namespace samebits::exl3_moe {

// What becomes of a task's sums. Those that are kept are stored too, for the same block to read.
enum class Ending : std::uint8_t { store, keep, activate };

// A block of rows times up to kTaskColumns columns of one projection, over all of K or one segment.
struct Task {
  static constexpr int kEnd = -1;
  static constexpr int kEndOfBatch = -2;  // Of one that is not full.

  const std::byte* weights;  // These three point at the task's own start.
  const std::byte* input;
  float* sums;
  std::uint32_t tile_row_bytes;
  int k_blocks;  // Zero if a narrow piece lacks these columns or this segment. kEnd after the last task.
  int segment_k_blocks;
  int half_bits;
  int sums_stride;  // Here, so that the compiler cannot keep each row's offset in a register.
  std::int16_t rows;
  std::int16_t columns;
  int block;  // Of rows.
  int first_row;
  int first_column;
  std::int16_t expert;
  Ending ending;
  bool is_share;  // It multiplies nothing, and gathers its column group's share of the block's input.
};

// Tasks count through the segments, the column groups, gate and up, and the blocks. Those that run side by
// side then share their rows or their weights in L2.
__device__ __forceinline__ Task find_task(const Layer& layer, const Product& product, int blocks, int index) {
  const int segment = product.split ? index % exl3::kMaxSegments : 0;
  if (product.split) index /= exl3::kMaxSegments;
  const int rest = product.column_groups.divide(index);
  const int projection = product.is_fc1 ? rest % 2 : kDown;
  const int block_index = product.is_fc1 ? rest / 2 : rest;
  // Turned, so that a narrow last group does not always fall to the same SMs.
  const int first_column = product.column_groups.remainder(index + block_index) * kTaskColumns;
  // Read in any case, so that it does not wait for the count.
  const int4 words =
      __ldcg(reinterpret_cast<const int4*>(layer.packing.blocks + min(block_index, layer.max_blocks - 1)));
  if (block_index >= blocks) return {.k_blocks = Task::kEnd};

  const Experts& experts = layer.experts;
  const moe::RowBlock block{words.x, words.y, words.z};
  const TableEntry entry = experts.table[block.group * kProjections + projection];
  const int outputs = product.is_fc1 ? entry.intermediate : experts.hidden;
  const int all_k_blocks = (product.is_fc1 ? experts.hidden : entry.intermediate) / exl3::kKBlockSize;
  const int segment_k_blocks = ceil_div(all_k_blocks, product.segments);
  const int first_k_block = segment * segment_k_blocks;
  const int k_blocks =
      product.split ? max(0, min(segment_k_blocks, all_k_blocks - first_k_block)) : all_k_blocks;
  const int tile_row_bytes = outputs * entry.half_bits;
  const int after_gate = projection == kUp ? 1 : 0;
  return {.weights = experts.trellises + entry.start * kTrellisUnitBytes +
                     std::int64_t{first_k_block} * 4 * tile_row_bytes + first_column * entry.half_bits,
          .input = product.input + (after_gate * all_k_blocks + first_k_block) * product.k_block_bytes +
                   std::int64_t{block.first_row} * kKBlockRowBytes,
          .sums = product.sums + segment * product.segment_size +
                  std::int64_t{block.first_row} * product.columns +
                  (product.activates ? 0 : after_gate * experts.intermediate) + first_column,
          .tile_row_bytes = static_cast<std::uint32_t>(tile_row_bytes),
          .k_blocks = first_column < outputs ? k_blocks : 0,
          .segment_k_blocks = segment_k_blocks,
          .half_bits = entry.half_bits,
          .sums_stride = product.columns,
          .rows = static_cast<std::int16_t>(block.rows),
          .columns = static_cast<std::int16_t>(min(kTaskColumns, outputs - first_column)),
          .block = block_index,
          .first_row = block.first_row,
          .first_column = first_column,
          .expert = static_cast<std::int16_t>(block.group),
          .ending = !product.activates  ? Ending::store
                    : projection == kUp ? Ending::activate
                                        : Ending::keep};
}

// Tells the compiler that all lanes hold the same value.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

// Where FC1 activates, tasks come in pairs: the gate, and then up.
__device__ __forceinline__ int task_of_pair(const Product& product, int pair, int projection) {
  return pair + (product.column_groups.divide(pair) + projection) * product.column_groups.value;
}

__device__ __forceinline__ int task_in_turn(const Product& product, int turn) {
  if (!product.activates) return static_cast<int>(turn * gridDim.x + blockIdx.x);
  return task_of_pair(product, static_cast<int>(turn / 2 * gridDim.x + blockIdx.x), turn % 2);
}

// Where FC1 gathers, a block draws a ticket for each batch. Ticket t is the share of pair t, and the tasks of
// a pair so much earlier that all shares of its rows have lower tickets. Blocks that run hold those, so no
// block can wait for one that has not started. For a whole warp.
__device__ __forceinline__ Task draw_ticket(const Layer& layer, const Product& product, int blocks,
                                            int lane) {
  constexpr int kTicketTasks = 3;
  const int ticket = uniform(lane == 0 ? atomicAdd(layer.packing.counters, 1) : 0);
  const bool is_share = lane == 0;
  // A further round of the grid, so that the shares are mostly finished when their rows are wanted.
  const int lead = product.column_groups.value + static_cast<int>(gridDim.x);
  const int pair = is_share ? ticket : ticket - lead;
  Task task = find_task(layer, product, blocks, task_of_pair(product, max(pair, 0), lane == 2 ? kUp : kGate));
  task.is_share = is_share;
  if (is_share) task.k_blocks = task.k_blocks == Task::kEnd ? 0 : 1;
  if (pair < 0) task.k_blocks = 0;
  if (lane >= kTicketTasks) task.k_blocks = Task::kEndOfBatch;
  return task;
}

// In shared memory. The writer and each reader keep a place of their own in it, from product to product.
class TaskQueue {
 public:
  __device__ __forceinline__ void init(int reading_threads) {
    for (ptx::StageBarriers& batch : barriers_) {
      batch.full.init(kWarp);
      batch.empty.init(reading_threads);
    }
  }

  // For a whole warp. The grid's blocks take turns at the tasks, unless they gather.
  template <bool MayGather = false>
  __device__ __forceinline__ void write(const Layer& layer, const Product& product, ptx::Stage& place) {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    const int blocks = __ldcg(layer.packing.block_count);
    bool ended = false;
#pragma unroll 1
    for (int turn = lane % kBatch; !ended; turn += kBatch, place.advance(kBatches)) {
      barriers_[place.index].empty.wait(place.lap ^ 1);
      const Task task = MayGather && product.gathers
                            ? draw_ticket(layer, product, blocks, lane)
                            : find_task(layer, product, blocks, task_in_turn(product, turn));
      if (lane < kBatch) tasks_[place.index][lane] = task;
      barriers_[place.index].full.arrive();
      ended = __any_sync(0xFFFFFFFF, task.k_blocks == Task::kEnd) != 0;
    }
  }

  // Calls carry_out(task, k_blocks) for one product's tasks.
  template <bool WholeWarp, class CarryOut>
  __device__ __forceinline__ void for_each(ptx::Stage& place, const CarryOut& carry_out) {
    int k_blocks = 0;
#pragma unroll 1
    for (; k_blocks != Task::kEnd; place.advance(kBatches)) {
      barriers_[place.index].full.wait(place.lap);
#pragma unroll 1
      for (int i = 0; i < kBatch; ++i) {
        const Task& task = tasks_[place.index][i];
        k_blocks = WholeWarp ? uniform(task.k_blocks) : task.k_blocks;
        if (k_blocks < 0) break;
        if (k_blocks > 0) carry_out(task, k_blocks);
      }
      barriers_[place.index].empty.arrive();
    }
  }

 private:
  static constexpr int kWarp = 32;
  static constexpr int kBatch = 12;
  static constexpr int kBatches = 2;

  Task tasks_[kBatches][kBatch];
  ptx::StageBarriers barriers_[kBatches];
};

}  // namespace samebits::exl3_moe
