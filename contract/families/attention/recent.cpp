// The rings of recent rows, and the pooling of blocks from them.
#include <fmt/format.h>

#include <algorithm>

#include "families/attention/recent_batch.hpp"
#include "families/families.hpp"
#include "ops/attention/pool/op.hpp"
#include "reference/windows.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr std::int64_t kPageSize = 48;

Case keep_case(const RecentBatch& batch, DType dtype, std::int64_t width, std::int64_t ring_size) {
  Case result{.name = fmt::format("q{}_ring{}", batch.rows_each, ring_size),
              .operands = batch.places(),
              .bind = [](const Views& v) { return KeepRecent{recent_in(v)}; },
              .small = true};
  append(result.operands, batch.recent_rows(dtype, width, ring_size));
  result.operands.back().written = true;
  result.reference = [=](const Views& v) {
    Expectation rings{"rings", values_of(v["rings"])};
    for (std::int64_t row = 0; row < batch.rows(); ++row) {
      const int position = v["positions"].as<int>()[row];
      if (position >= 0)
        std::ranges::copy(batch.token(v, row, position),
                          &rings.exact[(row / batch.rows_each * ring_size + position % ring_size) * width]);
    }
    return std::vector{rings};
  };
  return result;
}

void shorten_the_rings(KeepRecent op, Session& session) {
  op.recent.rings = op.recent.rings.slice(1, 0, op.recent.rings.shape[1] - 1);
  session.run(op);
}

template <class Op>
void bake_positions_of_rows(Op op, Session& session) {
  op.recent.positions = session.snapshot(op.recent.positions);
  session.run(op);
}

struct PoolShape {
  RecentBatch batch;
  int ratio;
  int width;
  bool overlaps;
  DType dtype;

  [[nodiscard]] int channels() const { return overlaps ? 2 * width : width; }
};

// The bound is that of docs/orders/windows.md.
void expect_entry(const PoolShape& shape, const Views& v, std::int64_t row, int position,
                  Expectation& entries) {
  const std::vector<double> bias = values_of(v["bias"]);
  const int start = position + 1 - shape.ratio;
  const int first = shape.overlaps ? std::max(start - shape.ratio, 0) : start;
  std::vector<std::vector<double>> tokens;
  for (int token = first; token <= position; ++token) tokens.push_back(shape.batch.token(v, row, token));
  for (int channel = 0; channel < shape.width; ++channel) {
    std::vector<double> logits;
    std::vector<double> values;
    for (int token = first; token <= position; ++token) {
      const int column = channel + (shape.overlaps && token >= start ? shape.width : 0);
      values.push_back(tokens[token - first][column]);
      logits.push_back(tokens[token - first][shape.channels() + column] +
                       bias[token % shape.ratio * shape.channels() + column]);
    }
    const reference::Mean mean = reference::weighted_mean(reference::softmax(logits), values);
    entries.exact[row * shape.width + channel] = mean.value;
    entries.bound[row * shape.width + channel] =
        static_cast<double>(2 * values.size() + 64) * kF32Roundoff * mean.magnitude;
  }
}

std::vector<Expectation> expected_pool(const PoolShape& shape, const Views& v) {
  const std::vector<double> zeros(v["entries"].elements());
  std::vector<Expectation> all{{"entries", zeros, zeros}, {"entry_slots"}, {"starts"}, {"last_blocks"}};
  for (std::int64_t row = 0; row < shape.batch.rows(); ++row) {
    const int position = v["positions"].as<int>()[row];
    const int slot = v["slots"].as<int>()[row];
    const bool ends = position >= 0 && (position + 1) % shape.ratio == 0;
    if (ends) expect_entry(shape, v, row, position, all[0]);
    const std::int64_t entry_slot =
        slot / kPageSize * ceil_div(kPageSize, shape.ratio) + slot % kPageSize / shape.ratio;
    const int blocks = (position + 1) / shape.ratio;
    all[1].exact.push_back(ends && slot >= 0 ? static_cast<double>(entry_slot) : -1);
    all[2].exact.push_back(ends ? position + 1 - shape.ratio : -1);
    all[3].exact.push_back(blocks - 1);
  }
  return all;
}

Case pool_case(const PoolShape& shape) {
  const std::int64_t rows = shape.batch.rows();
  Case result{
      .name = fmt::format("r{}_d{}{}", shape.ratio, shape.width, shape.overlaps ? "_overlapping" : ""),
      .operands = shape.batch.places(),
      .bind =
          [](const Views& v) {
            return PoolBlocks{recent_in(v), v["bias"],        v["slots"],  kPageSize,
                              v["entries"], v["entry_slots"], v["starts"], v["last_blocks"]};
          },
      .reference = std::bind_front(expected_pool, shape),
      .small = shape.ratio < 128};
  append(result.operands,
         shape.batch.recent_rows(shape.dtype, std::int64_t{2} * shape.channels(), 2 * shape.ratio + 1));
  const auto slots = [](std::int64_t row, const Draw& draw) {
    return static_cast<int>(row % 7 == 3 ? -1 : random_bits(draw.seed, row) % 999);
  };
  append(result.operands, {input("bias", f32, {shape.ratio, shape.channels()}).spaced(1),
                           input("slots", i32, {rows}, integers(slots)).by_row(),
                           output("entries", shape.dtype, {rows, shape.width}).by_row().spaced(1)});
  for (const char* name : {"entry_slots", "starts", "last_blocks"})
    result.operands.push_back(output(name, i32, {rows}).by_row());
  return result;
}

void drop_the_bias(PoolBlocks op, Session& session) {
  op.bias = session.scratch(f32, op.bias.shape);
  fill_bytes(op.bias, 0, session.stream());
  session.run(op);
}

}  // namespace

Spec keep_recent_spec() {
  return {.op = KeepRecent::kName,
          .cases = {keep_case({{0, 9, -1, 700}, 3}, bf16, 2056, 7), keep_case({{5, 0}, 12}, f32, 12, 5)},
          .faults = {{"a ring that wraps early", Gate::accuracy, "q3_ring7", shorten_the_rings},
                     {"positions baked into the graph", Gate::graphs, "q3_ring7",
                      bake_positions_of_rows<KeepRecent>}},
          .since = 2};
}

Spec pool_blocks_spec() {
  const RecentBatch batch{{0, 3, -1, 125, 254, 1023}, 9};
  return {.op = PoolBlocks::kName,
          .cases = {pool_case({batch, 4, 128, false, bf16}), pool_case({batch, 4, 300, true, f32}),
                    pool_case({batch, 128, 512, false, f32})},
          .faults = {{"the bias dropped", Gate::accuracy, "r4_d300_overlapping", drop_the_bias},
                     {"positions baked into the graph", Gate::graphs, "r4_d128",
                      bake_positions_of_rows<PoolBlocks>}},
          .since = 2};
}

}  // namespace samebits::contract
