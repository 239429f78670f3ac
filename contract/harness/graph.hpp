// Streams and graphs. Only a build with CUDA defines these.
#pragma once

#include <functional>
#include <memory>

#include "samebits/device.hpp"

namespace samebits::contract {

// On the current GPU. It does not wait for the default stream, so work that strays there is a race.
std::shared_ptr<CUstream_st> make_stream();

// Captures what `body` queues on `stream`, and returns a function that queues a replay.
std::function<void()> capture_graph(Stream stream, const std::function<void()>& body);

}  // namespace samebits::contract
