#include "bench/csv.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "core/refuse.hpp"
#include "core/text_file.hpp"

namespace samebits::bench {
namespace {

constexpr std::string_view kKey = "case";

std::string_view cell_of(const CaseTable::Row& row, std::string_view column) {
  const auto cell = std::ranges::find(row, column, &CaseTable::Row::value_type::first);
  return cell == row.end() ? std::string_view() : cell->second;
}

auto find_row(auto& rows, std::string_view name) {
  return std::ranges::find(rows, name, [](const CaseTable::Row& row) { return cell_of(row, kKey); });
}

}  // namespace

CaseTable CaseTable::parse(std::string_view text, std::string_view source) {
  CaseTable table;
  const std::vector<std::string_view> lines = lines_of(text);
  if (lines.empty()) return table;
  const std::vector<std::string_view> columns = split(lines[0], ',');
  if (std::ranges::count(columns, kKey) != 1)
    refuse("{}, line 1: expected one column named '{}'", source, kKey);
  for (std::size_t index = 1; index < lines.size(); ++index) {
    if (lines[index].empty()) continue;
    const std::string place = fmt::format("{}, line {}", source, index + 1);
    if (lines[index].find('"') != std::string_view::npos) refuse("{}: cells may not be quoted", place);
    const std::vector<std::string_view> cells = split(lines[index], ',');
    if (cells.size() != columns.size())
      refuse("{}: expected {} cells, not {}", place, columns.size(), cells.size());
    Row row;
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (!cells[i].empty()) row.emplace_back(columns[i], cells[i]);
    }
    if (find_row(table.rows_, cell_of(row, kKey)) != table.rows_.end())
      refuse("{}: an earlier line has the same case", place);
    table.rows_.push_back(std::move(row));
  }
  return table;
}

CaseTable CaseTable::open(const std::filesystem::path& file, std::string_view mark) {
  if (std::error_code error; !std::filesystem::exists(file, error)) return {};
  const std::string text = read_text_file(file);
  CaseTable table = parse(text, file.string());
  if (!table.rows_.empty() && std::ranges::count(split(lines_of(text)[0], ','), mark) == 0)
    refuse("{} has no column '{}', so it holds something else and is left alone", file.string(), mark);
  return table;
}

std::string CaseTable::text() const {
  if (rows_.empty()) return {};
  std::vector<std::string_view> columns;
  std::map<std::string_view, std::size_t> places;
  for (const Row& row : rows_) {
    for (const auto& [column, cell] : row) {
      if (places.emplace(column, columns.size()).second) columns.push_back(column);
    }
  }
  std::string text = fmt::format("{}\n", fmt::join(columns, ","));
  for (const Row& row : rows_) {
    std::vector<std::string_view> cells(columns.size());
    for (const auto& [column, cell] : row) cells[places[column]] = cell;
    text += fmt::format("{}\n", fmt::join(cells, ","));
  }
  return text;
}

std::vector<std::string> CaseTable::cases() const {
  std::vector<std::string> names;
  names.reserve(rows_.size());
  for (const Row& row : rows_) names.emplace_back(cell_of(row, kKey));
  return names;
}

std::string_view CaseTable::cell(std::string_view name, std::string_view column) const {
  const auto row = find_row(rows_, name);
  return row == rows_.end() ? std::string_view() : cell_of(*row, column);
}

void CaseTable::put(Row row) {
  if (const auto old = find_row(rows_, cell_of(row, kKey)); old != rows_.end()) {
    *old = std::move(row);
  } else {
    rows_.push_back(std::move(row));
  }
}

void CaseTable::erase(std::string_view name) {
  if (const auto row = find_row(rows_, name); row != rows_.end()) rows_.erase(row);
}

}  // namespace samebits::bench
