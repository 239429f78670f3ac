// Every public op's C function, on the contract's small cases.
#include <gtest/gtest.h>

#include "capi/to_c.hpp"
#include "families/families.hpp"
#include "harness/stage.hpp"

namespace samebits::testing {
namespace {

// An op's C struct and function, without their types.
struct CCall {
  const samebits_header* op;
  samebits_status (*run)(const samebits_header*, const samebits_launch*, samebits_plan*);
};

template <class CStruct, auto kFunction>
CCall translate_as(const contract::Call& call, CWriter& writer) {
  static CStruct op;
  writer.write(op, call.as<typename capi::Facts<CStruct>::Mirror>());
  return {&op.header, [](const samebits_header* header, const samebits_launch* launch, samebits_plan* ran) {
            return kFunction(reinterpret_cast<const CStruct*>(header), launch, ran);
          }};
}

struct PublicOp {
  std::string_view name;
  CCall (*translate)(const contract::Call&, CWriter&);
};

#define SAMEBITS_ENTRY(Op, name, KIND) {#name, translate_as<samebits_##name##_args, samebits_##name>},
constexpr PublicOp kPublicOps[] = {SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_ENTRY)};

void check_case(const PublicOp& op, const contract::Case& shape, contract::Session& session) {
  SCOPED_TRACE(std::string(op.name) + "/" + shape.name);
  const contract::Truth truth(shape, 0);
  contract::Stage stage(shape, session);
  stage.load(truth);
  CWriter writer;
  const CCall call = op.translate(stage.call(), writer);

  std::array<const char*, 256> names{};
  std::size_t count = 0;
  ASSERT_EQ(samebits_variants(call.op, names.data(), names.size(), &count), SAMEBITS_OK)
      << samebits_last_error();
  ASSERT_EQ(std::vector<std::string_view>(names.begin(), names.begin() + count), stage.call().variants());

  auto launch = initialised<samebits_launch>();
  launch.stream = session.stream();
  launch.variant = names.at(count - 1);
  auto plan = initialised<samebits_plan>();
  ASSERT_EQ(samebits_plan_op(call.op, &launch, &plan), SAMEBITS_OK) << samebits_last_error();
  EXPECT_EQ(plan.workspace_bytes, stage.call().plan({.variant = launch.variant}).workspace_bytes);

  session.begin_trial();
  stage.reset();
  launch.workspace = session.workspace(plan.workspace_bytes).data();
  launch.workspace_bytes = plan.workspace_bytes;
  auto ran = initialised<samebits_plan>();
  ASSERT_EQ(call.run(call.op, &launch, &ran), SAMEBITS_OK) << samebits_last_error();
  EXPECT_STREQ(ran.variant, launch.variant);
  EXPECT_EQ(ran.device.kind, session.device().is_cuda() ? SAMEBITS_CUDA : SAMEBITS_CPU);
  for (const contract::Finding& finding : stage.inspect()) ADD_FAILURE() << finding.text;
}

void check_every_op(Device device) {
  contract::Session session(device);
  for (const PublicOp& op : kPublicOps) {
    const contract::Spec spec = contract::spec_named(op.name);
    int checked = 0;
    for (const contract::Case& shape : spec.cases) {
      if (!shape.small) continue;
      check_case(op, shape, session);
      ++checked;
    }
    EXPECT_GT(checked, 0) << spec.op;
  }
}

TEST(CApi, EveryOpGivesTheTwinsBits) { check_every_op(Device::cpu()); }

TEST(CApi, EveryOpGivesTheTwinsBitsOnGpu) {
  const char* profile = nullptr;
  if (samebits_arithmetic_profile({SAMEBITS_CUDA, 0}, &profile) != SAMEBITS_OK)
    GTEST_SKIP() << samebits_last_error();
  if (profile != std::string_view("hopper")) GTEST_SKIP() << "the CPU does not reproduce " << profile;
  check_every_op(Device::cuda());
}

}  // namespace
}  // namespace samebits::testing
