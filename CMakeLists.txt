cmake_minimum_required(VERSION 3.25)
project(samebits VERSION 0.1.0 LANGUAGES CXX)

option(SAMEBITS_TESTS "Build the tests" OFF)
option(SAMEBITS_PYTHON "Build the Python extension" OFF)
option(SAMEBITS_WERROR "Treat warnings as errors" OFF)
set(SAMEBITS_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO (when nvcc is found)")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(src)
if(SAMEBITS_PYTHON)
  add_subdirectory(python)
endif()
if(SAMEBITS_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
