#include <numeric>

#include "ops/select/sampling/order.hpp"
#include "reference/sampling.hpp"
#include "samebits/sampling.hpp"
#include "support/on_device.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

using enum DType;
using Logits = std::vector<float>;
using Ids = std::vector<std::int32_t>;

struct Ask {
  float temperature = 1;
  std::int32_t top_k = 0;
  float top_p = 1;
  std::int64_t seed = 0;
  std::int32_t position = 0;
  std::int32_t scored = -1;
};

struct Answer {
  std::int32_t id;
  float raw;
  float sampled;
};

// The tensors of a call in which every row has the same logits.
struct Rows {
  Rows(const Logits& row, const std::vector<Ask>& asks, Device device) {
    const std::int64_t rows = std::ssize(asks);
    const auto hold = [&](const auto& values, DType dtype, const Dims& shape) -> TensorView {
      return held.emplace_back(Tensor::copy_of(TensorView::packed(values.data(), dtype, shape), device));
    };
    const auto column = [&]<class T>(T Ask::*field, DType dtype) {
      std::vector<T> values(rows);
      std::ranges::transform(asks, values.begin(), field);
      return hold(values, dtype, {rows});
    };
    Logits all;
    for (std::int64_t i = 0; i < rows; ++i) all.insert(all.end(), row.begin(), row.end());
    op = {hold(all, f32, {rows, std::ssize(row)}),
          column(&Ask::temperature, f32),
          column(&Ask::top_k, i32),
          column(&Ask::top_p, f32),
          column(&Ask::seed, i64),
          column(&Ask::position, i32),
          column(&Ask::scored, i32),
          hold(Ids(rows, -1), i32, {rows}),
          hold(Logits(2 * rows, 1), f32, {rows, 2})};
  }

  std::vector<Tensor> held;
  Sample op;
};

Logits bell_logits(std::int64_t width, float deviation) {
  const std::vector<double> values = values_of(random_tensor(f32, {width}, 1, deviation));
  return {values.begin(), values.end()};
}

std::vector<double> exact_logprobs(const Logits& logits, const Ask& ask) {
  return reference::logprobs({logits.begin(), logits.end()}, ask.temperature, ask.top_k, ask.top_p);
}

std::vector<double> exact_probabilities(const Logits& logits, const Ask& ask) {
  std::vector<double> values = exact_logprobs(logits, ask);
  for (double& value : values) value = std::exp(value);
  return values;
}

// Pearson's chi-square as a standard normal, by Wilson and Hilferty's cube root. An impossible outcome makes
// it infinite.
double surprise(const Ids& outcomes, const std::vector<double>& probabilities) {
  std::vector<double> counts(probabilities.size());
  for (const std::int32_t outcome : outcomes) ++counts.at(outcome);
  double sum = 0;
  double freedom = -1;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const double expected = probabilities[i] * static_cast<double>(outcomes.size());
    if (expected == 0 && counts[i] == 0) continue;
    sum += (counts[i] - expected) * (counts[i] - expected) / expected;
    ++freedom;
  }
  const double variance = 2 / (9 * freedom);
  return std::abs(std::cbrt(sum / freedom) - 1 + variance) / std::sqrt(variance);
}
constexpr double kMostSurprise = 4;

class Sampler : public OnDevice {
 protected:
  static std::vector<Answer> answers(const Logits& logits, const std::vector<Ask>& asks) {
    const Rows rows(logits, asks, device());
    run_now(rows.op);
    const std::vector<double> ids = values_of(rows.op.ids);
    const std::vector<double> logprobs = values_of(rows.op.logprobs);
    std::vector<Answer> result;
    result.reserve(ids.size());
    for (std::size_t i = 0; i < ids.size(); ++i) {
      result.push_back({static_cast<std::int32_t>(ids[i]), static_cast<float>(logprobs[2 * i]),
                        static_cast<float>(logprobs[2 * i + 1])});
    }
    return result;
  }
  static Answer answer(const Logits& logits, const Ask& ask) { return answers(logits, {ask}).front(); }

  // With `field` counting up from its value in `first`.
  template <class T>
  static std::vector<Answer> series(const Logits& logits, Ask first, T Ask::*field, std::size_t count) {
    std::vector<Ask> asks(count);
    for (Ask& ask : asks) {
      ask = first;
      ++(first.*field);
    }
    return answers(logits, asks);
  }
  template <class T>
  static Ids draws(const Logits& logits, const Ask& first, T Ask::*field, std::size_t count) {
    Ids ids(count);
    std::ranges::transform(series(logits, first, field, count), ids.begin(), &Answer::id);
    return ids;
  }

  static Ids kept(const Logits& logits, Ask ask) {
    ask.scored = 0;
    const std::vector<Answer> scores = series(logits, ask, &Ask::scored, logits.size());
    Ids ids;
    for (std::int32_t id = 0; id < std::ssize(scores); ++id) {
      if (scores[id].sampled != -kInfinity) ids.push_back(id);
    }
    return ids;
  }
};

INSTANTIATE_TEST_SUITE_P(On, Sampler, ::testing::Bool(),
                         [](const auto& on_gpu) { return on_gpu.param ? "Gpu" : "Cpu"; });

TEST_P(Sampler, DrawsFollowTheExactProbabilities) {
  const Logits logits = bell_logits(43, 1);
  for (const Ask& ask : {Ask{}, Ask{1.7F}, Ask{0.7F, 12}, Ask{1, 0, 0.8F}, Ask{1.3F, 20, 0.7F}}) {
    const std::vector<double> probabilities = exact_probabilities(logits, ask);
    EXPECT_LT(surprise(draws(logits, ask, &Ask::position, 20000), probabilities), kMostSurprise);
    EXPECT_LT(surprise(draws(logits, ask, &Ask::seed, 20000), probabilities), kMostSurprise);
  }
  // The test can tell temperatures that are a tenth apart.
  EXPECT_GT(surprise(draws(logits, {1.1F}, &Ask::position, 20000), exact_probabilities(logits, {})),
            kMostSurprise);
}

// Each token of the tail wins only with noise whose 16 leading bits are zero, or nearly so.
TEST_P(Sampler, ALongTailGetsItsShare) {
  Logits logits(65537, 0);
  logits[0] = std::log(65536.0F);
  Ids quarters = draws(logits, {}, &Ask::position, 400);
  for (std::int32_t& id : quarters) id = ceil_div(id, 16384);
  EXPECT_LT(surprise(quarters, {0.5, 0.125, 0.125, 0.125, 0.125}), kMostSurprise);
}

TEST_P(Sampler, NeighbouringPositionsAndSeedsAreIndependent) {
  constexpr int kTokens = 10;
  const Logits logits(kTokens, 0);
  const Ids first = draws(logits, {.seed = 5, .position = 1}, &Ask::position, 20000);
  for (const Ask& other : {Ask{.seed = 5, .position = 2}, Ask{.seed = 6, .position = 1}, Ask{.seed = 6},
                           Ask{.seed = 5 + (std::int64_t{1} << 32), .position = 1}}) {
    Ids pairs = draws(logits, other, &Ask::position, first.size());
    for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] += kTokens * first[i];
    EXPECT_LT(surprise(pairs, std::vector(100, 0.01)), kMostSurprise);
  }
}

TEST_P(Sampler, ScoringLeavesTheDrawAloneAndRepeatsItsBits) {
  const Logits logits = bell_logits(3001, 2);
  for (Ask ask : {Ask{0}, Ask{0.9F}, Ask{0.9F, 40, 0.9F}}) {
    const Answer drawn = answer(logits, ask);
    ask.scored = 0;
    for (const Answer& other : series(logits, ask, &Ask::scored, 20)) EXPECT_EQ(other.id, drawn.id);
    ask.scored = drawn.id;
    EXPECT_EQ(answer(logits, ask).raw, drawn.raw);
    EXPECT_EQ(answer(logits, ask).sampled, drawn.sampled);
    ask.scored = 3001;
    const Answer outside = answer(logits, ask);
    EXPECT_TRUE(outside.id == drawn.id && std::isnan(outside.raw) && std::isnan(outside.sampled));
  }
}

TEST_P(Sampler, WithoutScoredTokensTheDrawnOnesAreScored) {
  const Logits logits = bell_logits(300, 2);
  const Ask ask{.temperature = 0.8F, .seed = 5};
  Rows rows(logits, {ask}, device());
  rows.op.scored.reset();
  run_now(rows.op);
  const Answer expected = answer(logits, ask);
  EXPECT_EQ(values_of(rows.op.ids), std::vector<double>{static_cast<double>(expected.id)});
  EXPECT_EQ(values_of(rows.op.logprobs), (std::vector<double>{expected.raw, expected.sampled}));
}

TEST_P(Sampler, TopKKeepsTheBestWithTiesToTheLowerId) {
  EXPECT_EQ(kept({2, 1, 3, 2, 2}, {.top_k = 3}), (Ids{0, 2, 3}));
  EXPECT_EQ(kept({-1, -0.0F, 0.0F}, {.top_k = 1}), (Ids{1}));
  EXPECT_EQ(kept({-kInfinity, 1, -kInfinity, 0}, {.top_k = 3}), (Ids{1, 3}));
  for (const int all : {0, -1, 3, INT32_MAX}) EXPECT_EQ(kept({3, 1, 2}, {.top_k = all}), (Ids{0, 1, 2}));
}

TEST_P(Sampler, TopPKeepsTheFewestThatReachIt) {
  const Logits even(4, 7);
  EXPECT_EQ(kept(even, {.top_p = 0.5F}), (Ids{0, 1}));
  EXPECT_EQ(kept(even, {.top_p = std::nextafter(0.5F, 1.0F)}), (Ids{0, 1, 2}));
  for (const float p : {0.25F, 0.0F, -1.0F, -kInfinity}) EXPECT_EQ(kept(even, {.top_p = p}), (Ids{0}));
  for (const float p : {1.0F, 2.0F, kNan}) EXPECT_EQ(kept({0, -90, -900}, {.top_p = p}), (Ids{0, 1, 2}));
}

TEST_P(Sampler, TopPComesAfterTemperatureAndTopK) {
  const Logits logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  EXPECT_EQ(kept(logits, {1, 0, 0.75F}), (Ids{1, 2, 3}));
  EXPECT_EQ(kept(logits, {1, 3, 0.75F}), (Ids{1, 3}));
  EXPECT_EQ(kept(logits, {0.5F, 0, 0.75F}), (Ids{1, 3}));
  EXPECT_NEAR(answer(logits, {.top_k = 3, .top_p = 0.75F, .scored = 3}).sampled, std::log(3.0 / 7), 1e-6);
}

TEST_P(Sampler, OddTemperaturesHaveTheirLimits) {
  const Logits logits{1, 5, -kInfinity, 5};
  for (const float greedy : {0.0F, -0.0F, -1.0F, kNan}) {
    EXPECT_EQ(kept(logits, {greedy}), (Ids{1}));
    EXPECT_EQ(answer(logits, {greedy}).sampled, 0);
    EXPECT_EQ(answer(logits, {greedy}).raw, answer(logits, {.scored = 1}).raw);
  }
  EXPECT_LT(surprise(draws(logits, {1e-45F}, &Ask::seed, 999), {0, 0.5, 0, 0.5}), kMostSurprise);
  EXPECT_LT(surprise(draws(logits, {kInfinity}, &Ask::seed, 999), {1.0 / 3, 1.0 / 3, 0, 1.0 / 3}),
            kMostSurprise);
}

TEST_P(Sampler, ARowWithoutADistributionIsGreedy) {
  for (const auto& [logits, id] : std::vector<std::pair<Logits, int>>{{{1, kNan, 2}, 2},
                                                                      {{1, kInfinity, kInfinity}, 1},
                                                                      {{kNan, -kInfinity}, 1},
                                                                      {{-kInfinity, -kInfinity}, 0},
                                                                      {{kNan, kNan}, 0}}) {
    const Answer got = answer(logits, {0.7F, 1, 0.9F});
    EXPECT_TRUE(got.id == id && std::isnan(got.raw) && std::isnan(got.sampled));
  }
}

TEST_P(Sampler, LogprobsKeepTheirDigitsNearZero) {
  Logits logits = bell_logits(5000, 1);
  for (const float best : {10.0F, 20.0F, 40.0F, 70.0F}) {
    logits[77] = best;
    const Ask ask{.temperature = 0.8F, .top_k = 100, .scored = 77};
    const Answer got = answer(logits, ask);
    EXPECT_NEAR(got.raw / exact_logprobs(logits, {})[77], 1, 8 * kF32Roundoff);
    EXPECT_NEAR(got.sampled / exact_logprobs(logits, ask)[77], 1, 8 * kF32Roundoff);
  }
}

// Random123's known answers.
TEST(SamplerNoise, IsPhilox) {
  using sampling::philox, sampling::PhiloxWords;
  EXPECT_EQ(philox({}, 0), (PhiloxWords{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822),
            (PhiloxWords{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(SamplerNoise, ItsLeadingBitsNeverRuleOutAWinner) {
  const sampling::Softmax softmax(20, 19, 0.7F);
  const Logits logits = bell_logits(1 << 16, 5);
  int ruled_out = 0;
  for (std::uint32_t coarse = 1; coarse < logits.size(); ++coarse) {
    const double highest_noise = -std::log2(-std::log2(1 - coarse * 0x1p-16));
    const auto score = static_cast<float>(softmax.score(logits[coarse], highest_noise));
    ASSERT_TRUE(softmax.may_reach(score, logits[coarse], coarse)) << coarse;
    ruled_out += softmax.may_reach(score + 2, logits[coarse], coarse) ? 0 : 1;
  }
  EXPECT_GT(ruled_out, 30000);
}

TEST(SamplerArguments, NoRowsAreTakenAndBadOnesAreRefused) {
  const Rows rows({1, 2}, {{}, {}}, Device::cpu());
  const auto refused_with = [&](TensorView Sample::*field, const TensorView& view, const std::string& words) {
    Sample op = rows.op;
    op.*field = view;
    return refuses([&] { run(op); }, words);
  };
  EXPECT_NO_THROW(run(Rows({1, 2}, {}, Device::cpu()).op));
  EXPECT_TRUE(refused_with(&Sample::logits, Tensor(f32, {2, 0}), "empty vocabulary"));
  EXPECT_TRUE(
      refused_with(&Sample::logits, Tensor(f32, {2, Sample::kMaxVocabulary + 1}), "limit is 1048576"));
  EXPECT_TRUE(refused_with(&Sample::seeds, rows.op.positions, "seeds must be i64"));
  EXPECT_TRUE(refused_with(&Sample::top_p, Tensor(f32, {3}), "top_p"));
  EXPECT_TRUE(refused_with(&Sample::ids, *rows.op.scored, "scored"));
  EXPECT_TRUE(refused_with(&Sample::logprobs, rows.op.logits, "logprobs"));
}

}  // namespace
}  // namespace samebits::testing
