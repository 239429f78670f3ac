// What the program does. Each command writes its results to `out` and returns the exit status: 1 after a
// failed check.
#pragma once

#include <filesystem>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "bench/cases.hpp"
#include "bench/pools.hpp"
#include "bench/timer.hpp"
#include "samebits/model.hpp"

namespace samebits::bench {

struct Options {
  std::string filter;
  std::string variant;
  std::filesystem::path out;
  std::filesystem::path table;
  bool json = false;
  bool profile = false;
};

struct Machine {
  std::string card;
  Pools& pools;
  Timer& timer;
  // These two are for whole models.
  Device device;
  std::shared_ptr<Lockstep> ranks;
};

int run_list(const Options& options, const std::vector<Case>& cases, Pools& pools, std::ostream& out);
int run_benchmark(const Options& options, const std::vector<Case>& cases, const Machine& machine,
                  std::ostream& out);
int run_sweep(const Options& options, const std::vector<Case>& cases, const Machine& machine,
              std::ostream& out);
// Only in a CUDA build.
int run_segments(const Options& options, const Machine& machine, std::ostream& out);

}  // namespace samebits::bench
