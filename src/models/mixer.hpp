// The first half of a decoder layer, in which a token meets the earlier ones.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "models/activations.hpp"
#include "models/batch.hpp"
#include "models/decoder_config.hpp"
#include "models/model_cache.hpp"

namespace samebits {

class WeightLoader;

class Mixer {
 public:
  virtual ~Mixer() = default;

  [[nodiscard]] virtual Needs needs(Scratch scratch, DType dtype) const = 0;
  [[nodiscard]] virtual InputForms reads() const = 0;
  // From x.normed, in those forms, to x.delta. It adds the batch to its layer of the cache.
  virtual void apply(Executor& execute, const Batch& batch, const ModelCache& cache,
                     const Activations& x) const = 0;
};

// Sparse if the config has an indexer. The config must outlive a mixer.
std::unique_ptr<Mixer> load_attention(WeightLoader& loader, const std::string& module,
                                      const DecoderConfig& config, std::int64_t layer);
std::unique_ptr<Mixer> load_delta_net(WeightLoader& loader, const std::string& module,
                                      const DecoderConfig& config, std::int64_t layer);

}  // namespace samebits
