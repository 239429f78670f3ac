// The real cases, set up on the CPU.
#include <set>

#include "bench/comparison.hpp"
#include "bench/fake_machine.hpp"
#include "core/tuning_table.hpp"

namespace samebits::testing {
namespace {

bench::Case named(const std::string& name) {
  return bench::matching(bench::all_cases(), "^" + name + "$").at(0);
}

TEST(BenchCases, EveryRecordedPeerHasItsCase) {
  std::set<std::string> names;
  for (const bench::Case& one : bench::benchmarked_cases()) names.insert(one.name);
  const std::vector<std::string> recorded = bench::recorded_peers().cases();
  EXPECT_FALSE(recorded.empty());
  for (const std::string& name : recorded) EXPECT_TRUE(names.contains(name)) << name;
}

TEST(BenchCases, EachIsValidAndHasATableEntryOfItsOwn) {
  bench::Pools pools = cpu_pools();
  std::set<std::string> names;
  TuningTable table("");
  for (const bench::Case& one : bench::all_cases()) {
    const bench::Problem problem = one.set_up(pools);
    EXPECT_TRUE(names.insert(one.name).second) << one.name;
    EXPECT_TRUE(problem.key && (!one.swept || table.set(*problem.key, "v"))) << one.name;
    if (!one.benchmarked) continue;
    EXPECT_TRUE(problem.matches_twin) << one.name;
    const int launches = problem.rotation.launches(1000, problem.work.limit_us());
    if (one.family == "router" || one.family == "topk") {
      // Its inputs can be too small to fill L2, so they are cold by the flush alone.
      EXPECT_TRUE(problem.rotation.flush_l2 && launches <= problem.rotation.copies) << one.name;
      continue;
    }
    EXPECT_GT(std::min(launches, problem.rotation.copies) * problem.work.bytes, 200e6) << one.name;
  }
}

TEST(BenchCases, TheLimitIsOfMemoryOrOfArithmetic) {
  bench::Pools pools = cpu_pools();
  EXPECT_NEAR(named("fp8_gemm/m1_n2112_k7168").set_up(pools).work.limit_us(), 4.82, 0.005);
  EXPECT_NEAR(named("fp8_gemm/m4096_n2112_k7168").set_up(pools).work.limit_us(), 77.51, 0.005);
  EXPECT_NEAR(named("bf16_gemm/m4096_n2112_k7168").set_up(pools).work.limit_us(), 155.02, 0.005);
  EXPECT_NEAR(named("fp8_quantize/m4096_k7168").set_up(pools).work.limit_us(), 28.05, 0.005);
}

TEST(BenchCases, TheCheckSeesOneWrongBit) {
  for (const char* name : {"fp8_gemm/m4_n576_k7168", "bf16_gemm/m4_n576_k7168", "fp8_quantize/m128_k7168",
                           "router/t16_e256_top8", "topk/rows1_n2048_k512", "index_scores/b16_ctx8192",
                           "exl3_linear/mcg_b3_m4_n4096_k4096"}) {
    bench::Pools pools = cpu_pools(576 * 7168);
    const bench::Problem problem = named(name).set_up(pools);
    problem.launch(0, "", nullptr);
    EXPECT_TRUE(problem.matches_twin()) << name;
    for (const TensorView& view : problem.outputs.written) {
      std::uint8_t& last = view.as<std::uint8_t>()[view.span_bytes() - size_of(view.dtype)];
      last ^= 1;
      EXPECT_FALSE(problem.matches_twin()) << name;
      last ^= 1;
    }
  }
}

TEST(BenchCases, AttentionsCheckSeesOneWrongBit) {
  for (const char* name : {"attention_decode/b2_ctx256", "attention_prefill/q128_ctx256"}) {
    bench::Pools pools = cpu_pools(1 << 20);
    const bench::Problem problem = named(name).set_up(pools);
    problem.launch(0, "", nullptr);
    EXPECT_TRUE(problem.matches_twin()) << name;
    const TensorView out = problem.outputs.written[0];
    out.as<std::uint16_t>()[out.elements() - 1] ^= 1;
    EXPECT_FALSE(problem.matches_twin()) << name;
  }
}

TEST(BenchCases, TheCheckOfMxfp4ExpertsSeesOneWrongBit) {
  bench::Pools pools = cpu_pools(std::int64_t{256} * 512 * 2048 / 4);
  const bench::Problem problem = named("mxfp4_moe/t1_h2048_i512_e256_top8").set_up(pools);
  problem.launch(0, "", nullptr);
  EXPECT_TRUE(problem.matches_twin());
  problem.outputs.written[0].as<std::uint16_t>()[0] ^= 1;
  EXPECT_FALSE(problem.matches_twin());
}

TEST(BenchPools, LendDistinctMemoryUntilItIsReclaimed) {
  bench::Pools pools = cpu_pools();
  const bench::Copies first = pools.scratch(DType::f32, {129}, 2);
  EXPECT_EQ(first[1].as<float>(), first[0].as<float>() + 256);
  EXPECT_EQ(pools.scratch(DType::u8, {1})[0].data, first[2].data);
  pools.reclaim();
  EXPECT_EQ(pools.scratch(DType::u8, {1})[0].data, first[0].data);
}

}  // namespace
}  // namespace samebits::testing
