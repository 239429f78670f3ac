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
  CacheFormat cache = CacheFormat::sixteen_bit;
};

// Qwen3.8-Flash-Next, or its first layers.
ModelShape flash_next(std::int64_t layers = 48);

// GLM-5's first 8 layers, with mixed EXL3 experts, the rest in FP8, and an NVFP4 cache.
RandomModel glm_5_cut();

struct ModelCase {
  enum class Phase : std::uint8_t { decode, prefill };

  RandomModel model;
  Phase phase;
  std::int64_t streams;
  std::int64_t context;
  double limit_us;         // On an H100.
  std::int64_t chunk = 0;  // Zero is the default.

  // Of one step.
  [[nodiscard]] std::int64_t tokens() const { return phase == Phase::decode ? streams : streams * context; }
};

Case case_of(const ModelCase& which);
// Those of one model follow each other.
std::vector<Case> model_cases();
// The Flash models and GLM-5 with all their layers, which one H100 cannot hold.
std::vector<Case> large_model_cases();
// It gets a name and a family of its own, and that part of the limit.
Case on_ranks(Case which, int ranks, bool is_alone);

}  // namespace samebits::bench
