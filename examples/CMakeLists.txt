# A project of its own, which uses an installed samebits:
#
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(samebits_examples LANGUAGES C)

option(EXAMPLES_CXX "Build the C++ example too" ON)
set(EXAMPLES_SAMEBITS_SOURCE "" CACHE PATH "A checkout of samebits to build along, in place of an installed one")

if(EXAMPLES_CXX)
  enable_language(CXX)
endif()
if(EXAMPLES_SAMEBITS_SOURCE)
  add_subdirectory(${EXAMPLES_SAMEBITS_SOURCE} samebits)
else()
  find_package(samebits REQUIRED)
endif()

add_executable(fp8_linear fp8_linear.c)
target_link_libraries(fp8_linear PRIVATE samebits::samebits)

if(EXAMPLES_CXX)
  add_executable(batch_invariance batch_invariance.cpp)
  target_link_libraries(batch_invariance PRIVATE samebits::samebits)
endif()
