#pragma once

#include <stdexcept>

namespace samebits {

// The base of everything that the library throws. what() is one line that names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An argument, file or option was refused. Nothing was launched or written.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

// The GPU is missing, unsupported or out of memory, or its driver reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace samebits
