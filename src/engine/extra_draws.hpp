// What some of a pass's outputs need beyond the plain draw. It is queued behind the pass and outside its
// graph, for those rows alone, so the others pay nothing and the graphs' shapes stay few.
//
//   the model's logits --> AdjustLogits --> Sample      the token, and its sampled log-probability
//           |                                 |
//           +---------------------------> TopLogprobs   that token's raw one, and the best tokens
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/growing_tensor.hpp"
#include "core/host_link.hpp"
#include "engine/pass.hpp"
#include "engine/token_edits.hpp"
#include "runtime/executor.hpp"

namespace samebits {

struct ExtraDraw {
  // The output is then drawn again. The pointers need last only until it is queued.
  struct Adjustment {
    const Sampling* sampling;
    std::int64_t position;  // Of the token to draw.
    Token forced;           // Or -1.
    std::vector<TokenEdit> edits;
    const TokenMasks::Mask* mask;  // May be null.
  };

  std::int64_t output = 0;
  std::int32_t top_tokens = 0;
  std::optional<Adjustment> adjustment;
};

class ExtraDraws {
 public:
  struct Sizes {
    std::int64_t rows = 0;
    std::int64_t adjusted = 0;  // They are the first rows.
    std::int64_t edits = 0;
    std::int64_t masks = 0;
    std::int64_t top_tokens = 0;
  };
  // One pass's, on the host.
  struct Queued {
    HostBuffer buffer;
    TensorView block;
    Sizes sizes;
  };

  // It takes no memory until it is used.
  ExtraDraws(Device device, Stream stream, std::int64_t most_outputs, std::int64_t vocabulary);

  // What `queued` held before must have finished. `drawn` says where on the device each output's token lies,
  // and is changed for those that are drawn again.
  void queue(Executor& execute, const TensorView& logits, const std::vector<ExtraDraw>& extras,
             Queued& queued, std::span<const Token*> drawn);
  // Once they have finished. It overwrites the draws that were made again, and adds the best tokens.
  [[nodiscard]] PassResults merged_into(PassResults results, const Queued& queued);

  [[nodiscard]] std::size_t device_bytes() const {
    return adjusted_.bytes() + block_words_ * sizeof(std::int32_t);
  }

 private:
  class Arrays;

  Device device_;
  Stream stream_;
  std::int64_t most_outputs_;
  std::int64_t vocabulary_;
  GrowingTensor adjusted_;
  Tensor block_;  // Holds the Arrays.
  std::int64_t block_words_ = 0;
  std::vector<Token> top_ids_;
  std::vector<float> top_logprobs_;
};

}  // namespace samebits
