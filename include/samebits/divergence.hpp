// How far a model's predictions lie from a reference's. The figures depend on the logits alone: not on how
// the rows are grouped, on the threads, the processor or the C library.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "samebits/model.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// A position's divergence is KL(reference || model), in nats. It is infinite if the model rules out a token
// that the reference does not. Percentile p is the least value that p% of the positions do not exceed.
struct Divergence {
  std::int64_t positions = 0;
  double mean = 0;
  double median = 0;
  double p90 = 0;
  double p99 = 0;
  double p999 = 0;
  double max = 0;
  std::int64_t max_position = 0;  // The first with that value.
  double top1_agreement = 0;      // The share of positions at which greedy decoding takes the same token.
  double reference_perplexity = 0;
  double perplexity = 0;
};

// Keeps 32 bytes for each position, and no logits.
class DivergenceMeter {
 public:
  // The next positions: f32 [rows, vocabulary] on the CPU, and the token that follows each row in the text.
  // Rows may have any even spacing, so a padded vocabulary can be sliced. A logit of -infinity rules a token
  // out. Throws InvalidArgument, and adds nothing, if a row holds NaN or +infinity or rules out every token.
  void add(const TensorView& reference, const TensorView& logits, std::span<const Token> next_tokens);

  // Throws InvalidArgument if nothing has been added.
  [[nodiscard]] Divergence result() const;

 private:
  struct Position {
    double divergence;
    double reference_loss;  // Minus the log-probability of the next token.
    double loss;
    bool same_choice;
  };

  std::vector<Position> positions_;
};

}  // namespace samebits
