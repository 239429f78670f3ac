// The contract's own machinery, above all the parts that it uses only on a GPU.
#include <algorithm>

#include "core/has_cuda.hpp"
#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "harness/contract.hpp"
#include "harness/resource_gates.hpp"
#include "harness/trials.hpp"
#include "samebits/activation.hpp"
#include "support/tensors.hpp"

namespace samebits::contract {
namespace {

using testing::refuses;

const Case& case_named(const Spec& spec, const std::string& name) {
  return spec.cases.at(std::ranges::find(spec.cases, name, &Case::name) - spec.cases.begin());
}

void faithful(SwiGlu op, Session& session) { session.run(op); }
void refused(SwiGlu op, Session& session) { session.run(SwiGlu{op.gate, op.up, {}}); }

TEST(Contract, AControlThatStaysGreenOrCannotRunFailsTheRun) {
  Spec spec = spec_named("swiglu");
  spec.faults = {{"harmless", Gate::bits, "m5_i8", faithful}, {"refused", Gate::bits, "m5_i8", refused}};
  const Report report = run_contract({spec}, {.filter = "m5_i8"});
  EXPECT_EQ(report.count(Control::Outcome::missed), 2);
  EXPECT_TRUE(report.failures.empty());
  EXPECT_FALSE(report.passed());
}

TEST(Contract, RefusesARegistrationThatWouldLoseAControl) {
  Spec spec = spec_named("swiglu");
  spec.faults = {{"lost", Gate::bits, "m0", faithful}};
  EXPECT_TRUE(refuses([&] { run_contract({spec}, {}); }, "has no case m0"));
  spec.faults.clear();
  EXPECT_TRUE(refuses([&] { run_contract({spec}, {}); }, "has no planted fault"));
}

TEST(Contract, HoldsTwinsToRecordedHashes) {
  Options options{.filter = "fp8_gemm/m40_", .keep_hashes = true};
  Report report = run_contract({spec_named("fp8_gemm")}, options);
  EXPECT_EQ(report.tally(Gate::hashes).pending, 1);

  options.hashes = report.hashes;
  report = run_contract({spec_named("fp8_gemm")}, options);
  EXPECT_TRUE(report.passed()) << as_text(report);
  EXPECT_EQ(report.tally(Gate::hashes).passed, 1);
  EXPECT_EQ(std::ranges::find(report.controls, Gate::hashes, &Control::gate)->outcome, Control::Outcome::red);

  options.hashes.begin()->second[0] ^= 1;
  EXPECT_EQ(run_contract({spec_named("fp8_gemm")}, options).tally(Gate::hashes).failed, 1);
}

TEST(Contract, ReplaysFollowChangedInputsUnlessTheyWereBaked) {
  Session session(Device::cpu());
  int controls = 0;
  for (const Spec& spec : all_specs()) {
    for (const Case& shape : spec.cases) {
      if (!shape.small) continue;
      const Truth truth(shape, 0);

      Stage stage(shape, session);
      stage.load(truth);
      Report report;
      Trials(shape.name, shape, stage, session, report).check_graphs(truth);
      EXPECT_EQ(report.tally(Gate::graphs).passed, 2) << as_text(report);
      for (const Fault& fault : spec.faults) {
        if (fault.gate != Gate::graphs || fault.case_name != shape.name) continue;
        Trials trials(shape.name, shape, stage, session, report, &fault);
        trials.check_bits();
        EXPECT_TRUE(report.passed());
        trials.check_graphs(truth);
        EXPECT_GT(report.tally(Gate::graphs).failed, 0) << fault.name;
        ++controls;
      }
    }
  }
  EXPECT_GT(controls, 0);
}

TEST(Contract, SamplesOverrideTheVariantThatOthersAreHeldTo) {
  Case shape = case_named(spec_named("fp8_gemm"), "m40_n328_k1000");
  shape.samples = {shape.sample_of({3, 2}), {{"b", 0, 300, 28}, {"b_scale", 0, 2, 1}, {"out", 1, 300, 28}}};
  const Truth truth(shape, 0);
  Session session(Device::cpu());
  Stage stage(shape, session);
  const auto run_trials = [&] {
    stage.load(truth);
    Report report;
    Trials trials(shape.name, shape, stage, session, report);
    trials.check_batches();
    trials.check_bits();
    return report;
  };
  EXPECT_TRUE(run_trials().passed());
  EXPECT_EQ(sha256_of(stage.download(truth.results)), sha256_of(truth.results));
  truth.results[1].values.as<float>()[1 * 28 + 5] += 1;
  const Report report = run_trials();
  ASSERT_EQ(report.failures.size(), 1);
  EXPECT_NE(report.failures[0].text.find("[1][305]"), std::string::npos) << report.failures[0].text;
}

TEST(Contract, WithoutATwinVariantsAreHeldToDispatchsChoiceAndThatToTheTwinsNeighbourhood) {
  const Case shape = case_named(spec_named("fp8_gemm"), "m40_n328_k1000");
  const Truth truth(shape, 0);
  float& value = truth.results[0].values.as<float>()[7];
  value *= 1.001F;
  Session session(Device::cpu());
  Stage stage(shape, session, false);
  stage.load(truth);
  Report report;
  Trials(shape.name, shape, stage, session, report).check_bits();
  const std::vector<Piece> results = stage.download(truth.results);
  check_near_twin(shape, results, truth.results, shape.name, report);
  EXPECT_TRUE(report.passed()) << as_text(report);

  for (const float wrong : {1e9F, kNan}) {
    value = wrong;
    Report spoiled;
    check_near_twin(shape, results, truth.results, shape.name, spoiled);
    EXPECT_EQ(spoiled.tally(Gate::accuracy).failed, 1);
  }
}

TEST(Contract, WorkersShareARegionBetweenThem) {
  constexpr int kWorkers = 7;
  for (const std::int64_t width : {48, 45}) {
    const Tensor memory = poisoned(DType::u8, {5, 64});
    const Tensor wanted = random_tensor(DType::e4m3, {5, width}, 1);
    const Region region{memory.as<std::byte>(), 5, width, 64, wanted.as<std::byte>(), width};
    for (int worker = 0; worker < kWorkers; ++worker) visit(region, true, worker, kWorkers);
    for (const int place : {2 * 64 + 20, 2 * 64 + 21, 4 * 64 + 44, 3 * 64 + 50})
      region.data[place] ^= std::byte{1};
    Difference total;
    for (int worker = 0; worker < kWorkers; ++worker) {
      const Difference found = visit(region, false, worker, kWorkers);
      total = {total.bytes + found.bytes, std::max(total.from_end, found.from_end)};
    }
    EXPECT_EQ(total.bytes, 3);
    EXPECT_EQ(total.from_end, 3 * width - 20);
  }
}

TEST(Contract, FindsDispatchThresholdsByAskingForPlans) {
  if (!kHasCuda) GTEST_SKIP() << "this build has no kernels";
  const DryRun dry_run;
  for (const Spec& spec : {spec_named("fp8_gemm"), spec_named("dense_gemm")}) {
    const Case& shape = case_named(spec, "m4096_n2112_k7168");
    const Views views = Layout(shape).views_at(reinterpret_cast<std::byte*>(1ULL << 40), Device::cuda());
    const auto choice = [&](std::int64_t rows) {
      return shape.bind(shape.narrowed(views, 0, {0, rows})).plan().variant;
    };
    const std::vector<std::int64_t> thresholds = dispatch_thresholds(shape, views);
    ASSERT_FALSE(thresholds.empty());
    for (const std::int64_t rows : thresholds) EXPECT_NE(choice(rows - 1), choice(rows));
    EXPECT_EQ(choice(thresholds.back()), choice(shape.rows()));
    RecordProperty(std::string(spec.op), static_cast<int>(thresholds.size()));
  }
}

TEST(Contract, ReadsPtxasReports) {
  const auto architectures = parse_ptxas_report(
      "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due "
      "to "
      "insufficient register resources for the wgmma pipeline in the function '_ZN8samebits4tileILi8EEEvPf'\n"
      "ptxas info    : Compiling entry function '_ZN8samebits4tileILi8EEEvPf' for 'sm_90a'\n"
      "ptxas info    : Function properties for _ZN8samebits4tileILi8EEEvPf\n"
      "    16 bytes stack frame, 12 bytes spill stores, 8 bytes spill loads\n"
      "ptxas info    : Used 168 registers, used 1 barriers, 16 bytes cumulative stack size, 64 bytes smem\n"
      "ptxas info    : Function properties for _Z6calledv\n"
      "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
      "ptxas info    : Compiling entry function '_ZN8samebits4tileILi8EEEvPf' for 'sm_86'\n"
      "ptxas info    : Used 40 registers, used 1 barriers, 376 bytes cmem[0]\n");
  EXPECT_EQ(architectures.at("sm_86").at("tile<8>").registers, 40);
  const CompiledKernels& kernels = architectures.at("sm_90a");
  EXPECT_EQ(as_section(kernels),
            (Section{{"tile<8>", "registers 168, shared 64, stack 16, spill stores 12, spill loads 8"}}));
  EXPECT_TRUE(kernels.at("tile<8>").serialises_wgmma);
}

TEST(Contract, AToolchainWithoutARecordIsPendingAndAnIncompleteRecordFails) {
  if (!kHasCuda) GTEST_SKIP() << "this build has no kernels";
  Options options{.filter = "m5_i8"};
  Report report = run_contract({spec_named("swiglu")}, options);
  EXPECT_TRUE(report.passed());
  EXPECT_GT(report.tally(Gate::resources).pending, 0);
  for (const auto& [toolchain, kernels] : built_resources()) options.resources[toolchain] = {};
  EXPECT_GT(run_contract({spec_named("swiglu")}, options).tally(Gate::resources).failed, 0);
}

}  // namespace
}  // namespace samebits::contract
