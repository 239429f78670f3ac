// Streams and graphs.
#pragma once

#include <functional>
#include <memory>

#include "samebits/device.hpp"

namespace samebits {

// Null on the CPU. It does not wait for the default stream, so work that strays there is a race.
std::shared_ptr<CUstream_st> make_stream(Device device);

// Captures what `body` queues on a GPU's `stream`, and returns a function that queues a replay. On the CPU it
// returns `body`.
std::function<void()> capture_graph(Device device, Stream stream, const std::function<void()>& body);

}  // namespace samebits
