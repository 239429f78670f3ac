// The EXL3 experts of one mixture-of-experts layer, gathered so that one launch can reach any of them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "samebits/exl3.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// One linear layer, on the CPU. The tensors are as in Exl3Linear.
struct Exl3Layer {
  TensorView trellis;
  TensorView suh;
  TensorView svh;
  Exl3Codebook codebook = Exl3Codebook::three_inst;
  std::optional<TensorView> bias;
};

// An expert, or one stored piece of an expert that was cut along its intermediate size.
struct Exl3Expert {
  Exl3Layer gate;
  Exl3Layer up;
  Exl3Layer down;
};

// What Exl3Moe reads. Take it from Exl3Experts: a kernel trusts the table. Below, X is the experts times
// their pieces, and I is the largest intermediate size.
struct Exl3ExpertViews {
  TensorView trellises;  // [any] i16, one after another
  // [X, 3, 4] i32, for gate, up and down: where the trellis starts, in KiB; twice its width in bits; its
  // input_exponent; and the piece's intermediate size.
  TensorView table;
  TensorView hidden_scales;        // [X, 3, H] f16: suh of gate and up, and svh of down
  TensorView intermediate_scales;  // [X, 3, I] f16: svh of gate and up, and suh of down
  std::optional<TensorView> bias;  // [X, 2 I + H] f32, of gate, up and down; -0 stands for none
  Exl3Codebook codebook = Exl3Codebook::three_inst;
  int pieces = 1;
  int max_half_bits = 16;  // No entry of the table is wider.
};

// Owns a copy of the experts on a device.
class Exl3Experts {
 public:
  // `experts` lists each expert's `pieces` in rank order. They share a codebook and a hidden size. Throws
  // InvalidArgument, naming the expert and projection. `headroom`, from 0 to 8, lowers the input_exponent of
  // each down projection, for activations that pass the range of f16.
  Exl3Experts(std::span<const Exl3Expert> experts, Device device, int pieces = 1, int headroom = 0);

  [[nodiscard]] const Exl3ExpertViews& views() const { return views_; }

 private:
  std::vector<Tensor> tensors_;
  Exl3ExpertViews views_;
};

}  // namespace samebits
