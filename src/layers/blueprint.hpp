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

// Where they are not the usual ones. A prefix ends in a dot.
struct ModuleNames {
  std::string embeddings = "embed_tokens";
  std::string head = "lm_head";
  std::string draft_heads = "mtp.";  // The prefix of all. Empty: they are the layers after the last.
  std::string first_draft_head;      // What continues that prefix.
  std::vector<std::string> unused;   // Prefixes of other parts than the text model.
};

// What an architecture makes of its config: a model's parts in the order that they run, yet to be loaded.
struct Blueprint {
  ModelSizes sizes;
  std::function<void(const Forward& pass, const TensorView& table)> embed = embed_into_residual;
  // Its scope is the module layers.N.
  std::function<Layer(const Scope& layer, std::int64_t index)> layer;
  // Its scope is the module that holds the layers.
  std::function<std::unique_ptr<Connection>(const Scope& model)> before_head;

  // If checkpoints may hold one. Its scope is the first head's module.
  std::function<DraftHead(const Scope& head)> draft_head;
  ModuleNames names;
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
