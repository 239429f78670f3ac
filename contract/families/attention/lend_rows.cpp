#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "families/families.hpp"
#include "ops/attention/lend/op.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Step = LendRows::Step;

constexpr std::int64_t kPages = 7;
constexpr std::int64_t kPageSize = 16;
constexpr std::int64_t kWidth = 216;
constexpr int kRanks = 3;
constexpr int kRank = 1;
constexpr std::int64_t kOwnRows = ceil_div(kPageSize, kRanks);
constexpr std::int64_t kListed = 20;
constexpr std::array kRequests{1, -1, 0};
constexpr std::array kIndptr{1, 3, 6};

template <class Values>
Operand indices(const char* name, const Values& values) {
  return input(name, i32, {std::ssize(values)},
               integers([values](std::int64_t index, const Draw&) { return values[index]; }));
}

// Of each entry, or -1.
std::vector<std::int64_t> slots_of(const Views& v) {
  const auto slot = [&](int first, int end, std::int64_t token) {
    const std::int64_t index = first + token / kPageSize;
    return token < 0 || index >= end ? -1 : v["kv_indices"].as<int>()[index] * kPageSize + token % kPageSize;
  };
  std::vector<std::int64_t> slots;
  if (!v.find("tokens")) {
    for (std::int64_t i = 0; i < kPages * kPageSize; ++i) slots.push_back(slot(kIndptr[0], kIndptr[2], i));
    return slots;
  }
  for (const double token : values_of(v["tokens"])) {
    const int request = kRequests.at(slots.size() / kListed);
    slots.push_back(
        request < 0 ? -1 : slot(kIndptr.at(request), kIndptr.at(request + 1), static_cast<int>(token)));
  }
  return slots;
}

Expectation expected_of(const Views& v, Step step, std::int64_t first, bool by_pages) {
  Expectation whole{"whole", values_of(v["whole"])};
  Expectation own{"own", values_of(v["own"])};
  const std::vector<std::int64_t> slots = slots_of(v);
  const std::int64_t count = step == Step::keep ? std::ssize(slots) : v["lent"].shape[0];
  Expectation lent{"lent",
                   step == Step::collect ? values_of(v["lent"]) : std::vector<double>(count * kWidth)};
  const auto row = [](Expectation& rows, std::int64_t index) { return &rows.exact[index * kWidth]; };
  for (std::int64_t entry = 0; entry < count; ++entry) {
    const std::int64_t slot = slots[first + entry];
    if (slot < 0) continue;
    if (step == Step::collect) std::copy_n(row(lent, entry), kWidth, row(whole, slot));
    const std::int64_t page = slot / kPageSize;
    const std::int64_t in_page = slot % kPageSize;
    if ((by_pages ? page : in_page) % kRanks != kRank) continue;
    double* kept =
        row(own, by_pages ? page / kRanks * kPageSize + in_page : page * kOwnRows + in_page / kRanks);
    if (step == Step::keep) std::copy_n(row(whole, slot), kWidth, kept);
    if (step == Step::lend) std::copy_n(kept, kWidth, row(lent, entry));
  }
  if (step == Step::collect) return whole;
  return step == Step::keep ? own : lent;
}

Case lend_case(const char* name, Step step, bool has_tokens, std::int64_t first = 0, std::int64_t count = 0,
               bool by_pages = false) {
  // No page and no token of a row comes twice.
  const auto pages = [](std::int64_t index, const Draw& draw) {
    return static_cast<int>((3 * index + draw.number) % kPages);
  };
  const auto tokens = [](std::int64_t index, const Draw&) { return static_cast<int>(index * 7 % 53) - 2; };
  Case result{
      .name = fmt::format("{}_{}{}", name, has_tokens ? "tokens" : "pages", by_pages ? "_by_pages" : ""),
      .operands = {input("whole", bf16, {kPages, kPageSize, kWidth}),
                   input("own", bf16,
                         by_pages ? Dims{ceil_div(kPages, kRanks), kPageSize, kWidth}
                                  : Dims{kPages, kOwnRows, kWidth}),
                   indices("requests", kRequests), indices("kv_indptr", kIndptr),
                   input("kv_indices", i32, {kPages}, integers(pages))},
      .bind =
          [=](const Views& v) {
            const RowPlaces places{v["requests"], v["requests"], v["kv_indptr"], v["kv_indices"]};
            return LendRows{step,           v["whole"], v["own"], places, v.find("tokens"),
                            v.find("lent"), first,      kRanks,   kRank,  by_pages};
          },
      .reference = [=](const Views& v) { return std::vector{expected_of(v, step, first, by_pages)}; },
      .small = true};
  result.operands[0].written = step == Step::collect;
  result.operands[1].written = step == Step::keep;
  if (has_tokens)
    result.operands.push_back(
        input("tokens", i32, {std::ssize(kRequests), kListed}, integers(tokens)).spaced(3));
  if (step == Step::lend) result.operands.push_back(output("lent", bf16, {count, kWidth}));
  if (step == Step::collect) result.operands.push_back(input("lent", bf16, {count, kWidth}));
  return result;
}

void act_as_rank_0(LendRows op, Session& session) {
  op.rank = 0;
  session.run(op);
}

void bake_the_pages(LendRows op, Session& session) {
  op.places.kv_indices = session.snapshot(op.places.kv_indices);
  session.run(op);
}

}  // namespace

Spec lend_rows_spec() {
  return {.op = LendRows::kName,
          .cases = {lend_case("keep", Step::keep, true), lend_case("lend", Step::lend, true, 7, 50),
                    lend_case("lend", Step::lend, false, 10, 90),
                    lend_case("collect", Step::collect, true, 0, 60),
                    lend_case("collect", Step::collect, false, 30, 70),
                    lend_case("keep", Step::keep, true, 0, 0, true),
                    lend_case("lend", Step::lend, false, 10, 90, true)},
          .faults = {{"another rank's rows", Gate::accuracy, "keep_tokens", act_as_rank_0},
                     {"pages baked into the graph", Gate::graphs, "lend_pages", bake_the_pages}},
          .since = 2};
}

}  // namespace samebits::contract
