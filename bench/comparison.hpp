// Measurements against the peers' recorded times, and against the control.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bench/csv.hpp"
#include "bench/measure.hpp"

namespace samebits::bench {

inline constexpr std::string_view kPeersCard = "NVIDIA H100 80GB HBM3";

// bench/peers.csv, as it was when the program was built.
const CaseTable& recorded_peers();

struct Peer {
  std::string name;  // With its version.
  double us = 0;
  std::optional<double> control_us;  // cuBLASLt's time in the run that timed the peer.
};

std::optional<Peer> peer_of(const CaseTable& peers, const std::string& name);

// Whether the control is over 5% off its recorded time, which casts doubt on the peer's too.
bool control_is_off(const CaseTable& peers, const Measurement& measurement);

// Of another's time over ours.
struct Ratios {
  int cases = 0;
  double geometric_mean = 1;
  double worst = 0;
  std::string worst_case;

  void add(double ratio, const std::string& name);
};

struct FamilySummary {
  std::string family;
  std::vector<std::string> peers;
  Ratios against_peer;
  Ratios against_control;
  Ratios control_drift;  // Its recorded time over its time now.
  int controls_off = 0;
};

// Leaves out the cases that were not timed.
std::vector<FamilySummary> summarize(const CaseTable& peers, std::span<const Measurement> measurements);

}  // namespace samebits::bench
