#include "bench/ranks.hpp"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "bench/model_bench.hpp"
#include "core/gpu.hpp"
#include "engine/lockstep.hpp"
#include "samebits/error.hpp"

namespace samebits::bench {
namespace {

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

void close_both(const Link& link) {
  close(link.data);
  close(link.pulse);
}

}  // namespace

std::array<Link, 2> linked_ends() {
  std::array<int, 2> data{};
  std::array<int, 2> pulse{};
  for (int* pair : {data.data(), pulse.data()})
    checked(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), "socketpair");
  return {{{data[0], pulse[0]}, {data[1], pulse[1]}}};
}

std::shared_ptr<Lockstep> stand_in(int ranks, Device device) {
  return std::make_shared<Lockstep>(Membership{.size = ranks, .device = device, .is_led = false},
                                    std::vector<Link>());
}

void keep_up(const std::shared_ptr<Lockstep>& ranks, const std::vector<Case>& cases, bool profile) try {
  const Device device = ranks->ranks().membership().device;
  const CurrentDevice current(device);
  ModelBench models(device, profile, PlantedFault::none, ranks);
  for (const Case& one : cases) models.measure(one);
  static_cast<void>(ranks->ranks().of_first(0));  // If it left first, rank 0 would take it for dead.
} catch (const DeviceError&) {                    // NOLINT(bugprone-empty-catch): the ranks have ended.
}

ForkedRanks::ForkedRanks(int size, const std::string& nccl_library, const std::vector<Case>& cases,
                         bool profile) {
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  const char* sharing = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  const bool shares_gpus = sharing != nullptr && std::string_view(sharing) == "1";
  const auto take_place = [&](int rank, std::vector<Link> links) {
    return std::make_shared<Lockstep>(
        Membership{.rank = rank,
                   .size = size,
                   .device = Device::cuda(shares_gpus ? rank % std::max(gpu_count(), 1) : rank),
                   .nccl_library = nccl_library,
                   .is_led = false},
        std::move(links));
  };
  std::vector<Link> links;
  for (int rank = 1; rank < size; ++rank) {
    const auto [ours, theirs] = linked_ends();
    links.push_back(ours);
    if (const pid_t process = checked(fork(), "fork"); process > 0) {
      processes_.push_back(process);
      close_both(theirs);
      continue;
    }
    for (const Link& link : links) close_both(link);
    try {
      keep_up(take_place(rank, {theirs}), cases, profile);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): rank 0 reports it.
    }
    _exit(0);
  }
  lockstep_ = take_place(0, std::move(links));
}

// One that hangs would not end by itself.
ForkedRanks::Processes::~Processes() {
  for (const pid_t process : *this) kill(process, SIGKILL);
  for (const pid_t process : *this) waitpid(process, nullptr, 0);
}

}  // namespace samebits::bench
