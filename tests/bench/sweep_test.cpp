#include "bench/sweep.hpp"

#include <nlohmann/json.hpp>

#include <sstream>

#include "bench/commands.hpp"
#include "bench/fake_machine.hpp"
#include "core/text_file.hpp"
#include "support/scratch_folder.hpp"

namespace samebits::testing {
namespace {

using Names = std::vector<std::string_view>;

class Sweep : public ::testing::Test {
 protected:
  bench::SweptCase sweep_one() { return bench::sweep(timer, "m1_w8", cases[0].set_up(pools)); }

  int run(const std::string& filter, const std::string& card = "Card") {
    options.filter = filter;
    printed.str("");
    return bench::run_sweep(options, cases, {card, pools, timer}, printed);
  }

  void make_fastest(std::string_view name) {
    timer.variants.clear();
    timer.variants[name] = {5, {{5, 0}}};
  }

  ScratchFolder folder;
  bench::Options options{.out = folder / "raw.csv", .table = folder / "table.txt"};
  bench::Pools pools = cpu_pools();
  FakeTimer timer;
  std::vector<bench::Case> cases{fake_case("m1_w8", 1, 8), fake_case("m4_w8", 4, 8),
                                 fake_case("m1_w16", 1, 16)};
  std::ostringstream printed;
};

TEST_F(Sweep, TimesOnlyThoseNearTheBestInFullAndTheFullTimingDecides) {
  timer.variants = {{"a", {10, {{9.5, 0}}}}, {"b", {20}}, {"c", {11, {{9, 0}}}}};
  const bench::SweptCase swept = sweep_one();
  ASSERT_EQ(timer.calls.size(), 1);
  EXPECT_EQ(timer.calls[0].names, (Names{"a", "c"}));
  EXPECT_EQ(timer.calls[0].launches % 13, 0) << "whole rotations keep the weights cold";
  EXPECT_EQ(swept.finalists[0].variant, "c");
  EXPECT_EQ(swept.noise, bench::Noise::quiet);

  const std::vector<bench::NeverWins> losers = bench::never_winning({&swept, 1});
  ASSERT_EQ(losers.size(), 2);
  EXPECT_EQ(losers[0].variant, "a");
  EXPECT_DOUBLE_EQ(losers[0].nearest, 9.5 / 9);
  EXPECT_DOUBLE_EQ(losers[1].nearest, 2);
}

TEST_F(Sweep, RepeatsANoisyRowAndMarksIt) {
  timer.variants["b"].timings = {{10.5, 0.2}, {9, 0.01}};
  const bench::SweptCase settled = sweep_one();
  EXPECT_EQ(settled.noise, bench::Noise::repeated);
  EXPECT_EQ(settled.finalists[0].variant, "b");

  timer.variants["b"].timings = {{9, 0.2}};
  EXPECT_EQ(sweep_one().noise, bench::Noise::noisy);
  timer.variants["b"].timings = {{15, 0.2}};
  EXPECT_EQ(sweep_one().noise, bench::Noise::quiet) << "b could not have won";
}

TEST_F(Sweep, AVariantWithOtherBitsOrThatCannotLaunchFailsAndNeverWins) {
  make_fastest("b");
  timer.variants["b"].checksum = 2;
  EXPECT_EQ(run(""), 1);
  EXPECT_NE(printed.str().find("FAILED: b: its checksum"), std::string::npos) << printed.str();
  EXPECT_EQ(read_text_file(options.table).find(" b\n"), std::string::npos);

  timer.variants["c"].failure = "too many blocks";
  const bench::SweptCase tied = sweep_one();
  EXPECT_TRUE(tied.finalists.empty()) << "nothing says which of a and b is right";
  EXPECT_EQ(tied.failures.back(), "c: too many blocks");
}

TEST_F(Sweep, AFilteredSweepUpdatesOnlyItsOwnEntries) {
  make_fastest("a");
  ASSERT_EQ(run(""), 0);
  make_fastest("c");
  options.json = true;
  ASSERT_EQ(run("m4"), 0);
  EXPECT_EQ(
      read_text_file(options.table),
      "samebits-tuning 1\ncard Card\n\ntoy width=8 rows=1 a\ntoy width=8 rows=4 c\ntoy width=16 rows=1 a\n");
  EXPECT_EQ(read_text_file(options.out),
            "case,winner,us,spread,noise,screening_launches,a,b,c,runners_up\n"
            "m1_w8,a,5.00,0.000,quiet,12,5.00,10.00,10.00,\n"
            "m4_w8,c,5.00,0.000,quiet,12,10.00,10.00,5.00,\n"
            "m1_w16,a,5.00,0.000,quiet,12,5.00,10.00,10.00,\n");
  const auto report = nlohmann::json::parse(printed.str());
  EXPECT_EQ(report["filtered"], true);
  EXPECT_EQ(report["cases"][0]["winner"], "c");
  EXPECT_EQ(report["never_wins"].size(), 2);
}

TEST_F(Sweep, AShapeThatIsNewToTheTableIsSweptWhole) {
  ASSERT_EQ(run("m4"), 0);
  EXPECT_EQ(read_text_file(options.table),
            "samebits-tuning 1\ncard Card\n\ntoy width=8 rows=1 a\ntoy width=8 rows=4 a\n");
}

TEST_F(Sweep, RefusesBadFilesBeforeTiming) {
  write_text_file(options.table, "samebits-tuning 1\ncard Card\n");
  EXPECT_TRUE(refuses([&] { run("", "Other"); }, "was swept on Card, and this card is Other"));
  write_text_file(options.out, "case,us\nx,1\n");
  EXPECT_TRUE(refuses([&] { run(""); }, "holds something else"));
  options.out = folder / "absent/raw.csv";
  EXPECT_TRUE(refuses([&] { run(""); }, "cannot write"));
  EXPECT_TRUE(timer.calls.empty());
}

}  // namespace
}  // namespace samebits::testing
