#include "ops/all_ops.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/fields.hpp"
#include "families/families.hpp"

namespace samebits {
namespace {

TEST(AllOps, HaveRegistrationsUnderTheirOwnNames) {
#define SAMEBITS_NAME(Op, name, ...) #name,
  const std::vector<std::string_view> listed{SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_NAME)
                                                 SAMEBITS_FOR_EACH_INTERNAL_OP(SAMEBITS_NAME)};
  for (const std::string_view op : listed) EXPECT_EQ(contract::spec_named(op).op, op);
  EXPECT_EQ(std::ranges::count(contract::all_specs(), false, &contract::Spec::is_superseded), listed.size());
}

TEST(Fields, AreTiedInOrder) {
  static_assert(kFieldCount<Exl3Linears> == 1 && kFieldCount<Fp8Moe> == 5 &&
                kFieldCount<GatedDeltaNet> == 18);
  RmsNorm norm;
  const auto [x, weight, out, delta, epsilon] = tie_fields(norm);
  EXPECT_EQ(&x, &norm.x);
  EXPECT_EQ(&weight, &norm.weight);
  EXPECT_EQ(&out, &norm.out);
  EXPECT_EQ(&delta, &norm.delta);
  EXPECT_EQ(&epsilon, &norm.epsilon);

  const Activation activation;
  std::vector<const void*> visited;
  for_each_field(activation, [&](const auto& field) { visited.push_back(&field); });
  EXPECT_EQ(visited, (std::vector<const void*>{&activation.kind, &activation.alpha, &activation.limit}));
}

}  // namespace
}  // namespace samebits
