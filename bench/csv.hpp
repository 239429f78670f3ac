// Plain CSV files with a row for each case. No cell holds a comma or a quote.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace samebits::bench {

class CaseTable {
 public:
  // Columns and their cells. One column is "case".
  using Row = std::vector<std::pair<std::string, std::string>>;

  // Throws InvalidArgument, naming `source` and the line.
  static CaseTable parse(std::string_view text, std::string_view source);
  // Empty if there is no such file. Refuses one that lacks the column `mark`, as another kind of file.
  static CaseTable open(const std::filesystem::path& file, std::string_view mark);
  [[nodiscard]] std::string text() const;

  [[nodiscard]] std::vector<std::string> cases() const;
  // Empty if there is no such case or column.
  [[nodiscard]] std::string_view cell(std::string_view name, std::string_view column) const;
  // Replaces all of that case's row, or adds it at the end.
  void put(Row row);
  void erase(std::string_view name);

 private:
  std::vector<Row> rows_;
};

}  // namespace samebits::bench
