// The resource gate: what ptxas gave each kernel, against the record and against its launches.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "core/dry_run.hpp"
#include "harness/records.hpp"
#include "harness/report.hpp"

namespace samebits::contract {

struct KernelResources {
  int registers = 0;
  int shared_bytes = 0;  // Static.
  int stack_bytes = 0;
  int spill_store_bytes = 0;
  int spill_load_bytes = 0;
  bool serialises_wgmma = false;
};

// By kernel name, such as "split_gemm<8>" with its namespace inside samebits.
using CompiledKernels = std::map<std::string, KernelResources>;
CompiledKernels parse_ptxas_report(std::string_view report);
Section as_section(const CompiledKernels& kernels);

// Why a Hopper GPU would refuse the launch; empty if it would not.
std::string launch_problem(const KernelResources& kernel, const KernelLaunch& launch);

class ResourceGate {
 public:
  // `recorded` is null for a toolchain that has no record.
  ResourceGate(CompiledKernels compiled, const Section* recorded)
      : compiled_(std::move(compiled)), recorded_(recorded) {}

  // Checks what every variant would launch for the case.
  void check_launches(const std::string& label, const Case& shape, Report& report);
  // Checks the kernels that were launched. After a complete run, those must be all of them.
  void check_kernels(bool complete, Report& report) const;
  void run_controls(Report& report) const;

 private:
  void check_launch(const std::string& subject, const KernelLaunch& launch, Report& report);

  CompiledKernels compiled_;
  const Section* recorded_;
  std::map<const char*, std::string> names_;  // By tag.
  std::map<std::string, KernelLaunch> launched_;
};

}  // namespace samebits::contract
