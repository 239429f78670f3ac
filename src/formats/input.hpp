// The input of a matrix product, in the forms that its formats read. An op that writes one goes through
// produce(), which gives it the quantizer as an epilogue where a format asks for that.
#pragma once

#include <optional>

#include "core/op_runner.hpp"
#include "ops/attention/paged/fused.hpp"
#include "ops/deltanet/op.hpp"
#include "samebits/activation.hpp"
#include "samebits/deltanet.hpp"
#include "samebits/norm.hpp"

namespace samebits {

struct InputForms {
  bool plain = false;      // In the model's 16 bits.
  bool quantized = false;  // As Fp8Quantize writes it.
  bool ue8m0 = false;

  friend InputForms operator|(InputForms a, InputForms b) {
    return {a.plain || b.plain, a.quantized || b.quantized, a.ue8m0 || b.ue8m0};
  }
};

struct Input {
  InputForms forms;
  TensorView plain;  // [rows, K]. It has room even where nothing reads this form.
  TensorView values;
  TensorView scales;

  [[nodiscard]] Input rows(std::int64_t first, std::int64_t count) const;
};

// Makes the other forms from the plain one.
void complete(OpRunner& execute, const Input& input);

// Each op comes without its output, and has the bits that it would have with complete() after it.
void produce(OpRunner& execute, RmsNorm op, const Input& input);
void produce(OpRunner& execute, SwiGlu op, const Input& input);
void produce(OpRunner& execute, FusedAttention op, const Input& input);
void produce(OpRunner& execute, GatedDeltaNet op, const Input& input);
void produce(OpRunner& execute, ChannelDeltaNet op, const Input& input);

}  // namespace samebits
