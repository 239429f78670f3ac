#include <fmt/format.h>

#include <algorithm>

#include "families/families.hpp"
#include "ops/moe/deal/op.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr std::int64_t kTokens = 37;
constexpr std::int64_t kRoutes = 6;

// Deals the experts out as cards, and sorts the hands.
std::vector<int> holders_of(int experts, int ranks) {
  std::vector<int> holders(experts);
  for (int expert = 0; expert < experts; ++expert) holders[expert] = expert % ranks;
  std::ranges::sort(holders);
  return holders;
}

Case deal_case(int experts, int ranks, int rank, std::int64_t pieces) {
  const std::int64_t slots = kRoutes * pieces;
  const auto ids = [experts](std::int64_t index, const Draw& draw) {
    return static_cast<int>(random_bits(draw.seed, index) % (experts + 2)) - 1;
  };
  const auto reference = [=](const Views& v) {
    const std::vector<int> holders = holders_of(experts, ranks);
    const auto first = static_cast<double>(std::ranges::lower_bound(holders, rank) - holders.begin());
    const std::vector<double> chosen = values_of(v["ids"]);
    const std::vector<double> weights = values_of(v["weights"]);
    std::vector<Expectation> all{{"own_ids"}, {"rows"}, {"slot_weights"}};
    for (std::int64_t slot = 0; slot < kTokens * slots; ++slot) {
      const double id = chosen[slot / pieces];
      const int holder = id >= 0 && id < experts ? holders[static_cast<int>(id)] : -1;
      if (slot % pieces == 0) all[0].exact.push_back(holder == rank ? id - first : -1);
      all[1].exact.push_back(holder < 0 ? -1 : static_cast<double>(holder * kTokens * slots + slot));
      all[2].exact.push_back(weights[slot / pieces]);
    }
    return all;
  };
  return {.name = fmt::format("e{}_rank{}_of{}", experts, rank, ranks),
          .operands = {input("ids", i32, {kTokens, kRoutes}, integers(ids)).spaced(1),
                       input("weights", f32, {kTokens, kRoutes}).spaced(1),
                       output("own_ids", i32, {kTokens, kRoutes}).spaced(1),
                       output("rows", i32, {kTokens, slots}).spaced(1),
                       output("slot_weights", f32, {kTokens, slots}).spaced(1)},
          .bind =
              [=](const Views& v) {
                return DealRoutes{v["ids"],          v["weights"], v["own_ids"], v["rows"],
                                  v["slot_weights"], experts,      ranks,        rank};
              },
          .reference = reference,
          .small = true};
}

void deal_evenly(DealRoutes op, Session& session) {
  op.experts = round_up(op.experts, op.ranks);
  session.run(op);
}

void bake_ids(DealRoutes op, Session& session) {
  op.ids = session.snapshot(op.ids);
  session.run(op);
}

}  // namespace

Spec deal_routes_spec() {
  return {.op = DealRoutes::kName,
          .cases = {deal_case(256, 4, 3, 1), deal_case(10, 4, 1, 3), deal_case(3, 8, 5, 1)},
          .faults = {{"shares taken to be even", Gate::accuracy, "e10_rank1_of4", deal_evenly},
                     {"ids baked into the graph", Gate::graphs, "e256_rank3_of4", bake_ids}},
          .since = 2};
}

}  // namespace samebits::contract
