#include <fmt/core.h>

#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "reference/dense.hpp"
#include "samebits/dense.hpp"

namespace samebits::contract {
namespace {

using enum DType;

// No accumulator or product of a chain exceeds the sum of the products' magnitudes.
std::vector<Expectation> expected(const Views& v) {
  const std::int64_t depth = v["a"].shape[2];
  const std::int64_t steps = (depth + 15) / 16;
  const double share = static_cast<double>(steps) * (17 * 0x1p-25 + 0x1p-23);
  Expectation out{"out"};
  for (std::int64_t row = 0; row < v["a"].shape[0]; ++row) {
    for (std::int64_t head = 0; head < v["a"].shape[1]; ++head) {
      const std::vector<double> a = values_of(v["a"].slice(0, row, 1).slice(1, head, 1));
      const std::vector<double> b = values_of(v["b"].slice(0, head, 1));
      std::ranges::copy(reference::dense_gemm(a, b, depth), std::back_inserter(out.exact));
      std::ranges::copy(reference::dense_gemm(relative_bound(a, share), relative_bound(b, 1), depth),
                        std::back_inserter(out.bound));
    }
  }
  return {out};
}

Case case_of(std::int64_t rows, std::int64_t heads, std::int64_t n, std::int64_t k, DType dtype, DType out) {
  return {.name = fmt::format("m{}_h{}_n{}_k{}", rows, heads, n, k),
          .operands = {input("a", dtype, {rows, heads, k}).with({{k + 1, kNan}}).by_row().spaced(8),
                       input("b", dtype, {heads, n, k}).spaced(16),
                       output("out", out, {rows, heads, n}).by_row().spaced(8)},
          .bind =
              [](const Views& v) {
                return HeadGemm{v["a"], v["b"], v["out"]};
              },
          .reference = expected,
          .small = rows < 20};
}

// With `Stride` zero, every head takes the first one's weights.
template <int Stride>
void multiply_apart(HeadGemm op, Session& session) {
  for (std::int64_t head = 0; head < op.b.shape[0]; ++head) {
    const TensorView weights = op.b.slice(0, head * Stride, 1).reshape({op.b.shape[1], op.b.shape[2]});
    session.run(DenseGemm{op.a.slice(1, head, 1), weights, op.out.slice(1, head, 1)});
  }
}

void drop_the_last_columns(HeadGemm op, Session& session) {
  for (TensorView* view : {&op.a, &op.b}) *view = view->slice(2, 0, view->shape[2] / 16 * 16);
  session.run(op);
}

}  // namespace

Spec head_gemm_spec() {
  return {.op = HeadGemm::kName,
          .cases = {case_of(17, 3, 72, 136, bf16, f32), case_of(5, 2, 8, 8, f16, f16),
                    case_of(130, 2, 48, 512, f16, f32), case_of(33, 4, 512, 192, bf16, bf16)},
          .faults = {{"one head's weights for all", Gate::accuracy, "m17_h3_n72_k136", multiply_apart<0>},
                     {"a last half step dropped", Gate::accuracy, "m17_h3_n72_k136", drop_the_last_columns}},
          .baselines = {{.name = "a dense GEMM for each head", .routine = multiply_apart<1>}},
          .products = Products::sixteen_bit,
          .since = 2};
}

}  // namespace samebits::contract
