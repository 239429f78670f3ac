// A GEMM op's list of GPU variants, built from its schedules.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <limits>
#include <string>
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
  void add(Schedule schedule, bool (*supports)(const Op&) = nullptr) {
    schedules_.push_back(std::move(schedule));
    supports_.push_back(supports);
  }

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

  // `All` returns the op's schedules, which live as long as the program.
  template <const Schedules& (*All)()>
  static std::vector<Variant<Op>> variants() {
    const auto launch = [](const Op& op, const Launch& how) {
      std::ranges::find(All().schedules_, how.variant, &Schedule::name)
          ->launch(realign(problem_of(op), how), how);
    };
    const auto workspace_bytes = [](const Op& op) { return realignment_bytes(problem_of(op)); };
    std::vector<Variant<Op>> list;
    list.reserve(All().schedules_.size());
    for (std::size_t i = 0; i < All().schedules_.size(); ++i) {
      const Schedule& schedule = All().schedules_[i];
      list.push_back({schedule.name, launch, All().supports_[i], workspace_bytes, schedule.sets});
    }
    return list;
  }

  [[nodiscard]] std::string_view best_estimated(const Op& op) const {
    const Problem problem = problem_of(op);
    if (is_portable(op.out.device))
      return grouped::schedule_for({problem.a.rows, problem.b.rows}, op.out.device);
    std::size_t best = 0;
    double least_us = std::numeric_limits<double>::infinity();
    for (std::size_t i = 0; i < schedules_.size() && op.out.elements() > 0; ++i) {
      if (schedules_[i].sets != Sets::hopper || (supports_[i] != nullptr && !supports_[i](op))) continue;
      const double us = schedules_[i].estimate_us(problem, gpu_info(op.out.device.index).sm_count);
      if (us < least_us) best = i;
      least_us = std::min(least_us, us);
    }
    return schedules_[best].name;
  }

 private:
  std::vector<Schedule> schedules_;
  std::vector<bool (*)(const Op&)> supports_;
};

}  // namespace samebits::gemm
