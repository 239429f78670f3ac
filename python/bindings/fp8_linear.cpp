#include "fp8_linear.hpp"

#include "core/check.hpp"
#include "core/matrix.hpp"
#include "core/workspace.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kRowAlignment = 16;

struct Steps {
  Fp8Quantize quantize;
  Fp8Gemm gemm;
  std::size_t bytes;  // At the start of the workspace.
};

Steps lay_out(const Fp8Linear& op, std::byte* memory) {
  Checker check(Fp8Linear::kName);
  check.tensor("x", op.x).dtype(kFloatTypes).matrix();
  check.tensor("weight", op.weight).rank(2);
  check.tensor("out", op.out).apart_from("x", op.x);
  check.require(op.x.shape[-1] == op.weight.shape[1], "x has {} columns, but the weight takes {}",
                op.x.shape[-1], op.weight.shape[1]);
  const std::int64_t rows = with_last(op.x.shape, 1).product();
  const std::int64_t columns = op.x.shape[-1];
  const std::int64_t stride = round_up(columns, kRowAlignment);
  WorkspaceCursor cursor(memory);
  const TensorView q = TensorView::packed(cursor.take<std::byte>(rows * stride), DType::e4m3,
                                          with_last(op.x.shape, stride), op.x.device)
                           .slice(op.x.rank() - 1, 0, columns);
  const TensorView scale = TensorView::packed(cursor.take<float>(rows * fp8_blocks(columns)), DType::f32,
                                              with_last(op.x.shape, fp8_blocks(columns)), op.x.device);
  return {.quantize = {.x = op.x, .q = q, .scale = scale, .ue8m0 = op.ue8m0},
          .gemm = {.a = q,
                   .a_scale = scale,
                   .b = op.weight,
                   .b_scale = op.scale,
                   .out = op.out,
                   .bias = op.bias,
                   .constant_weights = op.constant_weights},
          .bytes = cursor.bytes()};
}

}  // namespace

Plan plan(const Fp8Linear& op, const Launch& launch) {
  // Planning reads no memory, so any aligned address will do that no real tensor has.
  auto* const nowhere = reinterpret_cast<std::byte*>(std::uintptr_t{1} << 62);  // NOLINT(*-int-to-ptr)
  const Steps steps = lay_out(op, nowhere);
  Plan planned = plan(steps.gemm, launch);
  planned.workspace_bytes += steps.bytes;
  return planned;
}

Plan run(const Fp8Linear& op, const Launch& launch) {
  const Steps steps = lay_out(op, launch.workspace.data());
  if (launch.workspace.size() < steps.bytes) refuse("{}: the workspace is too small", Fp8Linear::kName);
  run(steps.quantize, {.stream = launch.stream, .numerics = launch.numerics});
  Plan ran = run(steps.gemm, {.stream = launch.stream,
                              .workspace = launch.workspace.subspan(steps.bytes),
                              .variant = launch.variant,
                              .numerics = launch.numerics});
  ran.workspace_bytes += steps.bytes;
  return ran;
}

}  // namespace samebits
