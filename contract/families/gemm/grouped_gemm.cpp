// The cases and planted faults of both grouped FP8 GEMMs.
#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "families/families.hpp"
#include "families/gemm/gemm_cases.hpp"
#include "ops/gemm/problem.hpp"
#include "samebits/fp8_grouped.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Integers = std::vector<std::int32_t>;

struct Shape {
  std::int64_t groups, n, k;
  DType out = f32;
  bool small = false;
  std::int64_t gap = 0;  // Between the weights of two groups.
};

// The second draw has them backwards, so a graph must follow the groups.
Operand listed(std::string name, const Integers& values) {
  return input(std::move(name), i32, {std::ssize(values)},
               integers([values](std::int64_t i, const Draw& draw) {
                 return values[draw.number == 0 ? i : std::ssize(values) - 1 - i];
               }))
      .by_row();
}

// Each row by the dense GEMM's reference. A row of no group keeps its values.
Expectation expectation_of(const Views& v, const Integers& group_of_row) {
  Expectation whole{"out", values_of(v["out"]), std::vector<double>(v["out"].elements())};
  const auto rows = std::ssize(group_of_row);
  for (std::int64_t first = 0, end = 0; first < rows; first = end) {
    const std::int32_t group = group_of_row[first];
    while (end < rows && group_of_row[end] == group) ++end;
    if (group < 0 || group >= v["b"].shape[0]) continue;
    const auto run = [&](const char* name) {
      return v[name].reshape({rows, v[name].shape[-1]}).slice(0, first, end - first);
    };
    const Expectation part = gemm_expectation({{{"a", run("a")},
                                                {"a_scale", run("a_scale")},
                                                {"b", gemm::member_of(v["b"], group)},
                                                {"b_scale", gemm::member_of(v["b_scale"], group)}}},
                                              false);
    std::ranges::copy(part.exact, whole.exact.begin() + first * v["out"].shape[-1]);
    std::ranges::copy(part.bound, whole.bound.begin() + first * v["out"].shape[-1]);
  }
  return whole;
}

// With rows of `a` along one axis, or along two if the first is the groups, which then make the batch.
Case case_of(const Shape& shape, const std::vector<std::int64_t>& rows, const Operand& groups,
             const Integers& group_of_row) {
  constexpr std::int64_t kMaxReferenceProducts = 10'000'000;
  const auto rows_of = [&](std::int64_t width) {
    return rows.size() == 1 ? Dims{rows[0], width} : Dims{rows[0], rows[1], width};
  };
  const Fill scales = bell(0.25F / 32, 1.0F / 32);
  Operand b = input("b", e4m3, {shape.groups, shape.n, shape.k}, bell(32)).spaced(shape.gap);
  Operand b_scale =
      input("b_scale", f32, {shape.groups, fp8_blocks(shape.n), fp8_blocks(shape.k)}, scales).spaced(3);
  Case result{.name = fmt::format("g{}_m{}_n{}_k{}", shape.groups, rows.back(), shape.n, shape.k),
              .operands = {input("a", e4m3, rows_of(shape.k), bell(32)).by_row(),
                           input("a_scale", f32, rows_of(fp8_blocks(shape.k)), scales).by_row(),
                           rows.size() == 1 ? b : b.by_row(), rows.size() == 1 ? b_scale : b_scale.by_row(),
                           groups, state("out", shape.out, rows_of(shape.n)).by_row()},
              .small = shape.small};
  if (std::ssize(group_of_row) * shape.n * shape.k <= kMaxReferenceProducts)
    result.reference = [=](const Views& v) { return std::vector{expectation_of(v, group_of_row)}; };
  return result;
}

Case contiguous_case(const Shape& shape, const Integers& ids) {
  Case result = case_of(shape, {std::ssize(ids)}, listed("group_ids", ids), ids);
  result.bind = [](const Views& v) {
    return Fp8GroupedGemm{v["a"], v["a_scale"], v["b"], v["b_scale"], v["group_ids"], v["out"]};
  };
  return result;
}

// Runs of these lengths take the groups in turn. A negative length is that many rows of padding.
Case case_of_runs(const Shape& shape, const Integers& lengths) {
  Integers ids;
  std::int32_t runs = 0;
  for (const std::int32_t length : lengths)
    ids.insert(ids.end(), std::abs(length),
               length < 0 ? -1 : static_cast<std::int32_t>(runs++ % shape.groups));
  return contiguous_case(shape, ids);
}

// From -1 to `most`.
Integers scattered(std::int32_t most, int count) {
  Integers values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<std::int32_t>(random_bits(0, i) % (most + 2)) - 1;
  return values;
}

Case masked_case(const Shape& shape, std::int64_t rows, const Integers& counts) {
  Integers group_of_row(shape.groups * rows);
  for (std::int64_t i = 0; i < std::ssize(group_of_row); ++i)
    group_of_row[i] = i % rows < counts.at(i / rows) ? static_cast<std::int32_t>(i / rows) : -1;
  Case result = case_of(shape, {shape.groups, rows}, listed("counts", counts), group_of_row);
  result.bind = [](const Views& v) {
    return Fp8MaskedGemm{v["a"], v["a_scale"], v["b"], v["b_scale"], v["counts"], v["out"]};
  };
  return result;
}

template <class Op>
void scale_by_first_group(Op op, Session& session) {
  op.b_scale.strides[0] = 0;
  session.run(op);
}

template <class Op, TensorView Op::*Groups>
void bake_in(Op op, Session& session) {
  op.*Groups = session.snapshot(op.*Groups);
  session.run(op);
}

void take_group_of_row_before(Fp8GroupedGemm op, Session& session) {
  const TensorView ids = std::exchange(op.group_ids, session.scratch(i32, op.group_ids.shape));
  session.copy(ids, op.group_ids);
  session.copy(ids.slice(0, 0, ids.shape[0] - 1), op.group_ids.slice(0, 1, ids.shape[0] - 1));
  session.run(op);
}

void ignore_counts(Fp8MaskedGemm op, Session& session) {
  op.counts = session.scratch(i32, op.counts.shape);
  fill_bytes(op.counts, 0x7F, session.stream());
  session.run(op);
}

}  // namespace

Spec fp8_grouped_gemm_spec() {
  const Case ragged = case_of_runs({3, 137, 400, f32, true, 48}, {70, -3, 5, 72});
  Spec spec{Fp8GroupedGemm::kName,
            {ragged, case_of_runs({2, 72, 144, bf16, true}, {200, 131, -9}), case_of_runs({1, 1, 16}, {1}),
             case_of_runs({2, 8, 16}, {-5}), contiguous_case({4, 136, 128, f16}, scattered(4, 300)),
             // The edges of strips, bands and tiles, through both kinds of store.
             case_of_runs({5, 136, 128, bf16},
                          {1, 15, 16, 17, 63, 64, 65, 128, -2, 129, 144, 192, 193, 256, 257, 321}),
             case_of_runs({3, 24, 2320}, {64, 65, 256, 9, 129, 193}),
             // More tiles than SMs, and more rows than one pass of the kernel that lists them.
             case_of_runs({3, 2104, 48, f16}, {300, 40, 600, 180}),
             case_of_runs({3, 8, 16}, {9000, -100, 7300, 1, 32, 567}),
             case_of_runs({3, 72, 256, bf16, false, std::int64_t{1} << 31}, {9, 70, 20})},
            {{"the first group's scales for every group", Gate::accuracy, ragged.name,
              scale_by_first_group<Fp8GroupedGemm>},
             {"a group's first row takes its neighbour's weights", Gate::bits, ragged.name,
              take_group_of_row_before},
             {"ids baked in at capture", Gate::graphs, ragged.name,
              bake_in<Fp8GroupedGemm, &Fp8GroupedGemm::group_ids>}}};
  spec.products = Products::fp8;
  return spec;
}

Spec fp8_masked_gemm_spec() {
  const Case ragged = masked_case({4, 137, 400, f32, true, 48}, 20, {4, 0, 20, 17});
  Spec spec{Fp8MaskedGemm::kName,
            {ragged, masked_case({7, 136, 128, bf16}, 300, {300, 1, -4, 129, 1000, 64, 257}),
             masked_case({6, 1096, 1168, bf16}, 128, {4, 1, 0, 8, 17, 4}),
             masked_case({150, 16, 32, f16}, 7, scattered(8, 150))},
            {{"the first group's scales for every group", Gate::accuracy, ragged.name,
              scale_by_first_group<Fp8MaskedGemm>},
             {"rows after the count written", Gate::bits, ragged.name, ignore_counts},
             {"counts baked in at capture", Gate::graphs, ragged.name,
              bake_in<Fp8MaskedGemm, &Fp8MaskedGemm::counts>}}};
  spec.products = Products::fp8;
  return spec;
}

}  // namespace samebits::contract
