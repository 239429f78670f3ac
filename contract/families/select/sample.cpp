#include <fmt/core.h>

#include <numeric>

#include "families/families.hpp"
#include "families/on_host.hpp"
#include "harness/accuracy.hpp"
#include "reference/sampling.hpp"
#include "samebits/sampling.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using SampleOp = samebits::Sample;  // The harness has a Sample of its own.

struct Setting {
  float temperature;
  std::int32_t top_k;
  float top_p;
};

// Between them they take each path of the kernels: no cut, a cut within the short list, and a search of the
// whole row by count, by mass and by both.
constexpr std::array<Setting, 17> kSettings{{{0.7F, 50, 0.9F},
                                             {1, 0, 0.95F},
                                             {1.3F, 0, 1},
                                             {0.8F, 5000, 0.97F},
                                             {0, 7, 0.5F},
                                             {1, 0, 1},
                                             {0.6F, 0, 0.8F},
                                             {1, 1, 1},
                                             {2, 300, kNan},
                                             {kInfinity, 2, 1},
                                             {1e-40F, -1, 1.5F},
                                             {0.9F, 0, -1},
                                             {kNan, 0, 1},
                                             {1.5F, 1500, 1},
                                             {3, INT32_MAX, 0.999F},
                                             {0.1F, 20, 0.9999F},
                                             {kInfinity, 0, 0.37F}}};
constexpr std::int64_t kKinds = 13;  // Of rows. Prime to the count of settings, so that all pairs meet.

// `x` is bell-shaped.
float logit_of_kind(std::int64_t kind, float x, std::int64_t id, std::int64_t width) {
  const bool is_last = id == width - 1;
  const std::array<float, kKinds> kinds{
      x * x * x / 2,  // A few likely tokens and a long tail, like a model's.
      2 * x,
      std::round(2 * x),
      x / 4 - 100,
      is_last ? 60 : x,  // A log-probability of about -1e-21.
      x < 2 ? -kInfinity : x,
      id % 3 == 0 ? 0.0F : -0.0F,
      static_cast<float>(id) * 0x1p-10F,
      x * 9e37F,
      id == width / 2 ? -3 : -kInfinity,
      is_last ? kNan : x,
      x > 2.5F || is_last ? kInfinity : x,
      id < width / 2 || width % 2 == 1 ? -kNan : -kInfinity};
  return kinds.at(kind);
}

void fill_logits(const TensorView& logits, const Draw& draw) {
  const std::int64_t width = logits.shape[1];
  fill_random(logits, draw.seed);
  for (std::int64_t i = 0; i < logits.elements(); ++i) {
    logits.as<float>()[i] = logit_of_kind(i / width % kKinds, logits.as<float>()[i], i % width, width);
  }
}

// Rows take the settings in turn, and take the next in the next draw.
template <class T>
Fill settings(T Setting::*field) {
  return [field](const TensorView& view, const Draw& draw) {
    for (std::int64_t row = 0; row < view.elements(); ++row) {
      view.as<T>()[row] = kSettings.at((row + draw.number) % kSettings.size()).*field;
    }
  };
}

void fill_seeds(const TensorView& seeds, const Draw& draw) {
  for (std::int64_t row = 0; row < seeds.elements(); ++row) {
    seeds.as<std::int64_t>()[row] = static_cast<std::int64_t>(random_bits(draw.seed, row));
  }
}

struct RowResult {
  std::int32_t id;
  double raw = kNan;
  double sampled = kNan;
};

RowResult exact_row(const Views& v, std::int64_t row) {
  const std::vector<double> logits = values_of(v["logits"].slice(0, row, 1));
  const auto integer = [&](std::string_view name) { return v[name].as<std::int32_t>()[row]; };
  std::int32_t id = reference::greedy_choice(logits);
  if (!std::isfinite(logits[id]) || std::ranges::any_of(logits, [](double x) { return std::isnan(x); })) {
    return {id};
  }
  const float temperature = v["temperatures"].as<float>()[row];
  const std::vector<double> sampled =
      temperature > 0
          ? reference::logprobs(logits, temperature, integer("top_k"), v["top_p"].as<float>()[row])
          : reference::logprobs(logits, 1, 1);
  id = reference::gumbel_max(sampled, v["seeds"].as<std::int64_t>()[row], integer("positions"));
  const std::int32_t token = integer("scored") < 0 ? id : integer("scored");
  if (token >= std::ssize(logits)) return {id};
  return {id, reference::logprobs(logits)[token], sampled[token]};
}

std::vector<Expectation> expectations(const Views& v) {
  Expectation ids{"ids"};
  Expectation logprobs{"logprobs"};
  for (std::int64_t row = 0; row < v["logits"].shape[0]; ++row) {
    const RowResult exact = exact_row(v, row);
    ids.exact.push_back(exact.id);
    for (const double value : {exact.raw, exact.sampled}) {
      logprobs.exact.push_back(value < std::numeric_limits<float>::lowest() ? -kInfinity : value);
    }
  }
  logprobs.bound = relative_bound(logprobs.exact, (3 + 4 * std::log(v["logits"].shape[1])) * kF32Roundoff);
  return {ids, logprobs};
}

Case case_of(std::int64_t rows, std::int32_t width, std::int64_t shift = 0) {
  const Fill positions = integers([](std::int64_t row, const Draw& draw) {
    return static_cast<std::int32_t>(draw.number == 0 ? row : INT32_MAX - row);
  });
  const Fill scored = integers([=](std::int64_t row, const Draw& draw) {
    const auto any = static_cast<std::int32_t>(random_bits(draw.seed, row) % width);
    return std::array{-1, -1, -1, any, -7, width - 1, width}.at(row % 7);
  });
  return {.name = fmt::format("m{}_v{}", rows, width),
          .operands = {input("logits", f32, {rows, width}, fill_logits).by_row().spaced(4, shift),
                       input("temperatures", f32, {rows}, settings(&Setting::temperature)).by_row(),
                       input("top_k", i32, {rows}, settings(&Setting::top_k)).by_row(),
                       input("top_p", f32, {rows}, settings(&Setting::top_p)).by_row(),
                       input("seeds", i64, {rows}, fill_seeds).by_row(),
                       input("positions", i32, {rows}, positions).by_row(),
                       input("scored", i32, {rows}, scored).by_row(), output("ids", i32, {rows}).by_row(),
                       output("logprobs", f32, {rows, 2}).by_row()},
          .bind =
              [](const Views& v) {
                return SampleOp{v["logits"],    v["temperatures"], v["top_k"], v["top_p"],   v["seeds"],
                                v["positions"], v["scored"],       v["ids"],   v["logprobs"]};
              },
          .reference = expectations,
          .small = rows * width < 200'000};
}

void keep_one_too_many(SampleOp op, Session& session) {
  op.top_k = changed_on_host(op.top_k, session, [](std::span<std::int32_t> counts) {
    for (std::int32_t& count : counts) count += count > 0 && count < INT32_MAX ? 1 : 0;
  });
  session.run(op);
}

void drop_ragged_vec(SampleOp op, Session& session) {
  op.logits = op.logits.slice(1, 0, op.logits.shape[1] / 8 * 8);
  session.run(op);
}

// In the whole batch, a row's place is its position.
void key_noise_by_place(SampleOp op, Session& session) {
  op.positions = changed_on_host(op.positions, session, [](std::span<std::int32_t> positions) {
    std::iota(positions.begin(), positions.end(), 0);
  });
  session.run(op);
}

void bake_temperatures(SampleOp op, Session& session) {
  op.temperatures = session.snapshot(op.temperatures);
  session.run(op);
}

}  // namespace

Spec sample_spec() {
  constexpr std::int64_t kAllPairs = kKinds * kSettings.size();
  // The kernels lower their bar in one draw of 300, which takes a case of many rows.
  return {
      .op = SampleOp::kName,
      .cases = {case_of(kAllPairs, 1), case_of(kAllPairs, 2), case_of(kAllPairs, 301),
                case_of(5 * kAllPairs, 520), case_of(17, 2048, 1), case_of(17, 8200),
                case_of(kAllPairs, 6000), case_of(17, 50257), case_of(17, 151936),
                case_of(2, SampleOp::kMaxVocabulary)},
      .faults = {{"top-k keeps one too many", Gate::accuracy, "m221_v301", keep_one_too_many},
                 {"the ragged octet dropped", Gate::bits, "m221_v301", drop_ragged_vec},
                 {"noise keyed by the place in the batch", Gate::invariance, "m221_v301", key_noise_by_place},
                 {"temperatures baked into the graph", Gate::graphs, "m221_v301", bake_temperatures}}};
}

}  // namespace samebits::contract
