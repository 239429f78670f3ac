#include "formats/input.hpp"

#include "samebits/fp8.hpp"
#include "samebits/fused.hpp"

namespace samebits {

namespace {

GatedOutput gated_output(const Input& input) {
  GatedOutput output{.normed_dtype = input.plain.dtype, .ue8m0 = input.forms.ue8m0};
  if (input.forms.plain) output.out = input.plain;
  if (input.forms.quantized) {
    output.q = input.values;
    output.scale = input.scales;
  }
  return output;
}

}  // namespace

Input Input::rows(std::int64_t first, std::int64_t count) const {
  if (!forms.quantized) return {forms, plain.slice(0, first, count)};
  return {forms, plain.slice(0, first, count), values.slice(0, first, count), scales.slice(0, first, count)};
}

void complete(OpRunner& execute, const Input& input) {
  if (!input.forms.quantized) return;
  execute(
      Fp8Quantize{.x = input.plain, .q = input.values, .scale = input.scales, .ue8m0 = input.forms.ue8m0});
}

void produce(OpRunner& execute, RmsNorm op, const Input& input) {
  op.out = input.plain;
  if (!input.forms.quantized) return execute(op);
  execute(RmsNormQuantize{.x = op.x,
                          .weight = op.weight,
                          .q = input.values,
                          .scale = input.scales,
                          .delta = op.delta,
                          .out = input.forms.plain ? std::optional(op.out) : std::nullopt,
                          .normed_dtype = op.out.dtype,
                          .epsilon = op.epsilon,
                          .ue8m0 = input.forms.ue8m0});
}

void produce(OpRunner& execute, SwiGlu op, const Input& input) {
  if (input.forms.plain) {
    op.out = input.plain;
    execute(op);
    return complete(execute, input);
  }
  execute(SwiGluQuantize{.gate = op.gate,
                         .up = op.up,
                         .q = input.values,
                         .scale = input.scales,
                         .activation = op.activation,
                         .ue8m0 = input.forms.ue8m0});
}

void produce(OpRunner& execute, FusedAttention op, const Input& input) {
  op.attention.out = input.plain.reshape(op.attention.q.shape);
  if (input.forms.plain) {
    execute(op);
    return complete(execute, input);
  }
  op.q = input.values;
  op.scale = input.scales;
  op.ue8m0 = input.forms.ue8m0;
  execute(op);
}

void produce(OpRunner& execute, GatedDeltaNet op, const Input& input) {
  op.output = gated_output(input);
  execute(op);
}

void produce(OpRunner& execute, ChannelDeltaNet op, const Input& input) {
  op.net.output = gated_output(input);
  execute(op);
}

}  // namespace samebits
