# find_package(samebits) gives the target samebits::samebits, for C and C++. It needs no other package.
include(${CMAKE_CURRENT_LIST_DIR}/samebits-targets.cmake)
