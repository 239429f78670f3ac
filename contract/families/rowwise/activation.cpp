#include "reference/activation.hpp"

#include <fmt/core.h>

#include "families/add.hpp"
#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "samebits/activation.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using enum Activation::Kind;

Expectation expectation(const Activation& activation, const Views& v) {
  const std::vector<double> gate = values_of(v["gate"]);
  const std::vector<double> up = values_of(v["up"]);
  Expectation out{"out", reference::activate(activation, gate, up)};
  for (std::size_t i = 0; i < gate.size(); ++i)
    out.bound.push_back(reference::activation_bound(activation, gate[i], up[i]));
  return out;
}

Case case_of(std::int64_t rows, std::int64_t width, DType dtype, DType out, std::string_view prefix = "",
             Activation activation = {}) {
  const Operand gate = input("gate", dtype, {rows, width}, bell(3.0F))
                           .with({{0, kInfinity}, {1, -kInfinity}, {2, -kNan}, {3, -0.0F}});
  Operand up = input("up", dtype, {rows, width});
  if (activation.kind == clamped_swiglu || activation.kind == limited_swiglu)
    up = up.with({{4, kInfinity}, {5, -kInfinity}, {6, -kNan}});
  return {.name = fmt::format("{}m{}_i{}", prefix, rows, width),
          .operands = {gate.by_row().spaced(8), up.by_row(),
                       output("out", out, {rows, width}).by_row().spaced(8)},
          .bind =
              [=](const Views& v) {
                return SwiGlu{v["gate"], v["up"], v["out"], activation};
              },
          .reference = [=](const Views& v) { return std::vector{expectation(activation, v)}; },
          .small = width < 1024};
}

void take_tanh_form(SwiGlu op, Session& session) {
  op.activation.kind = gelu_tanh;
  session.run(op);
}

void drop_the_limit(SwiGlu op, Session& session) {
  op.activation.limit = kInfinity;
  session.run(op);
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
  return {
      SwiGlu::kName,
      {case_of(5, 8, f16, f16), case_of(19, 301, bf16, f32), case_of(70, 768, f32, bf16),
       case_of(5, 4872, f16, f32), case_of(33, 12288, bf16, f32), case_of(1, 18432, bf16, bf16),
       case_of(9, 2880, bf16, bf16, "clamped_", {clamped_swiglu}),
       case_of(19, 304, f32, f32, "clamped_", {clamped_swiglu, 1.3F, 1.7F}),
       case_of(19, 304, f32, f32, "limited_", {.kind = limited_swiglu, .limit = 1.5F}),
       case_of(19, 304, f32, f32, "gelu_", {gelu}), case_of(19, 304, f16, f32, "gelu_tanh_", {gelu_tanh})},
      {{"gate and up swapped", Gate::accuracy, "m19_i301", swap_halves},
       {"the tanh form for exact GELU", Gate::accuracy, "gelu_m19_i304", take_tanh_form},
       {"no limit on the clamped form", Gate::accuracy, "clamped_m19_i304", drop_the_limit},
       {"a byte written past the output", Gate::memory, "m19_i301", write_past_the_end},
       {"a byte written between rows", Gate::memory, "m19_i301", write_between_rows},
       {"a byte written past the workspace", Gate::memory, "m19_i301", write_past_the_workspace},
       {"an input used as scratch", Gate::memory, "m19_i301", use_input_as_scratch},
       {"a workspace trusted to be zero", Gate::bits, "m19_i301", trust_workspace_to_be_zero}}};
}

}  // namespace samebits::contract
