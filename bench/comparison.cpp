#include "bench/comparison.hpp"

#include <fmt/core.h>

#include <cmath>

namespace samebits {

extern const std::string_view kBenchPeers;  // The build makes it from peers.csv.

namespace bench {

const CaseTable& recorded_peers() {
  static const CaseTable peers = CaseTable::parse(kBenchPeers, "peers.csv");
  return peers;
}

std::optional<Peer> peer_of(const CaseTable& peers, const std::string& name) {
  const auto cell = [&](std::string_view column) { return std::string(peers.cell(name, column)); };
  if (cell("peer_us").empty()) return std::nullopt;
  Peer peer{fmt::format("{} {}", cell("peer"), cell("version")), std::stod(cell("peer_us"))};
  if (!cell("cublaslt_us").empty()) peer.control_us = std::stod(cell("cublaslt_us"));
  return peer;
}

bool control_is_off(const CaseTable& peers, const Measurement& measurement) {
  constexpr double kTolerance = 0.05;
  const std::optional<Peer> peer = peer_of(peers, measurement.name);
  return peer && peer->control_us && measurement.control_us &&
         std::abs(*measurement.control_us / *peer->control_us - 1) > kTolerance;
}

void Ratios::add(double ratio, const std::string& name) {
  if (cases == 0 || ratio < worst) {
    worst = ratio;
    worst_case = name;
  }
  ++cases;
  geometric_mean *= std::pow(ratio / geometric_mean, 1.0 / cases);
}

std::vector<FamilySummary> summarize(const CaseTable& peers, std::span<const Measurement> measurements) {
  std::vector<FamilySummary> families;
  for (const Measurement& one : measurements) {
    if (!one.timing) continue;
    auto family = std::ranges::find(families, one.family, &FamilySummary::family);
    if (family == families.end()) family = families.insert(family, {one.family});
    if (one.control_us) family->against_control.add(*one.control_us / one.timing->us, one.name);
    const std::optional<Peer> peer = peer_of(peers, one.name);
    if (!peer) continue;
    family->against_peer.add(peer->us / one.timing->us, one.name);
    if (std::ranges::count(family->peers, peer->name) == 0) family->peers.push_back(peer->name);
    if (one.control_us && peer->control_us)
      family->control_drift.add(*peer->control_us / *one.control_us, one.name);
    if (control_is_off(peers, one)) ++family->controls_off;
  }
  return families;
}

}  // namespace bench
}  // namespace samebits
