#include "families/families.hpp"

#include "core/refuse.hpp"
#include "ops/all_ops.hpp"

namespace samebits::contract {

// So an op without a registration does not link.
#define SAMEBITS_DECLARE(Op, name, ...) Spec name##_spec();
SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_DECLARE)
SAMEBITS_FOR_EACH_INTERNAL_OP(SAMEBITS_DECLARE)

namespace {

struct Registration {
  std::string_view op;
  Spec (*make)();
};

#define SAMEBITS_ENTRY(Op, name, ...) {#name, name##_spec},
constexpr Registration kRegistrations[] = {SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_ENTRY)
                                               SAMEBITS_FOR_EACH_INTERNAL_OP(SAMEBITS_ENTRY)};

Spec in_version_before(Spec spec) {
  spec.faults.clear();
  spec.baselines.clear();
  spec.is_superseded = true;
  --spec.since;
  if (!spec.earlier_cases.empty()) spec.cases = spec.earlier_cases;
  for (Case& shape : spec.cases) {
    shape.bind = [bind = shape.bind, version = spec.since](const Views& views) {
      Call call = bind(views);
      call.set_numerics(version);
      return call;
    };
  }
  return spec;
}

}  // namespace

std::vector<Spec> all_specs() {
  std::vector<Spec> specs;
  for (const Registration& registration : kRegistrations) {
    specs.push_back(registration.make());
    if (specs.back().had_earlier_order) specs.push_back(in_version_before(specs.back()));
  }
  return specs;
}

Spec spec_named(std::string_view op) {
  for (const Registration& registration : kRegistrations) {
    if (registration.op == op) return registration.make();
  }
  refuse("there is no op {}", op);
}

}  // namespace samebits::contract
