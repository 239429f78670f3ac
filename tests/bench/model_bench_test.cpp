// The cases of whole models, at a tiny size.
#include "bench/model_bench.hpp"

#include <nlohmann/json.hpp>

#include <sstream>
#include <thread>

#include "bench/commands.hpp"
#include "bench/csv.hpp"
#include "bench/fake_machine.hpp"
#include "bench/ranks.hpp"
#include "engine/lockstep.hpp"
#include "support/models.hpp"
#include "support/on_device.hpp"
#include "support/scratch_folder.hpp"

namespace samebits::testing {
namespace {

using bench::case_of, bench::ModelCase, bench::WeightFormat;

std::vector<bench::Case> tiny_cases(WeightFormat format) {
  bench::RandomModel model{format == WeightFormat::exl3 ? "tiny_exl3" : "tiny_fp8", tiny_config(), format};
  if (format == WeightFormat::exl3) model.config.announce_exl3();
  model.config.vocabulary = 1024;
  return {case_of({model, ModelCase::Phase::decode, 1, 64, 1}),
          case_of({model, ModelCase::Phase::decode, 8, 8, 1}),
          case_of({model, ModelCase::Phase::prefill, 1, 64, 1})};
}

class ModelBench : public OnDevice {};

INSTANTIATE_TEST_SUITE_P(Cpu, ModelBench, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(Gpu, ModelBench, ::testing::Values(true));

TEST_P(ModelBench, ChecksTimesAndRecordsEachCase) {
  const ScratchFolder scratch;
  bench::Pools pools = cpu_pools();
  FakeTimer timer;
  std::vector<bench::Case> cases = tiny_cases(WeightFormat::fp8);
  std::ranges::copy(tiny_cases(WeightFormat::exl3), std::back_inserter(cases));
  std::ostringstream out;
  const bench::Options options{.out = scratch / "results.csv", .json = true};
  ASSERT_EQ(run_benchmark(options, cases, {"Card", pools, timer, device()}, out), 0) << out.str();

  const nlohmann::json report = nlohmann::json::parse(out.str());
  ASSERT_EQ(report["cases"].size(), 6);
  const nlohmann::json& batch = report["cases"][1];
  EXPECT_EQ(batch["case"], "model/tiny_fp8_decode_b8_ctx8");
  EXPECT_NEAR(batch["tokens_per_s"].get<double>() * batch["us"].get<double>(), 8e6, 1);
  EXPECT_NEAR(batch["share_of_limit"].get<double>() * batch["us"].get<double>(), 1, 1e-9);
  EXPECT_GT(batch["working_bytes"], 0);
  const auto table = bench::CaseTable::open(options.out, "tokens_per_s");
  EXPECT_EQ(table.cell("model/tiny_exl3_prefill_64", "family"), "model_moe");
}

bench::RandomModel tiny_glm_5() {
  bench::RandomModel model = bench::glm_5_cut();
  model.config = tiny_latent(model.config);
  return model;
}

TEST_P(ModelBench, RunsTheCutOfGlm5) {
  const bench::RandomModel model = tiny_glm_5();
  bench::Pools pools = cpu_pools();
  FakeTimer timer;
  std::ostringstream out;
  const std::vector cases{case_of({model, ModelCase::Phase::decode, 1, 40, 1}),
                          case_of({model, ModelCase::Phase::prefill, 1, 64, 1, 24})};
  ASSERT_EQ(run_benchmark({.json = true}, cases, {"Card", pools, timer, device()}, out), 0) << out.str();
  EXPECT_EQ(nlohmann::json::parse(out.str())["cases"][1]["family"], "model_latent_prefill");
}

TEST_P(ModelBench, TimesShrunkFlashModels) {
  bench::ModelBench models(device(), false);
  const std::vector<bench::Case> cases = bench::matching(bench::model_cases(), "^model_flash_prefill$");
  ASSERT_EQ(cases.size(), 3);
  for (const bench::Case& real : cases) {
    bench::RandomModel model = real.model->model;
    ModelShape& config = model.config;
    config.layers = 4;  // They are of every kind.
    config.vocabulary = 1024;
    config.hidden = config.intermediate = 128;
    config.heads = 8;
    config.mixture = {.experts = 4,
                      .experts_per_token = 2,
                      .intermediate = 128,
                      .dense_layers = config.mixture.dense_layers};
    const bench::Measurement result = models.measure(case_of({model, ModelCase::Phase::decode, 1, 32, 1}));
    EXPECT_TRUE(result.timing) << result.name << ": " << result.failure;
    EXPECT_EQ(result.family, "model_flash");
  }
}

TEST_P(ModelBench, TimesOneRanksShareAloneAndCountsWhatItWouldReceive) {
  const bench::Case divided = on_ranks(case_of({tiny_glm_5(), ModelCase::Phase::decode, 3, 8, 1}), 2, true);
  const bench::Measurement result =
      bench::ModelBench(device(), false, PlantedFault::none, bench::stand_in(2, device())).measure(divided);
  ASSERT_TRUE(result.timing) << result.failure;
  EXPECT_TRUE(result.name.ends_with("_decode_b3_ctx8_alone_of2")) << result.name;
  // Attention takes two in each layer, the MLP two, the experts three, and the logits one.
  EXPECT_EQ(result.model.value().collectives, 2 * 2 + 2 + 3 + 1);
  // For each row, half of the 16-bit values, and of the f32 outputs, routes and logits.
  const std::int64_t narrow = 2 * 512 + 256 + 256;
  const std::int64_t wide = 4 * 256 + 2 * 256 + 1024;
  EXPECT_EQ(result.model.value().received_bytes, 3 * (2 * narrow + 4 * wide) / 2);
}

TEST(ModelBenchOnRanks, EachRunsTheSameCases) {
  const std::vector cases{
      on_ranks(case_of({tiny_glm_5(), ModelCase::Phase::decode, 3, 8, 1}), 2, false),
      on_ranks(case_of({tiny_glm_5(), ModelCase::Phase::prefill, 1, 64, 1, 32}), 2, false)};
  const std::array<Link, 2> ends = bench::linked_ends();
  const auto take_place = [&](int rank) {
    return std::make_shared<Lockstep>(Membership{.rank = rank, .size = 2, .is_led = false},
                                      std::vector{ends.at(rank)});
  };
  const std::jthread other([&] { bench::keep_up(take_place(1), cases, false); });
  bench::Pools pools = cpu_pools();
  FakeTimer timer;
  std::ostringstream out;
  ASSERT_EQ(run_benchmark({.json = true}, cases, {"Card", pools, timer, Device::cpu(), take_place(0)}, out),
            0)
      << out.str();
  const nlohmann::json report = nlohmann::json::parse(out.str())["cases"];
  EXPECT_EQ(report[0]["family"], "model_latent_ranks");
  EXPECT_EQ(report[0]["collectives"], 10);
  EXPECT_EQ(report[1]["collectives"], 19);  // Only the second chunk has logits.
}

// A delta net and then attention, at the least sizes that the ops take.
ModelShape shrunk(ModelShape config) {
  config.layers = 2;
  config.vocabulary = 1024;
  config.hidden = 128;
  config.heads = 2;
  config.kv_heads = 1;
  config.rope.positions = 96;
  config.delta_net = {.layers = {0}, .key_heads = 1, .value_heads = 2};
  config.mixture = {.experts = 4, .experts_per_token = 2, .intermediate = 128, .shared_intermediate = 128};
  if (config.hyper_rank == 0) return config;
  config.hyper_rank = 32;
  config.indexer_blocks = 8;
  config.ngrams = {.layers = {0}, .width = 128};
  return config;
}

TEST_P(ModelBench, TimesShrunkHybridsUpToTheirContextLimit) {
  bench::ModelBench models(device(), false);
  const std::vector<bench::Case> cases = bench::matching(bench::model_cases(), "^model_hybrid_prefill$");
  ASSERT_EQ(cases.size(), 2);
  for (const bench::Case& real : cases) {
    bench::RandomModel model = real.model->model;
    model.config = shrunk(model.config);
    const bench::Measurement result = models.measure(case_of({model, ModelCase::Phase::decode, 1, 96, 1}));
    EXPECT_TRUE(result.timing) << result.name << ": " << result.failure;
    EXPECT_EQ(result.family, "model_hybrid");
  }
}

TEST_P(ModelBench, DoesNotTimeAModelWhoseBitsDependOnTheBatch) {
  const bench::Measurement result = bench::ModelBench(device(), false, PlantedFault::batch_rounding)
                                        .measure(tiny_cases(WeightFormat::fp8)[1]);
  EXPECT_FALSE(result.timing);
  EXPECT_EQ(result.failure, "a request's logits differ between a batch and alone");
}

TEST(ModelRoutes, TheSpreadIsAShareOfWhatUniformRoutesUse) {
  const std::vector<std::int32_t> low{0, 1};
  const std::vector<std::int32_t> high{3, 2};
  // Two tokens with 2 of 4 experts use three on average.
  EXPECT_DOUBLE_EQ(bench::route_spread(tiny_config(), {low, low}), 2.0 / 3);
  EXPECT_DOUBLE_EQ(bench::route_spread(tiny_config(), {low, high}), 4.0 / 3);
}

}  // namespace
}  // namespace samebits::testing
