#pragma once

#include <cstdint>
#include <functional>

namespace samebits {

// Calls body(first, end) on pieces of [0, count), each a multiple of `grain` long except the last, on
// OpenMP's threads; a count of one grain or less stays on the caller's. Each piece runs with IEEE defaults
// even if the host program has changed the rounding mode or flushes subnormals, so all of a twin's arithmetic
// goes in here. If pieces throw, the rest still run, and the caller gets the first exception.
void parallel_for(std::int64_t count, std::int64_t grain,
                  const std::function<void(std::int64_t first, std::int64_t end)>& body);

// How many threads that has.
std::int64_t thread_count();

}  // namespace samebits
