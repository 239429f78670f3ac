#include "reference/adjust_logits.hpp"

#include <fmt/core.h>

#include "families/families.hpp"
#include "families/on_host.hpp"
#include "harness/accuracy.hpp"
#include "ops/select/adjust/op.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr std::int64_t kSources = 5;
constexpr std::int64_t kMasks = 3;

// Rows take the values in turn, and take the next in the next draw. The lists' lengths are coprime, so that
// all kinds of rows occur.
template <class T>
Fill in_turn(const std::vector<T>& values, std::int64_t per_row = 1) {
  return [=](const TensorView& view, const Draw& draw) {
    for (std::int64_t i = 0; i < view.elements(); ++i)
      view.as<T>()[i] = values.at((i + draw.number * per_row) % values.size());
  };
}

// Rows like a model's, with crowded ties, with masked tokens, with NaN and with infinity.
void fill_logits(const TensorView& logits, const Draw& draw) {
  const std::int64_t width = logits.shape[1];
  fill_random(logits, draw.seed);
  for (std::int64_t i = 0; i < logits.elements(); ++i) {
    const float x = logits.as<float>()[i];
    logits.as<float>()[i] = std::array<float, kSources>{3 * x, std::round(x), x < 0 ? -kInfinity : x,
                                                        x > 2 ? -kNan : x, x > 2 ? kInfinity : x}
                                .at(i / width);
  }
}

// Appends a row, with a bound for each of its values.
void expect_row(const Views& v, std::int64_t row, Expectation& out) {
  const auto integer = [&](std::string_view name, std::int64_t i) { return v[name].as<std::int32_t>()[i]; };
  const auto number = [&](std::string_view name, std::int64_t i) { return double{v[name].as<float>()[i]}; };
  const std::int64_t width = v["logits"].shape[1];
  const int source = integer("sources", row);
  std::vector<double> logits(width, kNan);
  std::vector<double> bound(width);
  if (source >= 0 && source < kSources) {
    logits = values_of(v["logits"].slice(0, source, 1));
    const reference::Penalties by{number("penalties", 3 * row), number("penalties", 3 * row + 1),
                                  number("penalties", 3 * row + 2)};
    const std::int64_t end =
        std::min<std::int64_t>(integer("edit_ranges", 2 * row + 1), v["edit_tokens"].elements());
    for (std::int64_t edit = std::max(integer("edit_ranges", 2 * row), 0); edit < end; ++edit) {
      const int token = integer("edit_tokens", edit);
      const int count = integer("edit_counts", edit);
      if (token < 0 || token >= width) continue;
      logits[token] = reference::penalized(logits[token], number("edit_biases", edit), count >= 0, count, by);
      if (std::isfinite(logits[token]))
        bound[token] = 4 * kF32Roundoff *
                       (std::abs(logits[token]) + std::abs(by.frequency * count) + std::abs(by.presence));
    }
    const int mask = integer("mask_rows", row);
    for (std::int64_t token = 0; token < width && mask >= 0 && mask < kMasks; ++token) {
      const auto word = static_cast<std::uint32_t>(integer("masks", mask * v["masks"].shape[1] + token / 32));
      if ((word & 1U << token % 32) == 0) logits[token] = -kInfinity;
    }
    if (number("min_p", row) > 0 && number("temperatures", row) > 0)
      reference::apply_min_p(logits, number("min_p", row), number("temperatures", row));
  }
  out.exact.insert(out.exact.end(), logits.begin(), logits.end());
  out.bound.insert(out.bound.end(), bound.begin(), bound.end());
}

std::vector<Expectation> expectations(const Views& v) {
  Expectation out{"out"};
  for (std::int64_t row = 0; row < v["sources"].elements(); ++row) expect_row(v, row, out);
  return {out};
}

Case case_of(std::int64_t rows, std::int32_t width) {
  const std::int32_t edits = width / 3 + 3;
  // From the last token down, between two that do not exist.
  const Fill tokens = integers([=](std::int64_t i, const Draw&) {
    return static_cast<std::int32_t>(i == 0 ? width : width + 2 - 3 * i);
  });
  // The masks allow half of the tokens, a sixteenth, and none.
  const std::int64_t words = (width + 31) / 32;
  const Fill masks = integers([=](std::int64_t i, const Draw& draw) {
    const std::uint64_t bits = random_bits(draw.seed, i);
    return static_cast<std::int32_t>(
        std::array<std::uint64_t, kMasks>{bits, bits & bits >> 32 & 0x11111111, 0}.at(i / words));
  });
  return {
      .name = fmt::format("m{}_v{}", rows, width),
      .operands =
          {input("logits", f32, {kSources, width}, fill_logits).spaced(3, 1),
           input("sources", i32, {rows}, in_turn<int>({0, 1, 0, 2, 0, 3, 1, 4, -1, 0, kSources})).by_row(),
           input("edit_ranges", i32, {rows, 2},
                 in_turn<int>({0, edits, -5, INT32_MAX, 2, edits / 2, 9, 2, 1, 2}, 2))
               .by_row(),
           input("edit_tokens", i32, {edits}, tokens),
           input("edit_counts", i32, {edits}, in_turn<int>({-1, 1, 0, 7, 2})),
           input("edit_biases", f32, {edits}, in_turn<float>({0, 1.7F, 0, -0.3F, 0, -kInfinity, -100})),
           input("penalties", f32, {rows, 3}, in_turn<float>({1.3F, 0.4F, 0.7F, 1, 0, 0, 0.6F, -0.1F, -2}, 3))
               .by_row(),
           input("mask_rows", i32, {rows}, in_turn<int>({-1, 0, -1, 1, kMasks, 0, 2})).by_row(),
           input("masks", i32, {kMasks, words}, masks),
           input("min_p", f32, {rows},
                 in_turn<float>({0, 0.05F, 0, 1, 0.3F, kNan, 1e-40F, 0, -1, 0.01F, 7, 0, 0.5F}))
               .by_row(),
           input("temperatures", f32, {rows}, in_turn<float>({0.7F, 1, 0, 1.9F})).by_row(),
           output("out", f32, {rows, width}).by_row().spaced(5)},
      .bind =
          [](const Views& v) {
            return AdjustLogits{v["logits"],      v["sources"],     v["edit_ranges"],  v["edit_tokens"],
                                v["edit_counts"], v["edit_biases"], v["penalties"],    v["mask_rows"],
                                v["masks"],       v["min_p"],       v["temperatures"], v["out"]};
          },
      .reference = expectations,
      .small = width < 4096};
}

void count_each_token_once(AdjustLogits op, Session& session) {
  op.edit_counts = changed_on_host(op.edit_counts, session, [](std::span<std::int32_t> counts) {
    for (std::int32_t& count : counts) count = std::min(count, 1);
  });
  session.run(op);
}

void shift_masks(AdjustLogits op, Session& session) {
  op.masks = changed_on_host(op.masks, session, [](std::span<std::int32_t> words) {
    for (std::int32_t& word : words) word >>= 1;
  });
  session.run(op);
}

// In the whole batch, those are the rows' own.
void take_min_p_by_place(AdjustLogits op, Session& session) {
  op.min_p = changed_on_host(op.min_p, session, [](std::span<std::int32_t> bits) {
    for (std::size_t row = 0; row < bits.size(); row += 13) bits[row] = 0;
  });
  session.run(op);
}

void bake_masks(AdjustLogits op, Session& session) {
  op.masks = session.snapshot(op.masks);
  session.run(op);
}

}  // namespace

Spec adjust_logits_spec() {
  return {.op = AdjustLogits::kName,
          .cases = {case_of(29, 1), case_of(211, 301), case_of(29, 4000), case_of(13, 151936)},
          .faults = {{"each token counted once", Gate::accuracy, "m211_v301", count_each_token_once},
                     {"masks off by one token", Gate::bits, "m211_v301", shift_masks},
                     {"min-p by the place in the batch", Gate::invariance, "m211_v301", take_min_p_by_place},
                     {"masks baked into the graph", Gate::graphs, "m211_v301", bake_masks}}};
}

}  // namespace samebits::contract
