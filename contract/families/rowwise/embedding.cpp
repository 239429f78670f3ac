#include "reference/embedding.hpp"

#include <fmt/core.h>

#include "families/families.hpp"
#include "samebits/embedding.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr std::int32_t kTableRows = 300;

std::int32_t id_of(std::int64_t token, const Draw& draw) {
  constexpr std::array kEdges{0, kTableRows - 1, -1, kTableRows, INT32_MAX, INT32_MIN};
  return token < std::ssize(kEdges) ? kEdges.at(token)
                                    : static_cast<std::int32_t>(random_bits(draw.seed, token) % kTableRows);
}

std::vector<Expectation> expectations(const Views& views) {
  const std::int64_t width = views["table"].shape[1];
  std::vector<double> table = values_of(views["table"]);
  table.insert(table.end(), width, kNan);  // For ids past the table.
  table.insert(table.end(), width, 0);     // For padding.
  std::vector<std::int32_t> ids;
  for (const double id : values_of(views["ids"]))
    ids.push_back(id < 0 ? kTableRows + 1 : std::min<double>(id, kTableRows));
  return {{"out", reference::embedding(ids, table, width)}};
}

void count_ids_from_one(Embedding op, Session& session) {
  op.table = op.table.slice(0, 1, kTableRows - 1);
  session.run(op);
}

}  // namespace

Spec embedding_spec() {
  Spec spec{.op = Embedding::kName,
            .faults = {{"ids off by one", Gate::bits, "m20_d576_bf16_to_f32", count_ids_from_one}}};
  for (const std::int64_t width : {37, 576, 4104}) {
    for (const DType dtype : kFloatDTypes) {
      for (const DType out : kFloatDTypes) {
        if (width > 1024 && (dtype != bf16 || out != f32)) continue;
        spec.cases.push_back(
            {.name = fmt::format("m20_d{}_{}_to_{}", width, to_string(dtype), to_string(out)),
             .operands = {input("ids", i32, {20}, integers(id_of)).by_row(),
                          input("table", dtype, {kTableRows, width}).with({{1, -kNan}, {2, kInfinity}}),
                          output("out", out, {20, width}).by_row().spaced(8)},
             .bind =
                 [](const Views& v) {
                   return Embedding{v["ids"], v["table"], v["out"]};
                 },
             .reference = expectations,
             .small = out == f32});
      }
    }
  }
  return spec;
}

}  // namespace samebits::contract
