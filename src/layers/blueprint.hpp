#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "formats/scheme.hpp"
#include "layers/draft_head.hpp"

namespace samebits {

// Starts the residual as the token's embedding.
void embed_into_residual(const Forward& pass, const TensorView& table);

// What an architecture makes of its config: a model's parts in the order that they run, yet to be loaded.
struct Blueprint {
  ModelSizes sizes;
  std::function<void(const Forward& pass, const TensorView& table)> embed = embed_into_residual;
  // Its scope is the module layers.N.
  std::function<Layer(const Scope& layer, std::int64_t index)> layer;
  // Its scope is the module that holds the layers.
  std::function<std::unique_ptr<Connection>(const Scope& model)> before_head;

  // If checkpoints may hold one. Its scope is the module mtp, or else the layer after the last.
  std::function<DraftHead(const Scope& head)> draft_head;
  bool draft_head_follows_layers = false;
};

// A config.json, as it is understood.
struct ModelConfig {
  std::string architecture;  // The model_type.
  Blueprint blueprint;
  Scheme scheme;
  bool tied_head = false;   // The embedding table is also the output matrix.
  bool multimodal = false;  // Checkpoints may wrap the text model, beside a vision tower.
  Json meaning;             // See Config::meaning.
};

}  // namespace samebits
