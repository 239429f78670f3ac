#include "engine/draft_count.hpp"

#include <gtest/gtest.h>

#include "engine/scheduler.hpp"

namespace samebits::testing {
namespace {

// Qwen3-8B in FP8, and a head of one layer before the same output matrix.
constexpr DraftCosts kDense{.model = {.per_row = 20e-6, .per_pass = 3.2e-3},
                            .drafter = {.per_row = 3e-6, .per_pass = 0.5e-3}};
// Qwen3-30B-A3B.
constexpr DraftCosts kExperts{
    .model = {.per_row = 18e-6, .per_pass = 1.3e-3, .all_experts = 9.7e-3, .expert_share = 1.0 / 16},
    .drafter = {.per_pass = 0.25e-3}};

std::int64_t guesses(std::size_t batch, double chance, const DraftCosts& costs) {
  return count_drafts(std::vector(batch, chance), 4, costs).front();
}

TEST(DraftCount, FallsWithTheChanceAndWithTheBatch) {
  EXPECT_EQ(guesses(1, 0.9, kDense), 4);
  EXPECT_EQ(guesses(1, 0.5, kDense), 2);
  EXPECT_EQ(guesses(1, 0.1, kDense), 0);
  EXPECT_EQ(guesses(512, 0.9, kDense), 0);
}

TEST(DraftCount, CountsTheExpertsThatMoreRowsRead) {
  EXPECT_EQ(guesses(4, 0.5, kDense), 2);
  EXPECT_EQ(guesses(4, 0.5, kExperts), 0);
}

TEST(DraftCount, GivesEachSequenceItsOwn) {
  EXPECT_EQ(count_drafts(std::vector{0.95, 0.0, 0.95}, 3, kDense), (std::vector<std::int64_t>{3, 0, 3}));
}

// Of plain decoding's, for a sequence whose first `right` guesses in each step are right.
double estimated_time(const DraftCosts& costs, std::int64_t right) {
  Acceptance acceptance;
  double seconds = 0;
  std::int64_t tokens = 0;
  while (tokens < 1000) {
    const std::int64_t count = guesses(1, acceptance.chance(), costs);
    seconds += costs.model.decoding(1 + count) + static_cast<double>(count) * costs.drafter.decoding(1) +
               (count > 0 ? DraftCosts::kWaitSeconds : 0);
    acceptance.note(count, std::min(count, right));
    tokens += 1 + std::min(count, right);
  }
  return seconds / static_cast<double>(tokens) / costs.model.decoding(1);
}

TEST(DraftCount, GuessesThatAreNeverRightAreStillTriedButCostLittle) {
  for (const DraftCosts& costs : {kDense, kExperts}) {
    EXPECT_GT(estimated_time(costs, 0), 1.0);
    EXPECT_LT(estimated_time(costs, 0), 1.01);
    EXPECT_LT(estimated_time(costs, 3), 0.7);
  }
}

TEST(DraftCount, FailedTriesGrowRareAndOneSuccessEndsThat) {
  Acceptance acceptance;
  const auto tries_in = [&](int steps, std::int64_t right) {
    int tries = 0;
    for (int step = 0; step < steps; ++step) {
      const std::int64_t count = guesses(1, acceptance.chance(), kDense);
      acceptance.note(count, std::min(count, right));
      tries += count > 0 ? 1 : 0;
    }
    return tries;
  };
  EXPECT_LE(tries_in(256, 0), 8);
  const int later = tries_in(1024, 0);
  EXPECT_TRUE(later >= 2 && later <= 8) << later;
  EXPECT_GT(tries_in(1024, 3), 700);
}

TEST(Acceptance, GoesOnFromTheLastRequestOnlyWithADrafter) {
  for (const bool has_head : {false, true}) {
    Scheduler scheduler({.draft_head = has_head}, {}, Ranks::alone(), {}, false, {}, Division::none);
    scheduler.add({0, {.prompt = {1}}, 8});
    Sequence& first = *scheduler.find(0);
    first.acceptance.note(3, 0);
    std::list<Sequence> ended;
    scheduler.remove(first, ended);
    scheduler.add({1, {.prompt = {2}}, 8});
    EXPECT_LT(first.acceptance.chance(), Acceptance{}.chance());
    EXPECT_EQ(scheduler.find(1)->acceptance.chance(), (has_head ? first.acceptance : Acceptance{}).chance());
  }
}

}  // namespace
}  // namespace samebits::testing
