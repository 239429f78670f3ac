#pragma once

#include <cstdint>
#include <span>

#include "engine/paged_cache.hpp"
#include "engine/sha256.hpp"
#include "models/decoder.hpp"
#include "samebits/model.hpp"

namespace samebits {

// One sequence on its way through a decoder, with all the memory that it needs.
class Runner {
 public:
  struct Capacity {
    std::int64_t tokens;      // In the whole sequence.
    std::int64_t chunk;       // In one call of append().
    std::int64_t logit_rows;  // In one call of logits().
  };

  Runner(const Decoder& decoder, const Capacity& capacity, const std::function<void()>& poll);

  // Returns the new tokens' hidden rows, valid until the next call.
  TensorView append(std::span<const Token> tokens);
  // The logits of some of those rows, on the CPU, valid until the next call. They are added to the hash.
  TensorView logits(const TensorView& hidden);
  // The greedy choice after one hidden row.
  Token choose(const TensorView& hidden);
  RunReport finish();

 private:
  Batch upload(std::span<const Token> tokens);

  const Decoder& decoder_;
  Executor execute_;
  PagedCache cache_;
  Storage storage_;
  Activations activations_;
  TensorView page_table_;
  TensorView indices_;  // Room for the other arrays of a batch.
  TensorView logits_;
  TensorView choice_;
  Tensor host_logits_;
  Sha256 hash_;
  std::int64_t length_ = 0;
};

}  // namespace samebits
