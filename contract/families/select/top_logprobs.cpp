#include <fmt/core.h>

#include <numeric>

#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "ops/select/top_logprobs/op.hpp"
#include "reference/sampling.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr std::int64_t kSources = 9;
constexpr std::int64_t kRows = kSources + 2;

void fill_logits(const TensorView& logits, const Draw& draw) {
  const std::int64_t width = logits.shape[1];
  fill_random(logits, draw.seed);
  for (std::int64_t i = 0; i < logits.elements(); ++i) {
    const float x = logits.as<float>()[i];
    const std::int64_t id = i % width;
    const bool is_last = id == width - 1;
    const std::array<float, kSources> kinds{x * x * x / 2,
                                            std::round(x),
                                            id % 3 == 0 ? 0.0F : -0.0F,
                                            is_last ? 60 : x,
                                            id % 1024 == 7 ? x + 9 : x,  // One thread has all of the best.
                                            id == width / 2 ? -3 : -kInfinity,
                                            is_last ? -kNan : x,
                                            is_last ? kInfinity : x,
                                            -kInfinity};
    logits.as<float>()[i] = kinds.at(i / width);
  }
}

std::vector<Expectation> expectations(const Views& v, std::int64_t k) {
  const std::int64_t width = v["logits"].shape[1];
  Expectation ids{"ids"};
  Expectation logprobs{"logprobs"};
  Expectation scored{"scored_logprobs"};
  for (std::int64_t row = 0; row < v["sources"].elements(); ++row) {
    const int source = v["sources"].as<std::int32_t>()[row];
    std::vector<double> logits;
    if (source >= 0 && source < kSources) logits = values_of(v["logits"].slice(0, source, 1));
    if (std::ranges::any_of(logits, [](double x) { return std::isnan(x) || x == kInfinity; }) ||
        std::ranges::none_of(logits, [](double x) { return std::isfinite(x); }))
      logits.clear();
    const std::vector<double> all = logits.empty() ? logits : reference::logprobs(logits);
    const auto logprob = [&](int id) { return id >= 0 && id < std::ssize(all) ? all[id] : kNan; };
    std::vector<int> order(logits.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int left, int right) { return logits[left] > logits[right]; });
    order.resize(k, -1);
    for (const int id : order) {
      ids.exact.push_back(id);
      logprobs.exact.push_back(logprob(id));
    }
    scored.exact.push_back(logprob(v["scored"].as<std::int32_t>()[row]));
  }
  for (Expectation* each : {&logprobs, &scored})
    each->bound = relative_bound(each->exact, (3 + 4 * std::log(width)) * kF32Roundoff);
  return {ids, logprobs, scored};
}

Case case_of(std::int32_t width, std::int64_t k) {
  // From -1 to kSources, so two do not exist.
  const Fill sources = integers([](std::int64_t row, const Draw& draw) {
    return static_cast<std::int32_t>((row + 1 + draw.number) % kRows - 1);
  });
  const Fill scored = integers([=](std::int64_t row, const Draw& draw) {
    const auto any = static_cast<std::int32_t>(random_bits(draw.seed, row) % width);
    return std::array{any, -1, width, width - 1, any}.at(row % 5);
  });
  return {.name = fmt::format("v{}_k{}", width, k),
          .operands = {input("logits", f32, {kSources, width}, fill_logits).spaced(3, 1),
                       input("sources", i32, {kRows}, sources).by_row(),
                       input("scored", i32, {kRows}, scored).by_row(),
                       output("scored_logprobs", f32, {kRows}).by_row(),
                       output("ids", i32, {kRows, k}).by_row(), output("logprobs", f32, {kRows, k}).by_row()},
          .bind =
              [](const Views& v) {
                return TopLogprobs{v["logits"],          v["sources"], v["scored"],
                                   v["scored_logprobs"], v["ids"],     v["logprobs"]};
              },
          .reference = [k](const Views& v) { return expectations(v, k); },
          .small = width < 4096};
}

void skip_ragged_end(TopLogprobs op, Session& session) {
  op.logits = op.logits.slice(1, 0, op.logits.shape[1] / 1024 * 1024);
  session.run(op);
}

void bake_sources(TopLogprobs op, Session& session) {
  op.sources = session.snapshot(op.sources);
  session.run(op);
}

}  // namespace

Spec top_logprobs_spec() {
  return {.op = TopLogprobs::kName,
          .cases = {case_of(1, 3), case_of(13, 20), case_of(301, 1), case_of(3073, 5),
                    case_of(50257, TopLogprobs::kMaxTokens), case_of(151936, 20)},
          .faults = {{"the ragged end skipped", Gate::accuracy, "v3073_k5", skip_ragged_end},
                     {"sources baked into the graph", Gate::graphs, "v3073_k5", bake_sources}}};
}

}  // namespace samebits::contract
