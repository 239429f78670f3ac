// The GEMMs that add to their output, on the GEMMs' own cases of f32 results.
#include <algorithm>
#include <cmath>

#include "families/families.hpp"
#include "families/gemm/gemm_cases.hpp"
#include "harness/accuracy.hpp"
#include "ops/gemm/adding/op.hpp"

namespace samebits::contract {
namespace {

constexpr const char* kSmall = "m5_n72_k400";

std::vector<Expectation> expectations(const Views& v) {
  return {added_to(values_of(v["out"]), gemm_expectation(v, false))};
}

template <class Op>
void overwrite(Op op, Session& session) {
  session.run(op.gemm);
}

template <class Op>
void add_twice(Op op, Session& session) {
  session.run(op);
  session.run(op);
}

template <class Op>
Spec spec_of(Products products) {
  constexpr std::int64_t kMaxOutputs = 2'500'000;
  Spec spec{.op = Op::kName,
            .faults = {{"the output overwritten", Gate::accuracy, kSmall, overwrite<Op>},
                       {"the result added twice", Gate::bits, kSmall, add_twice<Op>}},
            .products = products,
            .since = 2};
  for (Case& shape : gemm_cases(products == Products::fp8)) {
    Operand& out = *std::ranges::find(shape.operands, "out", &Operand::name);
    if (out.dtype != DType::f32 || out.shape.product() > kMaxOutputs) continue;
    out.fill = bell(10.0F);
    shape.bind = [bind = shape.bind](const Views& v) {
      return Op{bind(v).template as<decltype(Op::gemm)>()};
    };
    if (shape.reference) shape.reference = expectations;
    spec.cases.push_back(std::move(shape));
  }
  return spec;
}

}  // namespace

Spec adding_fp8_gemm_spec() { return spec_of<AddingFp8Gemm>(Products::fp8); }
Spec adding_dense_gemm_spec() { return spec_of<AddingDenseGemm>(Products::sixteen_bit); }

}  // namespace samebits::contract
