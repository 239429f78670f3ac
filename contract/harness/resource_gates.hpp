// Dry-runs every variant of both kernel sets, and holds its launches to each architecture of this build.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "harness/resources.hpp"

namespace samebits::contract {

// What a record of this build holds, by "architecture, toolchain".
Record built_resources();

class ResourceGates {
 public:
  // `recorded` must outlive this.
  explicit ResourceGates(const Record& recorded);

  void check_launches(const std::string& label, const Case& shape, Report& report);
  // After a complete run, every kernel must have been launched.
  void check_kernels(bool complete, Report& report) const;
  void run_controls(Report& report) const;

 private:
  void dry_run(const GpuInfo& gpu, const std::string& label, const Case& shape, Report& report);
  void check_launch(const std::string& subject, const KernelLaunch& launch, KernelSet set, Report& report);

  std::vector<ResourceGate> gates_;
  std::map<const char*, std::string> names_;  // By tag.
  std::set<std::string> launched_;
  bool saw_hopper_set_ = false;  // Not if the portable one is forced.
};

}  // namespace samebits::contract
