#pragma once

#include <cstdint>

#include "models/linear.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// The buffers of one pass, a row for each token. Those that a model does not use have no columns.
struct Activations {
  TensorView residual;  // f32
  TensorView delta;     // f32: a sublayer's output, which the next norm adds to the residual.
  TensorView normed;
  TensorView qkv;
  TensorView attended;
  TensorView gate_up;        // As wide as the widest MLP needs.
  TensorView router_logits;  // f32: one for each expert, then the shared expert's gate.
  TensorView expert_ids;     // Those of every sparse layer, side by side.
  TensorView expert_weights;
  TensorView shared;           // f32: the shared expert's output.
  TensorView reversed_routes;  // Ids and weights, for PlantedFault::route_order.
  TensorView chosen_blocks;    // i32: those of every layer with sparse attention, side by side.
  TensorView ngrams;           // The n-gram embeddings, which the caller uploads.
  TensorView trace;            // f32: if it has columns, the residual after every layer, side by side.
  Fp8Scratch fp8;

  [[nodiscard]] Activations first(std::int64_t rows) const {
    Activations part = *this;
    for (TensorView* buffer :
         {&part.residual, &part.delta, &part.normed, &part.qkv, &part.attended, &part.gate_up,
          &part.router_logits, &part.expert_ids, &part.expert_weights, &part.shared, &part.reversed_routes,
          &part.chosen_blocks, &part.ngrams, &part.trace}) {
      *buffer = buffer->slice(0, 0, rows);
    }
    return part;
  }
};

}  // namespace samebits
