// The processes of `bench --ranks`. Each runs the same cases, and rank 0 reports its own times.
#pragma once

#include <sys/types.h>

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "bench/cases.hpp"
#include "runtime/links.hpp"
#include "samebits/model.hpp"

namespace samebits::bench {

// The two ends of new sockets.
std::array<Link, 2> linked_ends();

// Rank 0 of so many, without the others.
std::shared_ptr<Lockstep> stand_in(int ranks, Device device);

// What a rank other than 0 does. It returns when the ranks have ended.
void keep_up(const std::shared_ptr<Lockstep>& ranks, const std::vector<Case>& cases, bool profile);

// Rank r takes GPU r. They end with this object.
class ForkedRanks {
 public:
  // It must come before the first use of CUDA or of threads.
  ForkedRanks(int size, const std::string& nccl_library, const std::vector<Case>& cases, bool profile);

  [[nodiscard]] const std::shared_ptr<Lockstep>& lockstep() const { return lockstep_; }

 private:
  struct Processes : std::vector<pid_t> {
    ~Processes();
  };

  Processes processes_;
  std::shared_ptr<Lockstep> lockstep_;
};

}  // namespace samebits::bench
