// samebits-contract, which `samebits contract` runs.
#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdio>

#include "core/has_cuda.hpp"
#include "core/kernel_set.hpp"
#include "core/refuse.hpp"
#include "families/families.hpp"
#include "harness/contract.hpp"
#include "harness/resource_gates.hpp"

namespace samebits::contract {
namespace {

constexpr int kFailed = 1;
constexpr int kRefused = 2;

struct Arguments {
  std::string filter;
  std::string device = "auto";
  bool json = false;
  bool small = false;
  bool portable = false;
  bool list = false;
  bool verbose = false;
  std::string hashes_path;
  std::string resources_path;
};

Device choose_device(const std::string& name) {
  if (name == "cpu") return Device::cpu();
  Device device = Device::cuda();
  if (name == "auto") {
    const std::string reason = why_unusable(device);
    if (reason.empty()) return device;
    fmt::print(stderr, "Checking the CPU twins alone: {}.\n", reason);
    return Device::cpu();
  }
  if (name != "cuda") {
    constexpr std::string_view kPrefix = "cuda:";
    const char* end = name.data() + name.size();
    const auto parsed =
        std::from_chars(name.data() + std::min(name.size(), kPrefix.size()), end, device.index);
    if (!name.starts_with(kPrefix) || parsed.ec != std::errc{} || parsed.ptr != end) {
      refuse("--device must be auto, cpu, cuda or cuda:N, not '{}'", name);
    }
  }
  require_usable(device);
  return device;
}

void list_cases(const Arguments& arguments) {
  const Options options{.filter = arguments.filter, .small = arguments.small};
  for (const std::string& label : chosen_cases(all_specs(), options)) fmt::print("{}\n", label);
}

void record_resources(const std::string& path) {
  if (!kHasCuda) refuse("--record-resources needs a build with CUDA");
  Record record = parse_record(embedded::kResources);
  for (const auto& [toolchain, kernels] : built_resources()) {
    record[toolchain] = kernels;
    fmt::print(stderr, "{} kernels for {}\n", kernels.size(), toolchain);
  }
  write_record(record, path);
  fmt::print(stderr, "Recorded in {}.\n", path);
}

// Failures are shown as they come, in case a kernel hangs later.
auto progress(bool every_case) {
  return [every_case, shown = std::size_t{0}, op = std::string()](const std::string& label,
                                                                  const Report& report) mutable {
    constexpr std::size_t kMaxAtOnce = 2;
    for (std::size_t i = shown; i < std::min(report.failures.size(), shown + kMaxAtOnce); ++i) {
      fmt::print(stderr, "failed: {}\n", to_string(report.failures[i]));
    }
    shown = report.failures.size();
    const std::string before = std::exchange(op, label.substr(0, label.find('/')));
    if (every_case || op != before) fmt::print(stderr, "Checking {}\n", every_case ? label : op);
  };
}

// Calls visit(label, section, key) with each case's place in the record of hashes.
template <class Visit>
void for_each_place(const std::vector<Spec>& specs, Record& record, const Visit& visit) {
  for (const Spec& spec : specs) {
    Section& section = record[fmt::format("numerics version {}", spec.since)];
    for (const Case& shape : spec.cases)
      visit(fmt::format("{}/{}", spec.title(), shape.name), section,
            fmt::format("{}/{}", spec.op, shape.name));
  }
}

int check(const Arguments& arguments) {
  const std::vector<Spec> specs = all_specs();
  Record hashes = parse_record(embedded::kHashes);
  Section recorded;
  for_each_place(specs, hashes,
                 [&](const std::string& label, const Section& section, const std::string& key) {
                   if (section.contains(key)) recorded[label] = section.at(key);
                 });
  const bool recording = !arguments.hashes_path.empty();
  const Options options{.device = choose_device(arguments.device),
                        .filter = arguments.filter,
                        .small = arguments.small,
                        .keep_hashes = recording,
                        .hashes = recording ? Section{} : recorded,
                        .resources = parse_record(embedded::kResources),
                        .on_case = progress(arguments.verbose)};
  if (recording) {
    if (!options.device.is_cuda() || is_portable(options.device))
      refuse("--record-hashes needs a GPU with Hopper's kernels");
    require_writable(arguments.hashes_path);
  }
  const Report report = run_contract(specs, options);
  fmt::print("{}", arguments.json ? as_json(report) : as_text(report));

  // A stale record of resources says nothing about the bits.
  const auto is_resources = [](const Failure& failure) { return failure.gate == Gate::resources; };
  if (recording && std::ranges::all_of(report.failures, is_resources)) {
    if (arguments.filter.empty()) hashes.clear();
    for_each_place(specs, hashes, [&](const std::string& label, Section& section, const std::string& key) {
      if (report.hashes.contains(label)) section[key] = report.hashes.at(label);
    });
    write_record(hashes, arguments.hashes_path);
    fmt::print(stderr, "Recorded {} hashes in {}.\n", report.hashes.size(), arguments.hashes_path);
  } else if (recording) {
    fmt::print(stderr, "No hashes were recorded, since checks failed.\n");
  }
  return report.passed() ? 0 : kFailed;
}

int run_program(int count, char** words) {
  Arguments arguments;
  CLI::App app("Checks that every kernel keeps the promise. Without a GPU, it checks the CPU twins.",
               "samebits contract");
  app.add_option("FILTER", arguments.filter, "Only the cases whose op/case contains this text");
  app.add_option("--device", arguments.device, "auto, cpu, cuda or cuda:N");
  app.add_flag("--json", arguments.json, "Print the result as one JSON object");
  auto* small =
      app.add_flag("--small", arguments.small, "Only small shapes and few trials, for compute-sanitizer");
  app.add_flag("--portable", arguments.portable, "On a Hopper GPU, check the kernels that other GPUs run");
  auto* list = app.add_flag("--list", arguments.list, "Name the cases, and run nothing");
  app.add_flag("--verbose", arguments.verbose, "Name each case on stderr as it starts");
  auto* hashes = app.add_option("--record-hashes", arguments.hashes_path,
                                "Write the hashes of the GPU's results, if they pass")
                     ->type_name("FILE")
                     ->excludes(small, list);
  app.add_option("--record-resources", arguments.resources_path,
                 "Write this build's resource record, and run nothing")
      ->type_name("FILE")
      ->excludes(hashes, list);
  try {
    app.parse(count, words);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }
  if (arguments.portable) force_portable_kernels(true);
  if (arguments.list) {
    list_cases(arguments);
  } else if (!arguments.resources_path.empty()) {
    record_resources(arguments.resources_path);
  } else {
    return check(arguments);
  }
  return 0;
}

}  // namespace
}  // namespace samebits::contract

int main(int count, char** words) {
  try {
    const int status = samebits::contract::run_program(count, words);
    if (std::fflush(stdout) != 0) throw samebits::Error("cannot write to stdout");
    return status;
  } catch (const std::exception& error) {
    std::fputs("samebits: ", stderr);
    for (const char letter : std::string_view(error.what())) {
      std::fputc(static_cast<unsigned char>(letter) < ' ' ? ' ' : letter, stderr);
    }
    std::fputc('\n', stderr);
    return samebits::contract::kRefused;
  }
}
