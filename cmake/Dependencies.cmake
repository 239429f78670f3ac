# Installed packages come first; a pinned release is fetched only for one that is missing.
include(FetchContent)

macro(samebits_dependency name version repository tag)
  find_package(${name} ${version} QUIET)
  if(NOT ${name}_FOUND)
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                         GIT_SHALLOW ON SYSTEM)
    FetchContent_MakeAvailable(${name})
  endif()
endmacro()

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
set(FMT_INSTALL OFF)
samebits_dependency(fmt 9 fmtlib/fmt 11.2.0)
samebits_dependency(nlohmann_json 3.11 nlohmann/json v3.12.0)
samebits_dependency(CLI11 2.1 CLIUtils/CLI11 v2.5.0)
if(SAMEBITS_TESTS)
  set(INSTALL_GTEST OFF)
  samebits_dependency(GTest 1.12 google/googletest v1.17.0)
endif()
