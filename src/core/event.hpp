#pragma once

#include <memory>

#include "samebits/device.hpp"

struct CUevent_st;

namespace samebits {

// A point in a stream. On the CPU, and before it is first recorded, it has always been reached.
class Event {
 public:
  explicit Event(Device device);

  void record(Stream stream);
  // What is queued on `stream` from now on waits for it.
  void hold_back(Stream stream) const;
  // From any thread.
  void wait() const;

 private:
  [[maybe_unused]] Device device_;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace samebits
