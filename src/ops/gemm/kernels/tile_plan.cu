// Turns a problem and a schedule into the tile kernel's parameters.
#include <algorithm>

#include "core/tensor_map.cuh"
#include "ops/gemm/kernels/tile_params.cuh"

namespace samebits::gemm {
namespace {

constexpr int kPrefetchBytes = 32 * 1024;  // For each block.
constexpr int kNormSharedBytes = 6 * 1024;
constexpr int kMaxScaleChunks = 8;
constexpr int kHalfSharedBytes = 113 * 1024;  // Each block also takes 1 KiB for the system.

// The row units that are walked together, chosen so that DRAM is read as few times as possible.
int band_of(const Problem& problem, const Tiling& tiling) {
  constexpr std::int64_t kResidentBytes = 16 << 20;  // What stays in L2, whose two halves each keep a copy.
  constexpr std::int64_t kSquareWaveRows = 2048;
  const bool weights_stay = tiling.waves > 1 && problem.b.rows * problem.depth_bytes() <= kResidentBytes;
  const std::int64_t resident_rows = kResidentBytes / problem.depth_bytes();
  if (weights_stay && problem.a.rows > resident_rows) return 1;
  const std::int64_t rows = std::clamp(resident_rows, kSquareWaveRows, 4 * kSquareWaveRows);
  const int bands = static_cast<int>(ceil_div(problem.a.rows, rows));
  return ceil_div(tiling.row_units, bands);
}

Operand describe_operand(OperandMaps& maps, const Matrix& matrix, int tile_rows, int k_blocks, int sharers) {
  BoxLayout whole = boxes_of(matrix, tile_rows, kKBlockBytes);
  // With k-blocks as an axis of their own, a short last one would run on into the next row instead of reading
  // zeros.
  const bool one_box = k_blocks > 1 && whole.sizes[0] % kKBlockBytes == 0;
  if (one_box) {
    whole.sizes = {kKBlockBytes, whole.sizes[1], whole.sizes[0] / kKBlockBytes};
    whole.strides[1] = kKBlockBytes;
    whole.box[2] = k_blocks;
  }
  maps.whole_tile = make_tensor_map(whole);
  if (const auto rest = static_cast<std::uint32_t>(matrix.rows % tile_rows); rest > 0) {
    maps.last_tile = make_tensor_map(boxes_of(matrix, rest, kKBlockBytes));
  }
  return {
      .rows = static_cast<int>(matrix.rows), .tile_rows = tile_rows, .one_box = one_box, .sharers = sharers};
}

// Places everything behind p.stages stages, and returns the bytes in all.
int lay_out_shared_memory(Pipeline& p, const TileShape& shape, bool scaled) {
  p.staging_offset = p.stages * p.stage_bytes;
  p.scale_offset = p.staging_offset + (p.staged ? shape.warpgroups() * 64 * shape.staged_columns() * 2 : 0);
  p.scale_chunks =
      scaled ? std::min(ceil_div(p.stages * shape.k_blocks, kScaleChunk) + 1, kMaxScaleChunks) : 0;
  p.barrier_offset = p.scale_offset + p.scale_chunks * p.chunk_bytes;
  // wgmma reads whole bands of 64 rows, even past a short tile at the end of the last stage.
  const int end_of_reads = p.staging_offset + (shape.max_rows - p.tile_rows) * kKBlockBytes;
  return std::max<int>(end_of_reads, p.barrier_offset + (p.stages + p.scale_chunks) * sizeof(StageBarriers));
}

}  // namespace

int shared_budget(bool half_ring) { return half_ring ? kHalfSharedBytes : static_cast<int>(kMaxSharedBytes); }

int plan_pipeline(Pipeline& p, const Problem& problem, const TileShape& shape, int stages, int budget) {
  p.a_scale = problem.a_scale;
  p.k_blocks = problem.k_blocks();
  p.steps = ceil_div(problem.k_blocks(), shape.k_blocks);
  p.stage_bytes = (shape.columns + p.tile_rows) * shape.k_blocks * kKBlockBytes;
  p.chunk_bytes = (kMaxScaleRuns + p.tile_rows) * kScaleLineBytes;
  p.constant_weights = problem.constant_weights;
  if (p.staged) p.out_map = make_tensor_map(boxes_of(problem.out.matrix, 16, shape.store_columns() * 2));

  const bool scaled = problem.a.dtype == DType::e4m3;
  p.stages = std::clamp(stages, 2, kMaxStages);
  int shared_bytes = lay_out_shared_memory(p, shape, scaled);
  while (shared_bytes > budget && p.stages > 2) {
    --p.stages;
    shared_bytes = lay_out_shared_memory(p, shape, scaled);
  }
  return shared_bytes;
}

TileLaunch plan_tiles(const Problem& problem, const TileSchedule& schedule, const Launch& launch) {
  const TileShape& shape = schedule.shape;
  const Tiling tiling = tiling_of(problem, schedule, usable_sms(launch));
  const int weight_bytes = shape.columns * shape.k_blocks * kKBlockBytes;  // In one stage.
  TileParams p{{.tile_rows = tiling.tile_rows, .cluster = tiling.cluster.size(), .staged = tiling.staged}};
  p.out = problem.out;
  if (const Matrix& out = problem.out.matrix;
      problem.out.adds && out.rows_aligned(16) && out.columns % 2 == 0) {
    BoxLayout boxes = boxes_of(out, kEarlierRows, shape.columns * sizeof(float));
    boxes.swizzled = false;
    p.out_map = make_tensor_map(boxes);
    p.prefetches_earlier = true;
  }
  p.b_scale = problem.b_scale;
  p.row_units = tiling.row_units;
  p.column_units = tiling.column_units;
  p.clusters = tiling.clusters;
  p.band = Divisor::of(band_of(problem, tiling));
  p.last_band = Divisor::of(std::max(1, p.row_units % p.band.value));
  p.a = describe_operand(p.a_maps, problem.a, tiling.tile_rows, shape.k_blocks, tiling.cluster.columns);
  p.b = describe_operand(p.b_maps, problem.b, shape.columns, shape.k_blocks, tiling.cluster.rows);
  // Weights that are read just once should not push the activations out.
  if (tiling.waves == 1 || tiling.row_units == 1) p.b.eviction = ptx::Eviction::first;
  p.a.stage_offset = weight_bytes;

  const std::int64_t steps = ceil_div(problem.k_blocks(), shape.k_blocks);
  const int all_steps = static_cast<int>(std::min<std::int64_t>(steps * tiling.waves, 1 << 30));
  const bool gives_way = problem.constant_weights && launch.follows_small_kernel;
  // The norm of a decoding batch has blocks on every SM, which must not keep this kernel from starting.
  const bool leaves_room = gives_way && !schedule.half_ring && problem.a.rows > 16 && problem.a.rows <= 256;
  const int budget = shared_budget(schedule.half_ring) - (leaves_room ? kNormSharedBytes : 0);
  const int shared_bytes = plan_pipeline(p, problem, shape, all_steps, budget);
  const auto blocks = static_cast<unsigned>(p.clusters * p.cluster);
  if (gives_way && problem.a.rows <= 64) p.pace = Pace::of(std::size_t{blocks} * weight_bytes / p.b.sharers);
  // A neighbour that started early would spend its prefetch while this kernel still keeps DRAM busy.
  p.steps_before_next_kernel = schedule.half_ring ? std::max(0, all_steps - p.stages) : -1;
  p.prefetch_steps = !schedule.half_ring && problem.a.rows <= 16 ? kPrefetchBytes / weight_bytes : 0;
  return {p, blocks, static_cast<std::size_t>(shared_bytes)};
}

}  // namespace samebits::gemm
