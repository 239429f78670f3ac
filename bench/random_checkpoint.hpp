// A model's tensors, made up in memory. They overlap in a few pools, so even a large model takes little
// time and room.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "bench/inventory.hpp"
#include "samebits/model.hpp"

namespace samebits::bench {

// A quantized model's layers add little to the embeddings, so that routes follow the tokens and are as spread
// as they. An n-gram table has four rows for each token of the vocabulary.
class RandomCheckpoint {
 public:
  // For a GPU as `destination` the pools are pinned, which makes loading several times faster.
  RandomCheckpoint(const ModelShape& config, WeightFormat format, std::uint64_t seed,
                   Device destination = {});

  [[nodiscard]] const Model::Weights& tensors() const { return tensors_; }
  // Of all but the n-gram tables, which stay on the host.
  [[nodiscard]] std::size_t device_bytes() const;

 private:
  std::vector<std::shared_ptr<void>> pools_;
  std::map<std::string, Inventory::Integers> integers_;
  Model::Weights tensors_;
};

// The tensors must outlive the model, if it has an n-gram table or its hash is asked for.
Model model_of(const ModelShape& config, const Model::Weights& tensors, const LoadOptions& options);

}  // namespace samebits::bench
