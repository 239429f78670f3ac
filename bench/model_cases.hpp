// Whole steps of whole models, through the engine.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/cases.hpp"
#include "bench/random_checkpoint.hpp"

namespace samebits::bench {

struct RandomModel {
  std::string name;
  ModelShape config;
  WeightFormat format;
};

// Qwen3.8-Flash-Next, or its first layers.
ModelShape flash_next(std::int64_t layers = 48);

struct ModelCase {
  enum class Phase : std::uint8_t { decode, prefill };

  RandomModel model;
  Phase phase;
  std::int64_t streams;
  std::int64_t context;
  double limit_us;  // On an H100.

  // Of one step.
  [[nodiscard]] std::int64_t tokens() const { return phase == Phase::decode ? streams : streams * context; }
};

Case case_of(const ModelCase& which);
// Those of one model follow each other.
std::vector<Case> model_cases();

}  // namespace samebits::bench
