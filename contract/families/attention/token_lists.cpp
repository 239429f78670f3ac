#include "reference/token_lists.hpp"

#include <fmt/core.h>

#include <limits>

#include "families/families.hpp"
#include "families/on_host.hpp"
#include "samebits/token_lists.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr int kRequests = 5;
constexpr int kPagesEach = 7;

struct Shape {
  std::int64_t rows, blocks, ratio;
  std::int64_t page_size;  // Zero: there is no table.
  std::int64_t pages = 40;

  [[nodiscard]] std::int64_t width() const { return (blocks + 1) * ratio - 1; }
  // A little past a request's pages.
  [[nodiscard]] std::int64_t tokens() const { return std::max(page_size * (kPagesEach + 1), 3 * width()); }
  [[nodiscard]] std::string name() const {
    return fmt::format("m{}_k{}_r{}_p{}", rows, blocks, ratio, page_size);
  }
};

// From -2 to end + 1, and now and then an extreme.
Fill around(std::int64_t end) {
  return integers([end](std::int64_t index, const Draw& draw) {
    const std::uint64_t bits = random_bits(draw.seed, index);
    if (bits % 32 == 0)
      return bits % 64 == 0 ? std::numeric_limits<std::int32_t>::max()
                            : std::numeric_limits<std::int32_t>::min();
    return static_cast<std::int32_t>(static_cast<std::int64_t>((bits >> 8) % (end + 4)) - 2);
  });
}

// The last request's range ends past kv_indices.
void add_table(const Shape& shape, std::vector<Operand>& operands) {
  const auto starts = [](std::int64_t index, const Draw&) {
    return static_cast<std::int32_t>(index * kPagesEach);
  };
  operands.insert(operands.end(),
                  {input("requests", i32, {shape.rows}, around(kRequests)).by_row(),
                   input("kv_indptr", i32, {kRequests + 1}, integers(starts)),
                   input("kv_indices", i32, {kRequests * kPagesEach - 1}, around(shape.pages))});
}

PageTable bind_table(const Shape& shape, const Views& v) {
  return {v["requests"], v["kv_indptr"], v["kv_indices"], shape.page_size, shape.pages};
}

double resolved(const Shape& shape, const Views& v, std::int64_t row, std::int64_t token) {
  if (shape.page_size == 0) return static_cast<double>(token);
  const std::int64_t request = v["requests"].as<std::int32_t>()[row];
  if (request < 0 || request >= kRequests - 1) return -1;
  const std::span<const std::int32_t> own(v["kv_indices"].as<std::int32_t>() + request * kPagesEach,
                                          kPagesEach);
  return static_cast<double>(reference::slot_of(token, own, shape.page_size, shape.pages));
}

std::vector<Expectation> expected_lists(const Shape& shape, const Views& v) {
  Expectation list{"list"};
  Expectation counts{"counts"};
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    const std::span<const std::int32_t> blocks(v["blocks"].as<std::int32_t>() + row * shape.blocks,
                                               shape.blocks);
    std::vector<std::int64_t> tokens =
        reference::expand_blocks(blocks, v["positions"].as<std::int32_t>()[row], shape.ratio);
    counts.exact.push_back(static_cast<double>(tokens.size()));
    tokens.resize(shape.width(), -1);
    for (const std::int64_t token : tokens) list.exact.push_back(resolved(shape, v, row, token));
  }
  return {list, counts};
}

Case expansion_case(const Shape& shape) {
  Case result{
      .name = shape.name(),
      .operands = {input("blocks", i32, {shape.rows, shape.blocks}, around(shape.tokens() / shape.ratio / 2))
                       .by_row()
                       .spaced(1),
                   input("positions", i32, {shape.rows}, around(shape.tokens())).by_row(),
                   output("list", i32, {shape.rows, shape.width()}).by_row().spaced(2, 1),
                   output("counts", i32, {shape.rows}).by_row()},
      .bind =
          [shape](const Views& v) {
            ExpandBlocks op{v["blocks"], v["positions"], v["list"], v["counts"], shape.ratio};
            if (shape.page_size > 0) op.table = bind_table(shape, v);
            return op;
          },
      .reference = [shape](const Views& v) { return expected_lists(shape, v); },
      .small = shape.blocks < 100};
  if (shape.page_size > 0) add_table(shape, result.operands);
  return result;
}

Case resolution_case(const Shape& shape) {
  Case result{
      .name = fmt::format("m{}_w{}_p{}", shape.rows, shape.width(), shape.page_size),
      .operands =
          {input("tokens", i32, {shape.rows, shape.width()}, around(shape.tokens())).by_row().spaced(3, 1),
           output("slots", i32, {shape.rows, shape.width()}).by_row().spaced(1)},
      .bind =
          [shape](const Views& v) {
            return ResolveSlots{v["tokens"], v["slots"], bind_table(shape, v)};
          },
      .reference =
          [shape](const Views& v) {
            Expectation slots{"slots"};
            for (std::int64_t i = 0; i < v["tokens"].elements(); ++i)
              slots.exact.push_back(resolved(shape, v, i / shape.width(), v["tokens"].as<std::int32_t>()[i]));
            return std::vector{slots};
          },
      .small = shape.blocks < 100};
  add_table(shape, result.operands);
  return result;
}

void drop_tail(ExpandBlocks op, Session& session) {
  op.positions = changed_on_host(op.positions, session, [&](std::span<std::int32_t> positions) {
    for (std::int32_t& position : positions)
      position -= static_cast<std::int32_t>((position + std::int64_t{1}) % op.ratio * (position > 0));
  });
  session.run(op);
}

void bake_positions(ExpandBlocks op, Session& session) {
  op.positions = session.snapshot(op.positions);
  session.run(op);
}

void sort_by_address(ResolveSlots op, Session& session) {
  session.run(op);
  session.copy(changed_on_host(op.slots, session, std::ranges::sort), op.slots);
}

// The last has slots up to 2^31.
constexpr Shape kPagedShapes[] = {
    {40, 16, 4, 48}, {37, 512, 4, 1568}, {33, 5, 3, 7}, {21, 9, 1, 400, 5368709}};

}  // namespace

Spec expand_blocks_spec() {
  Spec spec{ExpandBlocks::kName,
            {expansion_case({70, 16, 4, 0}), expansion_case({9, 1, 1024, 0})},
            {{"a dropped tail", Gate::accuracy, "m70_k16_r4_p0", drop_tail},
             {"positions baked into the graph", Gate::graphs, "m70_k16_r4_p0", bake_positions}}};
  for (const Shape& shape : kPagedShapes) spec.cases.push_back(expansion_case(shape));
  return spec;
}

Spec resolve_slots_spec() {
  Spec spec{
      ResolveSlots::kName, {}, {{"slots sorted by address", Gate::accuracy, "m40_w67_p48", sort_by_address}}};
  for (const Shape& shape : kPagedShapes) spec.cases.push_back(resolution_case(shape));
  return spec;
}

}  // namespace samebits::contract
