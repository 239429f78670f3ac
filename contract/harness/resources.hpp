// The resource gate: what ptxas gave each kernel, against the record and against its launches.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "core/dry_run.hpp"
#include "harness/records.hpp"
#include "harness/report.hpp"
#include "samebits/hardware.hpp"

namespace samebits::contract {

struct KernelResources {
  int registers = 0;
  int shared_bytes = 0;  // Static.
  int stack_bytes = 0;
  int spill_store_bytes = 0;
  int spill_load_bytes = 0;
  bool serialises_wgmma = false;
};

// From the mangled name of a kernel or of its KernelTag, without the parameters.
std::string kernel_name(const std::string& mangled);

// By kernel name, such as "split_gemm<8>" with its namespace inside samebits.
using CompiledKernels = std::map<std::string, KernelResources>;
// By architecture, such as "sm_86".
std::map<std::string, CompiledKernels> parse_ptxas_report(std::string_view report);
Section as_section(const CompiledKernels& kernels);

// Why a GPU with this kernel set would refuse the launch; empty if it would not.
std::string launch_problem(const KernelResources& kernel, const KernelLaunch& launch, KernelSet set);

// For one architecture.
class ResourceGate {
 public:
  // `recorded` is null for a toolchain that has no record.
  ResourceGate(std::string architecture, CompiledKernels compiled, const Section* recorded)
      : architecture_(std::move(architecture)), compiled_(std::move(compiled)), recorded_(recorded) {}

  [[nodiscard]] bool is_hopper() const { return architecture_ == "sm_90a"; }
  [[nodiscard]] bool has(const std::string& kernel) const { return compiled_.contains(kernel); }
  void check_launch(const std::string& subject, const std::string& kernel, const KernelLaunch& launch,
                    KernelSet set, Report& report) const;
  // Checks the kernels that were launched. After a complete run, those must be all of them.
  void check_kernels(const std::set<std::string>& launched, bool complete, Report& report) const;

 private:
  std::string architecture_;
  CompiledKernels compiled_;
  const Section* recorded_;
};

void run_resource_controls(Report& report);

}  // namespace samebits::contract
