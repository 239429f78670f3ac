#include "core/parallel.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <exception>
#include <mutex>

#include "core/float_environment.hpp"
#include "core/portable.hpp"

namespace samebits {
namespace {

// GCC's OpenMP would leave a forked child waiting for threads that it does not have. So the forking thread
// gives up its own first, and each process starts new ones when it needs them.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

// Enough pieces to even out threads that run at different speeds.
constexpr std::int64_t kPiecesPerThread = 4;

}  // namespace

void parallel_for(std::int64_t count, std::int64_t grain,
                  const std::function<void(std::int64_t first, std::int64_t end)>& body) {
  if (count <= 0) return;
  const std::int64_t length = round_up(ceil_div(count, kPiecesPerThread * thread_count()), grain);
  std::exception_ptr failure;
  std::once_flag has_failed;
#pragma omp parallel if (count > grain)
  {
    const IeeeDefaults ieee;
#pragma omp for schedule(dynamic) nowait
    for (std::int64_t first = 0; first < count; first += length) {
      try {
        body(first, std::min(count, first + length));
      } catch (...) {  // Such as no memory for a twin's buffer. Leaving the region would end the process.
        std::call_once(has_failed, [&] { failure = std::current_exception(); });
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

std::int64_t thread_count() { return omp_get_max_threads(); }

}  // namespace samebits
