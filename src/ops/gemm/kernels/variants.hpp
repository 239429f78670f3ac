// A GEMM op's list of GPU variants, built from its schedules.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <initializer_list>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "core/kernel_set.hpp"
#include "core/variant.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"
#include "ops/gemm/kernels/tile_schedule.hpp"
#include "ops/gemm/problem.hpp"

namespace samebits::gemm {

struct Schedule {
  std::string name;
  std::function<void(const Problem&, const Launch&)> launch;
  std::function<double(const Problem&, int sms)> estimate_us;  // Only Hopper's have one.
  Sets sets = Sets::hopper;
  bool (*fits)(const Problem&) = nullptr;  // Null: every problem.
};

// The ways to run one compiled tile: alone, with half a ring, or in a cluster of rows by columns.
struct TileUse {
  TileCluster cluster;
  bool half_ring = false;
};
inline constexpr TileUse kAlone{};
inline constexpr TileUse kHalf{.half_ring = true};
inline constexpr TileUse k1x2{{1, 2}};
inline constexpr TileUse k2x1{{2, 1}};
inline constexpr TileUse k2x2{{2, 2}};
inline constexpr TileUse k1x4{{1, 4}};
inline constexpr TileUse k4x1{{4, 1}};

template <class Op>
class Schedules {
 public:
  void add(Schedule schedule) { schedules_.push_back(std::move(schedule)); }

  void add_tile(const TileShape& shape, TileLauncher launcher, std::initializer_list<TileUse> uses) {
    for (const TileUse& use : uses) {
      const TileSchedule tiles{shape, use.cluster, use.half_ring};
      add({name_of(tiles),
           [=](const Problem& problem, const Launch& launch) { launcher(problem, tiles, launch); },
           [=](const Problem& problem, int sms) { return estimate_us(problem, tiles, sms); }});
    }
  }

  // The portable kernel is that of the grouped GEMMs.
  void add_portable() {
    for (const grouped::Schedule& schedule : grouped::kSchedules) {
      if (schedule.sets != Sets::portable) continue;
      const auto run = [&schedule](const Problem& problem, const Launch& launch) {
        grouped::launch_one_group(problem, schedule, launch);
      };
      add({.name = std::string(schedule.name), .launch = run, .sets = Sets::portable});
    }
  }

  // `All` returns the op's schedules, which live as long as the program. `Caller` is the op, or its adding
  // form.
  template <const Schedules& (*All)(), class Caller = Op>
  static std::vector<Variant<Caller>> variants() {
    constexpr std::size_t kMaxSchedules = 64;
    const auto launch = [](const Caller& op, const Launch& how) {
      std::ranges::find(All().schedules_, how.variant, &Schedule::name)
          ->launch(realign(problem_in(op), how), how);
    };
    const auto workspace_bytes = [](const Caller& op) { return realignment_bytes(problem_in(op)); };
    const auto fit_checks = []<std::size_t... Index>(std::index_sequence<Index...>) {
      return std::array{+[](const Caller& op) { return All().schedules_[Index].fits(problem_in(op)); }...};
    }
    (std::make_index_sequence<kMaxSchedules>());
    std::vector<Variant<Caller>> list;
    list.reserve(All().schedules_.size());
    for (const Schedule& schedule : All().schedules_)
      list.push_back({schedule.name, launch, schedule.fits != nullptr ? fit_checks.at(list.size()) : nullptr,
                      workspace_bytes, schedule.sets});
    return list;
  }

  [[nodiscard]] std::string_view best_estimated(const Op& op) const {
    const Problem problem = problem_of(op);
    if (is_portable(op.out.device))
      return grouped::schedule_for({problem.a.rows, problem.b.rows}, op.out.device);
    std::size_t best = 0;
    double least_us = std::numeric_limits<double>::infinity();
    for (std::size_t i = 0; i < schedules_.size() && op.out.elements() > 0; ++i) {
      if (schedules_[i].sets != Sets::hopper ||
          (schedules_[i].fits != nullptr && !schedules_[i].fits(problem)))
        continue;
      const double us = schedules_[i].estimate_us(problem, gpu_info(op.out.device.index).sm_count);
      if (us < least_us) best = i;
      least_us = std::min(least_us, us);
    }
    return schedules_[best].name;
  }

 private:
  static Problem problem_in(const Op& op) { return problem_of(op); }
  template <class Adding>
  static Problem problem_in(const Adding& op) {
    Problem problem = problem_of(op.gemm);
    problem.out.adds = true;
    return problem;
  }

  std::vector<Schedule> schedules_;
};

}  // namespace samebits::gemm
