#include "families/rowwise/output_gate.hpp"

#include <fmt/core.h>

#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "reference/output_gate.hpp"
#include "samebits/output_gate.hpp"

namespace samebits::contract {
namespace {

using enum DType;

Case case_of(const Dims& shape, DType dtype, DType out) {
  std::vector<Operand> operands = output_gate_inputs(shape, dtype);
  operands.push_back(output("out", out, shape).by_row().spaced(8));
  return {.name = fmt::format("m{}_h{}_d{}", shape[0], shape[1], shape[2]),
          .operands = operands,
          .bind =
              [](const Views& v) {
                return OutputGate{v["attended"], gate_half(v), v["out"]};
              },
          .reference = [](const Views& v) { return std::vector{gated_output(v)}; },
          .small = shape[1] * shape[2] < 1024};
}

void take_the_gates_as_adjacent(OutputGate op, Session& session) {
  op.gate.strides[1] = op.gate.shape[2];
  session.run(op);
}

void swap_the_operands(OutputGate op, Session& session) {
  session.run(OutputGate{op.gate, op.attended, op.out});
}

}  // namespace

std::vector<Operand> output_gate_inputs(const Dims& shape, DType dtype) {
  const auto gate_of_row = [&](std::int64_t row) { return (2 * row * shape[1] + 1) * shape[2]; };
  // The kernels divide in another way where a vector has a gate below -32.
  const Operand both = input("both", dtype, {shape[0], shape[1], 2 * shape[2]}, bell(3.0F))
                           .with({{gate_of_row(0), -0.0F},
                                  {gate_of_row(0) + 1, kInfinity},
                                  {gate_of_row(0) + 2, -32.0F},
                                  {gate_of_row(1), -kNan},
                                  {gate_of_row(2), -70.0F},
                                  {gate_of_row(3), -kInfinity}});
  return {input("attended", dtype, shape).with({{3, -0.0F}}).by_row(), both.by_row().spaced(8)};
}

TensorView gate_half(const Views& views) {
  const std::int64_t size = views["attended"].shape[2];
  return views["both"].slice(2, size, size);
}

Expectation gated_output(const Views& views) {
  Expectation out{"out", reference::output_gate(values_of(views["attended"]), values_of(gate_half(views)))};
  // Three roundoffs for e^-x, and one each for the sum, the quotient and the product.
  out.bound = relative_bound(out.exact, 6 * kF32Roundoff);
  return out;
}

Spec output_gate_spec() {
  return {OutputGate::kName,
          {case_of({67, 1, 8}, f16, f16), case_of({19, 3, 72}, bf16, f32), case_of({9, 5, 64}, f16, f32),
           case_of({17, 16, 256}, bf16, f32), case_of({5, 24, 256}, bf16, bf16)},
          {{"the gates taken as adjacent", Gate::accuracy, "m19_h3_d72", take_the_gates_as_adjacent},
           {"gate and attended swapped", Gate::accuracy, "m19_h3_d72", swap_the_operands}}};
}

}  // namespace samebits::contract
