#include <CLI/CLI.hpp>

#include <iostream>
#include <optional>

#include "bench/commands.hpp"
#include "bench/gpu/data.hpp"
#include "bench/model_cases.hpp"
#include "bench/profile.hpp"
#include "bench/ranks.hpp"
#include "core/gpu.hpp"
#include "core/has_cuda.hpp"
#include "core/portable.hpp"
#include "core/refuse.hpp"
#include "samebits/hardware.hpp"
#include "samebits/tuning.hpp"

namespace samebits::bench {
namespace {

constexpr int kRefused = 2;

struct ModelOptions {
  bool large = false;
  int ranks = 1;
  bool alone = false;
  std::string nccl_library = "libnccl.so.2";
};

std::vector<Case> cases_for(const Options& options, const ModelOptions& models) {
  std::vector<Case> cases;
  if (!options.profile && !models.large && models.ranks == 1) cases = benchmarked_cases();
  for (const Case& one : models.large ? large_model_cases() : model_cases())
    cases.push_back(models.ranks > 1 ? on_ranks(one, models.ranks, models.alone) : one);
  return cases;
}

int run_on_gpu(const Options& options, const ModelOptions& models, bool sweep, bool list, bool segments) {
  const std::vector<Case> cases = sweep ? swept_cases() : cases_for(options, models);
  // Mistakes in the arguments are named even without a GPU.
  const std::vector<Case> chosen = matching(cases, options.filter);
  if (sweep && !list) {
    if (options.table.empty()) refuse("--sweep needs --table FILE, to write its winners to");
    if (options.out == options.table) refuse("--out and --table must be different files");
    unload_tuning_table();  // The sweep forces every variant, and the environment may name the file it will
                            // make.
  } else if (!options.table.empty()) {
    load_tuning_table(options.table);
  }
  tuning_table_card();
  std::optional<ForkedRanks> forked;
  std::shared_ptr<Lockstep> ranks;
  if (models.ranks > 1 && !list) {
    ranks = models.alone
                ? stand_in(models.ranks, Device::cuda())
                : forked.emplace(models.ranks, models.nccl_library, chosen, options.profile).lockstep();
  }
  require_usable(Device::cuda());
  if (options.profile) require_profiler();
  if constexpr (kHasCuda) {
    constexpr std::int64_t kChunkBytes = 1 << 30;
    Pools pools(Device::cuda(), random_on_gpu, kChunkBytes);
    if (list) return run_list(options, cases, pools, std::cout);
    const std::unique_ptr<Timer> timer = make_gpu_timer();
    const Machine machine{gpu_info(0).name, pools, *timer, Device::cuda(), ranks};
    if (segments) return run_segments(options, machine, std::cout);
    return (sweep ? run_sweep : run_benchmark)(options, cases, machine, std::cout);
  }
  return kRefused;
}

int run_program(int argc, char** argv) {
  Options options;
  ModelOptions models;
  bool sweep = false;
  bool list = false;
  bool segments = false;
  bool portable = false;
  CLI::App app(
      "Times the kernels and whole models on the first GPU, against cuBLASLt and the peers' recorded times.",
      "samebits bench");
  app.add_option("FILTER", options.filter, "A regular expression, to find in the names of cases or families");
  app.add_flag("--json", options.json, "Print one JSON object");
  auto* out = app.add_option("--out", options.out, "Update the rows of the cases that ran in this CSV file")
                  ->type_name("FILE");
  auto* variant =
      app.add_option("--variant", options.variant, "Force this variant, on the cases that can take it")
          ->type_name("NAME");
  app.add_flag("--list", list, "Time nothing, and say which variant each case takes")->excludes(out);
  app.add_flag("--sweep", sweep, "Time every variant, on many more cases")->excludes(variant);
  app.add_option("--table", options.table, "The tuning table to dispatch by, or for --sweep to update")
      ->type_name("FILE");
  app.add_flag("--segments", segments, "Time EXL3 and the 16-bit GEMM with K cut into 1 to 16 segments")
      ->excludes("FILTER", "--json", "--variant", "--list", "--sweep", "--table");
  app.add_flag("--profile", options.profile, "Run whole models only, and give each step's time by kernel")
      ->excludes("--variant", "--list", "--sweep", "--segments");
  app.add_flag("--large", models.large, "Run the whole models that are too large for one H100")
      ->excludes("--variant", "--sweep", "--segments");
  app.add_option("--ranks", models.ranks, "Run whole models only, each divided among this many GPUs")
      ->type_name("N")
      ->check(CLI::Range(2, 64))
      ->excludes("--variant", "--sweep", "--segments");
  app.add_flag("--alone", models.alone, "Time rank 0's share on one GPU, with zeros from the other ranks")
      ->needs("--ranks");
  app.add_option("--nccl", models.nccl_library, "NCCL's shared library, for --ranks")
      ->type_name("FILE")
      ->take_last();
  app.add_flag("--portable", portable, "On a Hopper GPU, take the kernels that other GPUs run");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }
  if (portable) force_portable_kernels(true);
  return run_on_gpu(options, models, sweep, list, segments);
}

}  // namespace
}  // namespace samebits::bench

int main(int argc, char** argv) {
  try {
    return samebits::bench::run_program(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "samebits: " << error.what() << '\n';
    return samebits::bench::kRefused;
  }
}
