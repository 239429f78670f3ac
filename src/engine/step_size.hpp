#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/pass_arrays.hpp"
#include "runtime/forward.hpp"
#include "samebits/engine.hpp"

namespace samebits {

// How much a step may take: as the options say, or as suits the device's free memory and the work.
class StepSize {
 public:
  // `has_hooks` if hooks hold memory for every row that a step could have.
  StepSize(const EngineOptions& options, const ModelSizes& sizes, const Work& work, Device device,
           const Ranks& ranks, bool has_hooks);

  // What no step will exceed.
  [[nodiscard]] const PassShape& capacity() const { return capacity_; }
  [[nodiscard]] std::int64_t rows() const { return rows_; }

  // What a row costs depends on the variants that its ops take. So a chunk that no option fixes starts
  // small, and grows by what a step was seen to need.
  void note_step(std::int64_t rows, std::size_t bytes, bool is_alone);

 private:
  Device device_;
  const Ranks& ranks_;
  std::size_t bytes_alone_;
  PassShape capacity_;
  std::int64_t rows_;
};

}  // namespace samebits
