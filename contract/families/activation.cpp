#include "reference/activation.hpp"

#include <fmt/core.h>

#include "families/add.hpp"
#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "samebits/activation.hpp"

namespace samebits::contract {
namespace {

using enum DType;

Case case_of(std::int64_t rows, std::int64_t width, DType dtype, DType out) {
  const Operand gate = input("gate", dtype, {rows, width}, bell(3.0F))
                           .with({{0, kInfinity}, {1, -kInfinity}, {2, -kNan}, {3, -0.0F}});
  return {.name = fmt::format("m{}_i{}", rows, width),
          .operands = {gate.by_row().spaced(8), input("up", dtype, {rows, width}).by_row(),
                       output("out", out, {rows, width}).by_row().spaced(8)},
          .bind =
              [](const Views& v) {
                return SwiGlu{v["gate"], v["up"], v["out"]};
              },
          .reference =
              [](const Views& v) {
                const std::vector<double> exact = reference::swiglu(values_of(v["gate"]), values_of(v["up"]));
                return std::vector<Expectation>{{"out", exact, relative_bound(exact, 6 * kF32Roundoff)}};
              },
          .small = width < 1024};
}

void swap_halves(SwiGlu op, Session& session) { session.run(SwiGlu{op.up, op.gate, op.out}); }

// The rest of these misuse memory, which any op could do.
void write_byte(const TensorView& view, std::int64_t offset, Session& session) {
  fill_bytes(bytes_at(view.as<std::byte>() + offset, 1, view.device), 0x5A, session.stream());
}

void write_past_the_end(SwiGlu op, Session& session) {
  session.run(op);
  write_byte(op.out, static_cast<std::int64_t>(op.out.span_bytes()), session);
}

void write_between_rows(SwiGlu op, Session& session) {
  session.run(op);
  write_byte(op.out.slice(0, 1, 1), -1, session);
}

void write_past_the_workspace(SwiGlu op, Session& session) {
  session.run(op);
  write_byte(session.scratch(u8, {100}), 100, session);
}

void use_input_as_scratch(SwiGlu op, Session& session) {
  session.run(op);
  session.run(SwiGlu{op.gate, op.up, op.up});
}

void trust_workspace_to_be_zero(SwiGlu op, Session& session) {
  session.run(op);
  add(op.out, session.scratch(f32, op.out.shape), op.out, session);
}

}  // namespace

Spec swiglu_spec() {
  return {SwiGlu::kName,
          {case_of(5, 8, f16, f16), case_of(19, 301, bf16, f32), case_of(70, 768, f32, bf16),
           case_of(5, 4872, f16, f32), case_of(33, 12288, bf16, f32), case_of(1, 18432, bf16, bf16)},
          {{"gate and up swapped", Gate::accuracy, "m19_i301", swap_halves},
           {"a byte written past the output", Gate::memory, "m19_i301", write_past_the_end},
           {"a byte written between rows", Gate::memory, "m19_i301", write_between_rows},
           {"a byte written past the workspace", Gate::memory, "m19_i301", write_past_the_workspace},
           {"an input used as scratch", Gate::memory, "m19_i301", use_input_as_scratch},
           {"a workspace trusted to be zero", Gate::bits, "m19_i301", trust_workspace_to_be_zero}}};
}

}  // namespace samebits::contract
