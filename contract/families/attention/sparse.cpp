// The planted faults and the baseline of sparse attention and its halves.
#include <algorithm>

#include "core/has_cuda.hpp"
#include "families/attention/attention_batch.hpp"
#include "families/attention/fp8_cache.hpp"
#include "families/attention/sparse_cases.hpp"
#include "families/attention/sparse_lookup.hpp"
#include "families/families.hpp"
#include "families/on_host.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr const char* kEdges = "edges_h3_kv1_d256_w300_bf16";

void order_by_address(SparseAttention op, Session& session) {
  op.queries.slots = changed_on_host(op.queries.slots, session, std::ranges::sort);
  session.run(op);
}

// With few rows, a tile of holes comes first, which moves the ends of all segments.
void split_by_batch(SparseAttention op, Session& session) {
  constexpr std::int32_t kShift = 64;
  const TensorView slots = op.queries.slots;
  if (slots.shape[0] <= 16) {
    op.queries.slots = session.scratch(i32, {slots.shape[0], slots.shape[1] + kShift});  // Poison is -1.
    session.copy(slots, op.queries.slots.slice(1, kShift, slots.shape[1]));
    op.queries.counts =
        changed_on_host(op.queries.counts.value(), session, [](std::span<std::int32_t> counts) {
          for (std::int32_t& count : counts) count += kShift;
        });
  }
  session.run(op);
}

void bake_counts(SparseAttention op, Session& session) {
  op.queries.counts = session.snapshot(op.queries.counts.value());
  session.run(op);
}

template <class Op>
void drop_gate(Op op, Session& session) {
  op.gate.reset();
  session.run(op);
}

void start_at_segment_0(SparsePartials op, Session& session) {
  op.first_segment = 0;
  session.run(op);
}

void drop_last_segment(MergePartials op, Session& session) {
  for (TensorView* view : {&op.sums.weights, &op.sums.values}) *view = view->slice(2, 0, view->shape[2] - 1);
  session.run(op);
}

// Every row belongs to one request, whose pages lie in reverse.
void look_pages_up([[maybe_unused]] SparseAttention op, [[maybe_unused]] Session& session) {
  if constexpr (kHasCuda) {
    const auto pages = static_cast<std::int32_t>(op.queries.k_cache.shape[0]);
    const auto page_size = static_cast<std::int32_t>(op.queries.k_cache.shape[1]);
    op.queries.slots = changed_on_host(op.queries.slots, session, [&](std::span<std::int32_t> list) {
      for (std::int32_t& slot : list) {
        if (slot >= 0 && slot < pages * page_size) slot += (pages - 1 - 2 * (slot / page_size)) * page_size;
      }
    });
    const auto counting = [&](std::int64_t count, std::int32_t first, std::int32_t step) {
      return changed_on_host(session.scratch(i32, {count}), session, [=](std::span<std::int32_t> values) {
        for (std::int32_t i = 0; i < count; ++i) values[i] = first + i * step;
      });
    };
    const PageTable table{counting(op.out.shape[0], 0, 0), counting(2, 0, pages),
                          counting(pages, pages - 1, -1), page_size, pages};
    const Plan planned = plan(op);
    attend_looking_up(op, table,
                      {session.stream(), session.workspace(planned.workspace_bytes), planned.variant});
  }
}

bool has_bf16_heads_of_256(const Case& shape) {
  return shape.operands[0].dtype == bf16 && shape.operands[0].shape[2] == 256 &&
         !shape.name.ends_with("fp8_cache");
}

}  // namespace

Spec sparse_attention_spec() {
  Spec spec{SparseAttention::kName,
            sparse_attention_cases(),
            {{"ordering by physical address", Gate::bits, "mixed_h2_kv2_d128_w1300_f16", order_by_address},
             {"a split count taken from the batch", Gate::invariance, kEdges, split_by_batch},
             {"counts baked into the graph", Gate::graphs, kEdges, bake_counts},
             {"the gate dropped", Gate::accuracy, kEdges, drop_gate<SparseAttention>}},
            {{"pages looked up in the loop", "", look_pages_up, true, has_bf16_heads_of_256}}};
  add_fp8_cache_cases(
      spec, {"mixed_h20_kv1_d64_w131_bf16", "long_sum_h2_kv1_d64_w17500_f16", "mixed_h2_kv1_d256_w515_f16",
             "apart_h3_kv1_d256_w200_bf16", "apart_h4_kv2_d128_w200_bf16", "apart_h2_kv1_d128_w70_f16"});
  return as_attention(std::move(spec));
}

Spec sparse_partials_spec() {
  Spec spec{SparsePartials::kName,
            sparse_partials_cases(),
            {{"first_segment ignored", Gate::bits, "mixed_h18_kv1_d64_w1600_f16_s1+9", start_at_segment_0}}};
  return as_attention(std::move(spec));
}

Spec merge_partials_spec() {
  return {MergePartials::kName,
          merge_partials_cases(),
          {{"the gate dropped", Gate::accuracy, "m5_h3_s17_d256", drop_gate<MergePartials>},
           {"the last segment dropped", Gate::accuracy, "m5_h3_s17_d256", drop_last_segment}}};
}

}  // namespace samebits::contract
