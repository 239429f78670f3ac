#include "bench/model_bench.hpp"

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <random>

#include "core/portable.hpp"
#include "engine/lockstep.hpp"
#include "engine/weight_room.hpp"
#include "models/architecture.hpp"
#include "samebits/engine.hpp"
#include "samebits/error.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::int64_t kLongestCheckedPrompt = 4096;  // Twice the budget of sparse attention.
constexpr std::int64_t kLeastChunk = 512;  // Of a batch. In a large model, the bound on stalls shortens it.
constexpr int kWarmSteps = 3;              // A shape runs plainly before it is replayed.
constexpr int kTimedSteps = 15;
constexpr int kTimedPrefills = 5;
constexpr std::int64_t kRouteWindow = 32;
constexpr double kLeastSpread = 0.95;

std::size_t used_device_bytes([[maybe_unused]] Device device) {
  std::size_t free = 0;
  std::size_t total = 0;
#if SAMEBITS_HAS_CUDA
  if (device.is_cuda()) cuda_check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
#endif
  return total - free;
}

std::size_t peak_host_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<std::size_t>(usage.ru_maxrss) * 1024;
}

Timing time_each(int count, const std::function<void()>& step) {
  std::vector<double> times;
  for (int i = 0; i < count; ++i) {
    const Clock::time_point start = Clock::now();
    step();
    times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  return timing_of(times);
}

void require_finite(const Completion& completion) {
  if (completion.finish != Finish::max_tokens) throw Error("its logits are not finite");
}

// One case on an engine of its own, with default options. A failed check throws.
class Trial {
 public:
  Trial(const Model& model, const ModelCase& which)
      : model_(model), case_(which), engine_(model, {.chunk = which.chunk}) {
    std::mt19937 random(0);
    for (Request& request : batch_) {
      request = {.prompt = std::vector<Token>(timed_prompt()), .max_tokens = max_tokens()};
      for (Token& token : request.prompt) token = static_cast<Token>(random() % config().vocabulary);
    }
  }

  void check() {
    std::vector<Request> batch = batch_;
    for (Request& request : batch) {
      request.prompt.resize(checked_prompt());
      request.record_experts = config().mixture.experts > 0;
    }
    Engine engine(model_, {.reuse_prefixes = false});
    const std::vector<Completion> together = engine.complete(batch);
    std::ranges::for_each(together, require_finite);
    if (engine.complete({batch.back()}).at(0).logits_sha256 != together.back().logits_sha256) {
      throw Error("a request's logits differ between a batch and alone");
    }
    if (config().mixture.experts == 0) return;
    if (const double spread = mean_spread(together); spread < kLeastSpread) {
      throw Error(fmt::format("its routes use {:.0f}% of the experts that uniform ones would", 100 * spread));
    }
  }

  Timing time() {
    if (!decodes()) {
      step();
      return time_each(kTimedPrefills, [this] { step(); });
    }
    for (std::int64_t i = 0; i < case_.streams; ++i) engine_.submit(batch_[i]);
    while (std::ssize(engine_.step()) < case_.streams) {
      if (engine_.idle()) throw Error("its requests never decoded together");
    }
    time_each(kWarmSteps, [this] { step(); });
    const std::int64_t replays = engine_.stats().graph_replays;
    const Timing timing = time_each(kTimedSteps, [this] { step(); });
    if (model_.info().device.is_cuda() && engine_.stats().graph_replays - replays < kTimedSteps) {
      throw Error("some of its steps did not replay a graph");
    }
    return timing;
  }

  // What is timed. Decoding needs the requests that time() submits.
  void step() {
    if (!decodes()) {
      Token& first = batch_.front().prompt.front();
      first = static_cast<Token>((first + 1) % config().vocabulary);  // So that no prefix is reused.
      require_finite(engine_.complete({batch_.front()}).at(0));
    } else if (std::ssize(engine_.step()) != case_.streams) {
      throw Error("a step left out some of its requests");
    }
  }

  // Only steps that replay no graph are counted. A decoding step's does not depend on the context.
  [[nodiscard]] Traffic traffic(const Ranks& ranks) const {
    std::vector<Request> batch(batch_.begin(), batch_.begin() + case_.streams);
    for (Request& request : batch) {
      request.max_tokens = 1;
      if (decodes()) request.prompt.resize(1);
    }
    Engine engine(model_, {.chunk = case_.chunk, .graphs = false});
    const Traffic before = ranks.traffic();
    engine.complete(batch);
    return {ranks.traffic().collectives - before.collectives,
            ranks.traffic().received_bytes - before.received_bytes};
  }

  [[nodiscard]] EngineStats stats() const { return engine_.stats(); }

 private:
  [[nodiscard]] const ModelShape& config() const { return case_.model.config; }
  [[nodiscard]] bool decodes() const { return case_.phase == ModelCase::Phase::decode; }

  // The first request decodes while the others are prefilled, and outlasts the profiled steps.
  [[nodiscard]] std::int64_t max_tokens() const {
    if (!decodes()) return 1;
    const std::int64_t waiting =
        case_.streams > 1 ? 1 + ceil_div(case_.streams * case_.context, kLeastChunk) : 0;
    return waiting + kWarmSteps + kTimedSteps + kProfiledRuns + 4;
  }

  // A request that would pass the context limit starts early enough to end at its last position.
  [[nodiscard]] std::int64_t timed_prompt() const {
    return std::min(case_.context, config().rope.positions + 1 - max_tokens());
  }
  [[nodiscard]] std::int64_t checked_prompt() const {
    return std::min(timed_prompt(), kLongestCheckedPrompt);
  }

  // Over the batch's decoding steps, or else over windows of one prompt.
  [[nodiscard]] double mean_spread(const std::vector<Completion>& completions) const {
    const std::int64_t width = config().sparse_layers() * config().mixture.experts_per_token;
    const bool across = case_.streams > 1;
    const std::int64_t size = across ? case_.streams : std::min(kRouteWindow, checked_prompt());
    const std::int64_t groups = across ? max_tokens() - 1 : checked_prompt() / size;
    double sum = 0;
    for (std::int64_t group = 0; group < groups; ++group) {
      std::vector<std::span<const std::int32_t>> tokens;
      for (std::int64_t i = 0; i < size; ++i) {
        const std::int64_t position = across ? checked_prompt() + group : group * size + i;
        tokens.push_back(std::span(completions[across ? i : 0].experts).subspan(position * width, width));
      }
      sum += route_spread(config(), tokens);
    }
    return sum / static_cast<double>(groups);
  }

  const Model& model_;
  const ModelCase& case_;
  std::vector<Request> batch_ = std::vector<Request>(std::max<std::int64_t>(case_.streams, 2));
  Engine engine_;
};

}  // namespace

double route_spread(const ModelShape& config, const std::vector<std::span<const std::int32_t>>& tokens) {
  const auto experts = static_cast<double>(config.mixture.experts);
  const std::int64_t routes = config.mixture.experts_per_token;
  const std::int64_t layers = config.sparse_layers();
  std::vector<bool> used(layers * config.mixture.experts);
  for (const std::span<const std::int32_t> ids : tokens) {
    for (std::int64_t i = 0; i < std::ssize(ids); ++i)
      used.at(i / routes * config.mixture.experts + ids[i]) = true;
  }
  const double uniform = experts * (1 - std::pow(1 - static_cast<double>(routes) / experts, tokens.size()));
  return static_cast<double>(std::count(used.begin(), used.end(), true)) / static_cast<double>(layers) /
         uniform;
}

const Model& ModelBench::model_for(const RandomModel& wanted) {
  if (model_ && model_name_ == wanted.name) return *model_;
  model_.reset();
  const RandomCheckpoint& checkpoint = checkpoint_.emplace(wanted.config, wanted.format, 0, options_.device);
  model_name_ = wanted.name;
  options_.cache = wanted.cache;
  weight_bytes_ = !options_.ranks ? checkpoint.device_bytes()
                                  : weight_bytes(read_model_config(wanted.config.config()),
                                                 stored_in(checkpoint.tensors()), {.cache = wanted.cache},
                                                 options_.ranks->ranks().size());
  return model_.emplace(model_of(wanted.config, checkpoint.tensors(), options_));
}

Measurement ModelBench::measure(const Case& which) {
  Measurement result{.family = which.family, .name = which.name, .variant = kModelVariant};
  ModelFigures& figures =
      result.model.emplace(ModelFigures{.tokens = which.model->tokens(), .limit_us = which.model->limit_us});
  try {
    Trial trial(model_for(which.model->model), *which.model);
    trial.check();
    result.timing = trial.time();
    const EngineStats stats = trial.stats();
    const std::size_t counted = weight_bytes_ + stats.cache_bytes;
    figures.working_bytes = stats.working_bytes;
    figures.other_device_bytes = std::max(used_device_bytes(options_.device), counted) - counted;
    figures.peak_host_bytes = peak_host_bytes();
    if (profile_) figures.kernels = profile_kernels([&] { trial.step(); });
    if (options_.ranks) {
      const Traffic traffic = trial.traffic(options_.ranks->ranks());
      figures.collectives = traffic.collectives;
      figures.received_bytes = traffic.received_bytes;
    }
  } catch (const Error& error) {
    // A check fails on all ranks. After any other failure they would be out of step.
    if (options_.ranks && dynamic_cast<const DeviceError*>(&error) != nullptr)
      options_.ranks->ranks().fail(error.what());
    result.timing.reset();
    result.failure = error.what();
  }
  return result;
}

}  // namespace samebits::bench
