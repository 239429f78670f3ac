#include <nlohmann/json.hpp>

#include <sstream>

#include "bench/commands.hpp"
#include "bench/comparison.hpp"
#include "bench/fake_machine.hpp"
#include "core/text_file.hpp"
#include "support/scratch_folder.hpp"

namespace samebits::testing {
namespace {

class Benchmark : public ::testing::Test {
 protected:
  int run() { return bench::run_benchmark(options, cases, {"Card", pools, timer}, printed); }
  [[nodiscard]] bench::CaseTable results() const { return bench::CaseTable::open(options.out, "us"); }

  ScratchFolder folder;
  bench::Options options{.out = folder / "results.csv"};
  bench::Pools pools = cpu_pools();
  FakeTimer timer;
  // Recorded: the peers at 13.05 and 9.63 us, and cuBLASLt at 14.54 and about 14.1.
  std::vector<bench::Case> cases{fake_case("fp8_gemm/m1_n2112_k7168", 1, 8),
                                 fake_case("fp8_gemm/m1_n576_k7168", 1, 9)};
  std::ostringstream printed;
};

TEST_F(Benchmark, TimesOursAndTheControlAlike) {
  options.filter = "n576";
  ASSERT_EQ(run(), 0);
  ASSERT_EQ(timer.calls.size(), 4);
  EXPECT_EQ(timer.calls[1].names[0], "") << "dispatch chooses";
  EXPECT_EQ(timer.calls[3].names[0], "cuBLASLt");
  for (const FakeTimer::Call& call : {timer.calls[1], timer.calls[3]}) {
    EXPECT_EQ(call.launches, 8 * 13);
    EXPECT_EQ(call.replays, 9);
    EXPECT_EQ(call.rest.count(), 20);
  }
  EXPECT_EQ(read_text_file(options.out),
            "case,us,variant,spread,cublaslt_us,tb_per_s,tflop_per_s,share_of_limit,family,card\n"
            "fp8_gemm/m1_n576_k7168,10.000,a,0.000,10.000,1.570,100.000,0.500,toys,Card\n");
}

TEST_F(Benchmark, SummarizesAFamilyAndWarnsOfAControlThatIsOff) {
  timer.variants["cuBLASLt"].timings = {{15, 0}};
  options.json = true;
  ASSERT_EQ(run(), 0);
  const auto report = nlohmann::json::parse(printed.str());
  const auto& family = report["families"][0];
  EXPECT_NEAR(family["against_peer"]["geometric_mean"].get<double>(), std::sqrt(1.305 * 0.963), 1e-9);
  EXPECT_EQ(family["against_peer"]["worst_case"], "fp8_gemm/m1_n576_k7168");
  EXPECT_NEAR(family["against_cublaslt"]["geometric_mean"].get<double>(), 1.5, 1e-9);
  EXPECT_EQ(family["peers"][0], "DeepGEMM 2.6.1");
  EXPECT_NE(report["warnings"].dump().find("over 5% off its recorded time in 1 of 2 cases"),
            std::string::npos);
}

TEST_F(Benchmark, UpdatesOnlyTheCasesThatRan) {
  ASSERT_EQ(run(), 0);
  options.filter = "n2112";
  options.variant = "b";
  timer.variants["b"].timings = {{7, 0}};
  ASSERT_EQ(run(), 0);
  EXPECT_EQ(results().cell(cases[0].name, "us"), "7.000");
  EXPECT_EQ(results().cell(cases[0].name, "variant"), "b");
  EXPECT_EQ(results().cell(cases[1].name, "us"), "10.000");
}

TEST_F(Benchmark, AWrongResultIsNotTimedAndLosesItsRow) {
  ASSERT_EQ(run(), 0);
  timer.calls.clear();
  cases = {fake_case(cases[0].name, 1, 8, false)};
  EXPECT_EQ(run(), 1);
  EXPECT_TRUE(timer.calls.empty());
  EXPECT_EQ(results().cases(), std::vector<std::string>{"fp8_gemm/m1_n576_k7168"});
}

TEST_F(Benchmark, RefusesWhatMatchesNothing) {
  options.variant = "z";
  EXPECT_TRUE(refuses([&] { run(); }, "takes a, b, c"));
  options.filter = "nothing";
  EXPECT_TRUE(refuses([&] { run(); }, "no case matches 'nothing'; the families are toys"));
  options.filter = "(";
  EXPECT_TRUE(refuses([&] { run(); }, "not a regular expression"));
}

TEST_F(Benchmark, ListsWithoutTiming) {
  options.filter = "toys";
  EXPECT_EQ(bench::run_list(options, cases, pools, printed), 0);
  EXPECT_TRUE(printed.str().starts_with(cases[0].name) && printed.str().ends_with(" a\n")) << printed.str();
}

TEST(BenchCsv, KeepsOtherRowsAndColumnsOfAnEditedFile) {
  auto table = bench::CaseTable::parse(
      "\xEF\xBB\xBF"
      "case,us,note,stale\r\nx,1,mine,\r\n\r\ny,2,,old\r\n",
      "t");
  table.put({{"case", "y"}, {"us", "3"}});
  table.put({{"case", "z"}, {"us", "4"}});
  EXPECT_EQ(table.text(), "case,us,note\nx,1,mine\ny,3,\nz,4,\n");
}

TEST(BenchCsv, RefusalsNameTheLine) {
  EXPECT_TRUE(refuses([] { bench::CaseTable::parse("name,us\n", "t"); }, "t, line 1"));
  EXPECT_TRUE(refuses([] { bench::CaseTable::parse("case,us\nx\n", "t"); }, "t, line 2: expected 2 cells"));
  EXPECT_TRUE(
      refuses([] { bench::CaseTable::parse("case,us\n\"x\",1\n", "t"); }, "t, line 2: cells may not"));
  EXPECT_TRUE(refuses([] { bench::CaseTable::parse("case,us\nx,1\nx,2\n", "t"); }, "t, line 3: an earlier"));
}

TEST(BenchTiming, IsTheMedianWithItsInterquartileRange) {
  const bench::Timing timing = bench::timing_of({100, 8, 9, 10, 1, 11, 12, 10, 10});
  EXPECT_EQ(timing.us, 10);
  EXPECT_DOUBLE_EQ(timing.spread, 0.2);
}

}  // namespace
}  // namespace samebits::testing
