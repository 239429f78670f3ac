// Turns a product and a schedule into the grouped kernel's parameters.
#include <algorithm>

#include "core/divisor.hpp"
#include "core/tensor_map.cuh"
#include "numerics/formats.hpp"
#include "ops/gemm/grouped/kernels/params.cuh"

namespace samebits::grouped {
namespace {

using gemm::kKBlockBytes;

CUtensorMap weight_map(const gemm::Stack& weights, int groups, int tile_columns) {
  BoxLayout layout = boxes_of(weights.first, tile_columns, kKBlockBytes);
  layout.sizes[2] = groups;
  if (groups > 1) layout.strides[1] = weights.stride_bytes;
  return make_tensor_map(layout);
}

}  // namespace

GroupedLaunch plan_product(const Product& product, const Schedule& schedule, int sms) {
  const gemm::TileShape& shape = schedule.shape;
  const BlockList& list = product.list;
  const Matrix& out = product.projections[0].out;
  // Quantized output always passes through the staging memory.
  Params p{{.tile_rows = list.max_rows, .staged = shape.can_stage(out) || out.dtype == DType::e4m3}};
  p.list = list;
  p.a = product.a;
  p.sources = product.sources;
  p.claims_tiles = schedule.claims_tiles;
  p.prefetch_steps = schedule.prefetch_steps;
  const int in_tile = schedule.pairs ? 2 : 1;
  const int columns = shape.columns / in_tile;
  p.projection_tiles = ceil_div(static_cast<int>(out.columns), columns);
  p.column_tiles = Divisor::of(p.projection_tiles * static_cast<int>(product.projections.size()) / in_tile);

  p.box_rows = Divisor::of(round_up(ceil_div(p.tile_rows, kBoxHeights), 8));
  for (int i = 0; i * p.box_rows.value < p.tile_rows; ++i) {
    const int rows = std::min((i + 1) * p.box_rows.value, p.tile_rows);
    p.a_maps[i] = make_tensor_map(boxes_of(product.a, rows, kKBlockBytes));
  }
  for (std::size_t i = 0; i < product.projections.size(); ++i) {
    p.projections[i] = product.projections[i];
    p.weight_maps[i] = weight_map(p.projections[i].weight, product.groups, columns);
  }

  constexpr int kQueueBytes = sizeof(TileQueue);
  const gemm::Problem rows{
      .a = product.a, .a_scale = product.a_scale, .out = {out}, .constant_weights = list.ready_early};
  p.queue_offset = gemm::plan_pipeline(p, rows, shape, gemm::kMaxStages,
                                       gemm::shared_budget(schedule.half_ring) - kQueueBytes);
  return {p, static_cast<unsigned>(std::min(sms, list.max_count * p.column_tiles.value)),
          static_cast<std::size_t>(p.queue_offset + kQueueBytes)};
}

void launch_product(const Product& product, const Schedule& schedule, const Launch& launch) {
  if (schedule.sets == Sets::portable) return launch_mma_product(product, schedule, launch);
  if (product.a.dtype == DType::e4m3) return launch_format<E4m3>(product, schedule, launch);
  if (product.a.dtype == DType::bf16) return launch_format<Bf16>(product, schedule, launch);
  launch_format<F16>(product, schedule, launch);
}

}  // namespace samebits::grouped
