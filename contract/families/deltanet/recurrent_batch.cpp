#include "families/deltanet/recurrent_batch.hpp"

#include <algorithm>

namespace samebits::contract {

RecurrentBatch::Request RecurrentBatch::request(int draw, std::int64_t index) const {
  const int number = static_cast<int>(index);
  const int before = number == 1 ? 0 : (22 + number * 7 + draw * 5) % 41;
  const int first = before + (number == 1 ? 0 : (max_drafts + number * 3 + draw) % (max_drafts + 1));
  const int after = std::max(first + rows_each - (number * 2 + 1 + draw) % (max_drafts + 1), before);
  return {first, before, after, requests > 5 && number == 3, requests > 5 && number == 5};
}

std::vector<Operand> RecurrentBatch::descriptions(bool settles) const {
  // entry(request, its place in the window, i) is the i-th of its `each` entries.
  const auto table = [batch = *this](const char* name, int leading_zeros, int each, auto entry) {
    return description(
        name, std::int64_t{batch.requests} * each + leading_zeros, [=](int draw, Window window) {
          std::vector<std::int32_t> list(leading_zeros);
          for (int place = 0; place < window.count / batch.rows_each; ++place) {
            const Request request = batch.request(draw, window.first / batch.rows_each + place);
            for (int i = 0; i < each; ++i) list.push_back(entry(request, place, i));
          }
          return list;
        });
  };
  std::vector operands{
      table("qo_indptr", 1, 1, [rows = rows_each](Request, int place, int) { return (place + 1) * rows; }),
      table("positions", 0, rows_each, [](Request request, int, int i) { return request.first + i; }),
      table("states", 0, 1, [slots = requests](Request request, int place, int) {
        return request.is_padding ? -1 : (request.is_invalid ? slots : place);
      })};
  if (settles) {
    operands.push_back(
        table("settled_before", 0, 1, [](Request request, int, int) { return request.settled_before; }));
    operands.push_back(
        table("settled_after", 0, 1, [](Request request, int, int) { return request.settled_after; }));
  }
  return operands;
}

RecurrentInputs::RecurrentInputs(const RecurrentBatch& batch, std::vector<double> rows,
                                 const TensorView& history)
    : batch_(batch),
      rows_(std::move(rows)),
      history_(values_of(history)),
      shape_(history.shape),
      width_(std::ssize(rows_) / batch.rows()) {}

std::int64_t RecurrentInputs::kept(int request, int position) const {
  return (request * shape_[1] + position % shape_[1]) * shape_[2];
}

std::vector<double> RecurrentInputs::at(int request, int position) const {
  if (position < 0) return std::vector<double>(width_);
  const int row = position - batch_.request(0, request).first;
  const double* values =
      row < 0 ? &history_[kept(request, position)] : &rows_[(request * batch_.rows_each + row) * width_];
  return {values, values + width_};
}

Expectation RecurrentInputs::history_after() const {
  Expectation after{"history", history_};
  for (int index = 0; index < batch_.requests; ++index) {
    const RecurrentBatch::Request request = batch_.request(0, index);
    if (request.is_padding || request.is_invalid) continue;
    for (int position = request.first; position < request.first + batch_.rows_each; ++position) {
      std::ranges::copy(at(index, position), &after.exact[kept(index, position)]);
    }
  }
  return after;
}

}  // namespace samebits::contract
