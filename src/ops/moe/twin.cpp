#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/moe/call.hpp"
#include "ops/moe/order.hpp"
#include "ops/rowwise/activation/order.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits::moe {
namespace {

// Copies row i of `rows` to the row of route i in `target`, from `first_column` on.
void scatter(const Tensor& rows, std::span<const int> routes, const Matrix& target,
             std::int64_t first_column = 0) {
  if (target.data == nullptr) return;
  const std::int64_t width = rows.view().shape[1];
  for (std::int64_t i = 0; i < std::ssize(routes); ++i)
    std::copy_n(rows.as<float>() + i * width, width, target.row<float>(routes[i]) + first_column);
}

void run_expert(const Call& call, const TwinExperts& experts, int expert, std::span<const int> routes,
                const Matrix& fc2) {
  const std::int64_t rows = std::ssize(routes);
  const std::int64_t width = experts.intermediate(expert);
  const Tensor x(call.x.dtype, {rows, call.x.columns});
  const Matrix gathered = as_matrix(x);
  for (std::int64_t i = 0; i < rows; ++i)
    std::memcpy(gathered.row(i), call.x.row(call.slots.divide(routes[i])),
                call.x.columns * size_of(call.x.dtype));

  const Tensor gate(DType::f32, {rows, width});
  const Tensor up(DType::f32, {rows, width});
  experts.linear(expert, Projection::gate, x, gate);
  experts.linear(expert, Projection::up, x, up);
  scatter(gate, routes, call.fc1);
  scatter(up, routes, call.fc1, call.fc1.columns / 2);

  parallel_for(rows * width, rows_per_piece(1), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i)
      gate.as<float>()[i] = narrow<float>(activate(call.activation, gate.as<float>()[i], up.as<float>()[i]));
  });
  scatter(gate, routes, call.activated);

  const Tensor down(DType::f32, {rows, call.x.columns});
  experts.linear(expert, Projection::down, gate, down);
  scatter(down, routes, fc2);
}

SAMEBITS_CPU_CLONES void combine(const Call& call, const Matrix& fc2, RowsBy rows_by, int token,
                                 std::span<float> sums) {
  std::ranges::fill(sums, 0.0F);
  for (int slot = 0; slot < call.slots.value; ++slot) {
    const int id = call.expert_of(token, slot);
    if (id < 0) continue;
    const float weight = call.weight_of(token, slot);
    const float* row = fc2.row<float>(rows_by == RowsBy::id ? id : token * call.slots.value + slot);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = std::fma(weight, row[i], sums[i]);
  }
  const float gate = shared_weight(call, shared_gate_of(call, token));
  for (std::int64_t i = 0; i < call.out.columns; ++i) {
    if (call.shared.data != nullptr)
      sums[i] = std::fma(gate, load_float(call.shared.row(token), call.shared.dtype, i), sums[i]);
    store_float(call.out.row(token), call.out.dtype, i, sums[i]);
  }
}

void run_part(const Call& call, const TwinExperts& experts) {
  for (const Matrix& capture : {call.fc1, call.activated, call.fc2}) {
    if (capture.data != nullptr) std::fill_n(capture.row<float>(0), capture.rows * capture.columns, 0.0F);
  }
  const Tensor own_fc2(DType::f32, {call.fc2.data == nullptr ? call.routes() : 0, call.out.columns});
  const Matrix fc2 = call.fc2.data == nullptr ? as_matrix(own_fc2) : call.fc2;

  std::vector<std::vector<int>> routes(call.experts());
  for (int route = 0; route < call.routes(); ++route) {
    if (const int expert = call.expert_of(route); expert >= 0) routes[expert].push_back(route);
  }
  for (int expert = 0; expert < call.experts(); ++expert) {
    if (!routes[expert].empty()) run_expert(call, experts, expert, routes[expert], fc2);
  }
  combine_twin(call, fc2, RowsBy::route);
}

}  // namespace

void combine_twin(const Call& call, const Matrix& fc2, RowsBy rows_by) {
  const std::int64_t width = call.out.columns;
  std::vector<float> sums(call.tokens() * width);
  parallel_for(
      call.tokens(), rows_per_piece(width * call.slots.value), [&](std::int64_t first, std::int64_t end) {
        for (std::int64_t token = first; token < end; ++token)
          combine(call, fc2, rows_by, static_cast<int>(token), std::span(sums).subspan(token * width, width));
      });
}

void run_twin(const Call& call, const TwinExperts& experts) {
  call.for_each_part([&](const Call& part) { run_part(part, experts); });
}

}  // namespace samebits::moe
