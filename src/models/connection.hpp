// How a sublayer, or the head, is joined to the residual.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "models/activations.hpp"
#include "models/decoder_config.hpp"

namespace samebits {

class WeightLoader;

class Connection {
 public:
  virtual ~Connection() = default;

  [[nodiscard]] virtual Needs needs(Scratch scratch, DType dtype) const = 0;
  // Adds `delta`, the last sublayer's output, to x.residual. From that it makes the next one's input,
  // x.normed, in `forms`.
  virtual void apply(Executor& execute, const Activations& x, const std::optional<TensorView>& delta,
                     InputForms forms) const = 0;
};

// One stream, which is normed.
std::unique_ptr<Connection> load_pre_norm(WeightLoader& loader, const std::string& module,
                                          const DecoderConfig& config);

// Several, which are mixed. Unless it is the last, it also writes x.injection for its sublayer's output.
std::unique_ptr<Connection> load_hyper_connection(WeightLoader& loader, const std::string& module,
                                                  const DecoderConfig& config, bool is_last);

// x.residual as [rows, streams, hidden].
inline TensorView streams_of(const Activations& x) {
  const std::int64_t hidden = x.normed.shape[1];
  return heads_of(x.residual, 0, x.residual.shape[1] / hidden, hidden);
}

}  // namespace samebits
