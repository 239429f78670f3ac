#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "models/linear.hpp"
#include "models/scratch.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// What some sublayers need of the buffers that all share.
struct Needs {
  std::int64_t scratch_bytes = 0;
  std::int64_t fp8_columns = 0;  // The widest input that is quantized.

  static Needs of(const Scratch& used, std::initializer_list<const Linear*> layers) {
    Needs needs{used.bytes()};
    for (const Linear* layer : layers) needs.fp8_columns = std::max(needs.fp8_columns, layer->fp8_columns());
    return needs;
  }

  friend Needs operator|(Needs a, Needs b) {
    return {std::max(a.scratch_bytes, b.scratch_bytes), std::max(a.fp8_columns, b.fp8_columns)};
  }
};

// The buffers of one pass, a row for each token. Those that a model does not use have no columns.
struct Activations {
  TensorView residual;       // f32: its streams side by side.
  TensorView delta;          // f32: a sublayer's output, which the next connection adds to the residual.
  TensorView injection;      // f32: with hyper-connections, how much of it each stream takes.
  TensorView normed;         // A sublayer's input.
  TensorView router_logits;  // f32: one for each expert, then the shared expert's gate.
  TensorView expert_ids;     // Those of every sparse layer, side by side.
  TensorView expert_weights;
  TensorView reversed_routes;  // Ids and weights, for PlantedFault::route_order.
  TensorView chosen_blocks;    // i32: those of every layer with sparse attention, side by side.
  TensorView ngrams;           // The n-gram embeddings of every layer that has one, which the caller uploads.
  TensorView trace;            // f32: if it has columns, the residual after every layer, side by side.
  TensorView scratch_memory;
  Fp8Scratch fp8;

  [[nodiscard]] Scratch scratch() const { return Scratch(residual.shape[0], scratch_memory); }

  [[nodiscard]] Activations first(std::int64_t rows) const {
    Activations part = *this;
    for (TensorView* buffer :
         {&part.residual, &part.delta, &part.injection, &part.normed, &part.router_logits, &part.expert_ids,
          &part.expert_weights, &part.reversed_routes, &part.chosen_blocks, &part.ngrams, &part.trace}) {
      *buffer = buffer->slice(0, 0, rows);
    }
    return part;
  }
};

}  // namespace samebits
