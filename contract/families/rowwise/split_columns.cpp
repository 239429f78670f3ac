#include <fmt/format.h>

#include "families/families.hpp"
#include "ops/rowwise/split/op.hpp"

namespace samebits::contract {
namespace {

constexpr std::int64_t kRows = 5;

Case split_case(const std::string& name, DType dtype, const std::vector<std::int64_t>& edges,
                std::int64_t width, bool joins) {
  const std::int64_t count = std::ssize(edges) - 1;
  const std::int64_t columns = round_up(edges.back(), 8);
  const auto reference = [=](const Views& v) {
    std::vector<double> matrix = values_of(v["matrix"]);
    std::vector<double> parts = values_of(v["parts"]);
    for (std::int64_t part = 0; part < count; ++part) {
      for (std::int64_t i = 0; i < kRows * width; ++i) {
        const std::int64_t column = edges[part] + i % width;
        if (column >= edges[part + 1]) continue;
        double& in_matrix = matrix[i / width * columns + column];
        double& in_part = parts[part * kRows * width + i];
        joins ? in_matrix = in_part : in_part = in_matrix;
      }
    }
    return std::vector{joins ? Expectation{"matrix", matrix} : Expectation{"parts", parts}};
  };
  Case result{.name = fmt::format("{}_{}", joins ? "join" : "split", name),
              .operands = {input("matrix", dtype, {kRows, columns}).spaced(8),
                           input("parts", dtype, {count, kRows, width})},
              .bind =
                  [=](const Views& v) {
                    return SplitColumns{v["matrix"], v["parts"], edges, joins};
                  },
              .reference = reference,
              .small = true};
  result.operands[joins ? 0 : 1].written = true;
  return result;
}

void drop_the_tail(SplitColumns op, Session& session) {
  for (std::int64_t& edge : op.edges) edge -= edge % 8;
  session.run(op);
}

void bake_the_matrix(SplitColumns op, Session& session) {
  op.matrix = session.snapshot(op.matrix);
  session.run(op);
}

}  // namespace

Spec split_columns_spec() {
  Spec spec{.op = SplitColumns::kName,
            .faults = {{"a ragged end dropped", Gate::accuracy, "join_ragged", drop_the_tail},
                       {"the matrix baked into the graph", Gate::graphs, "split_ragged", bake_the_matrix}},
            .since = 2};
  for (const bool joins : {false, true}) {
    spec.cases.push_back(split_case("ragged", DType::bf16, {0, 1280, 2432, 2507, 2507}, 1280, joins));
    spec.cases.push_back(split_case("unaligned", DType::f32, {3, 12, 19}, 9, joins));
  }
  return spec;
}

}  // namespace samebits::contract
