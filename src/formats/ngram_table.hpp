// The ways in which checkpoints store an n-gram table. docs/models.md lists the tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "checkpoint/checkpoint.hpp"
#include "formats/slots.hpp"

namespace samebits {

struct NgramTableSpec {
  std::string module;
  std::int64_t tokens = 0;  // In the longest n-gram.
  std::int64_t heads = 0;
  std::int64_t width = 0;  // Of one head.
  std::int32_t end_token = 0;
};

// As NgramTable::look_up.
using NgramLookup = std::function<void(const TensorView& contexts, const TensorView& out)>;

// The table is far too large to copy, so its rows are read from the checkpoint's files as they are needed.
// Its slots only let an update repeat it.
NgramLookup open_ngram_table(CheckpointReader& checkpoint, Slots& slots, const NgramTableSpec& spec);

}  // namespace samebits
