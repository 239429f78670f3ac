// Checks and times the cases of whole models, by the method of docs/performance.md.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bench/measure.hpp"
#include "bench/model_cases.hpp"

namespace samebits::bench {

inline constexpr std::string_view kModelVariant = "engine";

// How many experts some tokens use between them, over how many they would with uniform routes. Each token has
// its ids of all sparse layers.
double route_spread(const ModelShape& config, const std::vector<std::span<const std::int32_t>>& tokens);

// Keeps the model of the last case for the next.
class ModelBench {
 public:
  // All `ranks` must measure the same cases.
  ModelBench(Device device, bool profile, PlantedFault fault = PlantedFault::none,
             std::shared_ptr<Lockstep> ranks = nullptr)
      : options_{.device = device, .copy_weights = true, .fault = fault, .ranks = std::move(ranks)},
        profile_(profile) {}

  Measurement measure(const Case& which);

 private:
  const Model& model_for(const RandomModel& wanted);

  LoadOptions options_;
  bool profile_;
  std::optional<RandomCheckpoint> checkpoint_;  // The model reads its n-gram table there.
  std::optional<Model> model_;
  std::string model_name_;
  std::size_t weight_bytes_ = 0;
};

}  // namespace samebits::bench
