#include "harness/stage.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace samebits::contract {

Stage::Stage(const Case& shape, Session& session, bool has_twin)
    : case_(shape), session_(session), has_twin_(has_twin), layout_(shape) {
  const auto packed_bytes = [](const Operand& operand) {
    return round_up(operand.shape.product() * static_cast<std::int64_t>(size_of(operand.dtype)),
                    kAllocationAlignment);
  };
  std::int64_t bytes = layout_.bytes();
  for (const Operand& operand : shape.operands) {
    bytes += packed_bytes(operand) * (int{operand.has_values()} + int{operand.written});
  }
  memory_ = Tensor(DType::u8, {bytes}, session.device());
  live_ = layout_.views_at(memory_.as<std::byte>(), session.device());

  std::byte* unused = memory_.as<std::byte>() + layout_.bytes();
  const auto place = [&](const Operand& operand, bool needed) {
    const TensorView view =
        TensorView::packed(needed ? unused : nullptr, operand.dtype, operand.shape, session.device());
    if (needed) unused += packed_bytes(operand);
    return view;
  };
  for (const Operand& operand : shape.operands) {
    before_.push_back(place(operand, operand.has_values()));
    after_.push_back(place(operand, operand.written));
  }
}

// The axes before the batch axis are the region's rows, or else axis 0 is. Either way a window is a
// rectangle.
Region Stage::region(std::size_t operand, const TensorView& view, const TensorView& wanted) const {
  const int outer_axes = std::max(case_.operands[operand].batch_axis.value_or(0), 1);
  const auto size = static_cast<std::int64_t>(size_of(view.dtype));
  Region result{.data = view.as<std::byte>(),
                .rows = 1,
                .width = size,
                .pitch = view.strides[outer_axes - 1] * size,
                .wanted = wanted.as<std::byte>(),
                .wanted_pitch = wanted.strides[outer_axes - 1] * size};
  for (int axis = 0; axis < view.rank(); ++axis)
    (axis < outer_axes ? result.rows : result.width) *= view.shape[axis];
  return result;
}

void Stage::load(const Truth& truth) {
  draw_ = truth.draw;
  for (std::size_t i = 0; i < before_.size(); ++i) {
    if (before_[i].data != nullptr) session_.copy(truth.initial[i], before_[i]);
  }
  repair();
  select(case_.whole());
  if (!has_twin_) return adopt_result({});
  if (!case_.samples.empty()) return adopt_result(truth.results);
  for (const Piece& piece : truth.results) session_.copy(piece.values, after_[piece.operand]);
}

void Stage::adopt_result(std::span<const Piece> overrides) {
  session_.begin_trial();
  session_.run(call());
  for (std::size_t i = 0; i < after_.size(); ++i) {
    if (after_[i].data != nullptr) session_.restore(std::array{region(i, after_[i], live(i))});
  }
  for (const auto& [operand, sample, values] : overrides) {
    const TensorView uploaded = session_.scratch(values.view().dtype, values.view().shape);
    session_.copy(values, uploaded);
    const TensorView place = cropped(after_[operand], case_.operands[operand].name, sample);
    session_.restore(std::array{region(operand, place, uploaded)});
  }
  repair();
}

void Stage::repair() const {
  fill_bytes(memory_.view().slice(0, 0, layout_.bytes()), kPoison, session_.stream());
  std::vector<Region> regions;
  for (std::size_t i = 0; i < before_.size(); ++i) {
    if (before_[i].data != nullptr) regions.push_back(region(i, live(i), before_[i]));
  }
  session_.restore(regions);
  session_.wait();  // Kernels may read constant weights before earlier work has ended.
}

void Stage::select(Window window) {
  window_ = window;
  resets_.clear();
  checks_.clear();
  const Sample rows = case_.sample_of(window);
  for (std::size_t i = 0; i < before_.size(); ++i) {
    const Operand& operand = case_.operands[i];
    if (operand.describe) {
      const std::vector<std::int32_t> entries = operand.describe(draw_, window);
      const TensorView source = TensorView::packed(entries.data(), DType::i32, {std::ssize(entries)});
      for (const TensorView& target : {before_[i], live(i)})
        session_.copy(source, target.slice(0, 0, source.shape[0]));
    }
    if (operand.written) {
      add_written(i, rows);
    } else {
      checks_.push_back({Part::input, i, region(i, live(i), before_[i])});
    }
    add_guards(i);
  }
}

void Stage::add_written(std::size_t operand, const Sample& rows) {
  resets_.push_back(region(operand, live(operand), before_[operand]));
  const auto crop = std::ranges::find(rows, case_.operands[operand].name, &Crop::operand);
  if (crop == rows.end())
    return checks_.push_back({Part::result, operand, region(operand, live(operand), after_[operand])});
  const auto add = [&](Part part, const TensorView& wanted, std::int64_t first, std::int64_t end) {
    if (first == end) return;
    checks_.push_back({part, operand,
                       region(operand, live(operand).slice(crop->axis, first, end - first),
                              wanted.slice(crop->axis, first, end - first))});
  };
  add(Part::other_rows, before_[operand], 0, crop->first);
  add(Part::result, after_[operand], crop->first, crop->first + crop->count);
  add(Part::other_rows, before_[operand], crop->first + crop->count, live(operand).shape[crop->axis]);
}

void Stage::add_guards(std::size_t operand) {
  const Region body = region(operand, live(operand), before_[operand]);
  std::byte* start = memory_.as<std::byte>() + layout_.start_of(operand);
  std::byte* body_end = body.data + live(operand).span_bytes();
  std::byte* end = memory_.as<std::byte>() + layout_.start_of(operand + 1);
  checks_.push_back({Part::guard, operand, poison_region(start, body.data - start)});
  checks_.push_back({Part::guard, operand, poison_region(body_end, end - body_end)});
  if (body.pitch > body.width) {
    checks_.push_back(
        {Part::guard, operand, {body.data + body.width, body.rows - 1, body.pitch - body.width, body.pitch}});
  }
}

std::vector<Finding> Stage::inspect() {
  std::vector<Region> regions;
  regions.reserve(checks_.size());
  for (const Check& check : checks_) regions.push_back(check.region);
  for (const Region& guard : session_.guards()) regions.push_back(guard);
  const std::vector<Difference> differences = session_.compare(regions);
  std::vector<Finding> findings;
  for (std::size_t i = 0; i < regions.size(); ++i) {
    if (differences[i].bytes == 0) continue;
    findings.push_back(
        i < checks_.size()
            ? describe(checks_[i], differences[i])
            : Finding{false, fmt::format("{} bytes beside the workspace changed", differences[i].bytes)});
  }
  return findings;
}

Finding Stage::describe(const Check& check, const Difference& difference) const {
  const Region& bad = check.region;
  const Operand& operand = case_.operands[check.operand];
  const std::int64_t offset = bad.rows * bad.width - static_cast<std::int64_t>(difference.from_end);
  const std::int64_t row = offset / bad.width;
  const auto size = static_cast<std::int64_t>(size_of(operand.dtype));
  if (check.part != Part::result) {
    const char* where = check.part == Part::input   ? "of input"
                        : check.part == Part::guard ? "beside"
                                                    : "outside the batch in";
    const std::ptrdiff_t at =
        bad.data + row * bad.pitch + offset % bad.width - live(check.operand).as<std::byte>();
    return {false, fmt::format("{} bytes {} {} changed, the first at its byte {}", difference.bytes, where,
                               operand.name, at)};
  }
  const std::int64_t column = offset % bad.width / size;
  const auto element = [&](const std::byte* row_start) {
    std::uint64_t bits = 0;
    session_.copy(bytes_at(row_start + column * size, size, session_.device()),
                  bytes_at(&bits, size, Device::cpu()));
    return bits;
  };
  const std::uint64_t got = element(bad.data + row * bad.pitch);
  const std::uint64_t wanted = element(bad.wanted + row * bad.wanted_pitch);
  // Among indices, -1 is an ordinary result.
  const bool is_poison =
      live(check.operand).dtype != DType::i32 && got == ~std::uint64_t{0} >> (64 - 8 * size);
  return {!is_poison, fmt::format("{} of {} bytes of {} differ, the first at [{}][{}]: {:#x}{} for {:#x}",
                                  difference.bytes, bad.rows * bad.width, operand.name, row, column, got,
                                  is_poison ? " (unwritten)" : "", wanted)};
}

std::vector<Piece> Stage::download(const std::vector<Piece>& like) const {
  std::vector<Piece> pieces;
  for (const auto& [operand, sample, values] : like) {
    const TensorView source = cropped(live(operand), case_.operands[operand].name, sample);
    const TensorView packed = session_.scratch(source.dtype, source.shape);
    session_.restore(std::array{region(operand, packed, source)});
    pieces.push_back({operand, sample, Tensor(source.dtype, source.shape)});
    session_.copy(packed, pieces.back().values);
  }
  return pieces;
}

}  // namespace samebits::contract
