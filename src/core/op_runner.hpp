#pragma once

#include <string_view>

#include "samebits/op.hpp"

namespace samebits {

// Takes ops in order, and decides how each is launched. Code that is written in ops needs to know no more.
class OpRunner {
 public:
  virtual ~OpRunner() = default;

  template <class Op>
  void operator()(const Op& op) {
    execute(
        {Op::kName, &op,
         [](const void* any, const Launch& launch) { return plan(*static_cast<const Op*>(any), launch); },
         [](const void* any, const Launch& launch) { return run(*static_cast<const Op*>(any), launch); }});
  }

 protected:
  struct AnyOp {
    std::string_view name;
    const void* op;
    Plan (*plan)(const void* op, const Launch& launch);
    Plan (*run)(const void* op, const Launch& launch);
  };

 private:
  virtual void execute(const AnyOp& any) = 0;
};

}  // namespace samebits
