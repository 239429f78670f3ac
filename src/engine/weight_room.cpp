#include "engine/weight_room.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <string>

#include "ops/rowwise/split/op.hpp"
#include "runtime/links.hpp"
#include "samebits/error.hpp"

namespace samebits {
namespace {

constexpr int kMaxRanks = SplitColumns::kMaxParts;

std::string in_units(std::size_t bytes) {
  const auto count = static_cast<double>(bytes);
  return count < 1e9 ? fmt::format("{:.1f} MB", count / 1e6) : fmt::format("{:.1f} GB", count / 1e9);
}

}  // namespace

// The host maps memory for one layer at a time, and never touches it.
std::size_t weight_bytes(const ModelConfig& config, const StoredTensors& checkpoint, Decoder::Options options,
                         int ranks, int rank) {
  const Ranks stand_in({.rank = rank, .size = ranks}, {});
  options.device = Device::cpu();
  options.budget = 0;
  options.on_progress = nullptr;
  options.ranks = &stand_in;
  options.is_dry = true;
  return Decoder(config, checkpoint, options).weight_bytes();
}

void require_room(const ModelConfig& config, const StoredTensors& checkpoint, const Decoder::Options& options,
                  std::size_t free_bytes) {
  std::size_t stored_bytes = 0;
  for (const auto& [name, tensor] : checkpoint) stored_bytes += tensor.bytes();
  if (stored_bytes <= free_bytes) return;
  const int size = options.ranks->size();
  const std::size_t own = weight_bytes(config, checkpoint, options, size, options.ranks->rank());
  if (own <= free_bytes) return;

  // A twentieth, which is 4 GB of an H100, is left for the cache and the activations.
  const auto are_too_few = [&](int ranks) {
    return weight_bytes(config, checkpoint, options, ranks) > free_bytes - free_bytes / 20;
  };
  const auto more = std::views::iota(size + 1, kMaxRanks + 1);
  const auto enough = std::ranges::partition_point(more, are_too_few);
  throw DeviceError(fmt::format(
      "out of memory: {} {}, but {} has {} free. {}",
      size > 1 ? "this rank's weights take" : "the weights take", in_units(own), to_string(options.device),
      in_units(free_bytes),
      enough == more.end() ? "More ranks would not do" : fmt::format("{} ranks would hold them", *enough)));
}

}  // namespace samebits
