# Languages and compiler flags. Every rounding is part of a result, so no compiler may fuse or reorder one.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(SAMEBITS_HAS_CUDA OFF)
if(SAMEBITS_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 13 QUIET)
    set(SAMEBITS_HAS_CUDA ${CUDAToolkit_FOUND})
  endif()
elseif(SAMEBITS_CUDA)
  set(SAMEBITS_HAS_CUDA ON)
endif()

if(SAMEBITS_HAS_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # -gencode is the only spelling that skips a plain sm_90 pass.
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # CMake 3.25 does not know this flag.
  find_package(CUDAToolkit 13 REQUIRED)
  message(STATUS "samebits: CPU backend, and kernels for sm_90a and [${SAMEBITS_PORTABLE_ARCHITECTURES}] (CUDA ${CUDAToolkit_VERSION})")
else()
  message(STATUS "samebits: CPU backend alone (SAMEBITS_CUDA=${SAMEBITS_CUDA}; the kernels need CUDA 13)")
endif()

# Op arguments are structs filled by designated initializers, which leave optional fields out.
set(host_flags -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
# CMake 3.25 ignores CMAKE_CUDA_STANDARD 20.
set(cuda_flags -std=c++20 -fmad=false -Xfatbin=-compress-all --expt-relaxed-constexpr -Xcompiler=-ffp-contract=off,-Wall)
if(SAMEBITS_WERROR)
  list(APPEND host_flags -Werror)
  list(APPEND cuda_flags -Werror=all-warnings)
endif()

add_library(samebits_flags INTERFACE)
target_compile_options(samebits_flags INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>"
                                                "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
target_compile_definitions(samebits_flags INTERFACE SAMEBITS_HAS_CUDA=$<BOOL:${SAMEBITS_HAS_CUDA}>)
target_include_directories(samebits_flags INTERFACE ${PROJECT_SOURCE_DIR}/src)

# One PTX, for sm_80, is assembled for every GPU but Hopper. Listing 90 makes Hopper run that PTX too, to test it.
set(hopper_targets -gencode=arch=compute_90a,code=sm_90a)
set(portable_targets ${SAMEBITS_PORTABLE_ARCHITECTURES})
list(TRANSFORM portable_targets PREPEND -gencode=arch=compute_80,code=sm_)
if(NOT 90 IN_LIST SAMEBITS_PORTABLE_ARCHITECTURES)
  list(PREPEND portable_targets ${hopper_targets})
endif()

# Sets `variable` to the sources under the current folder, with the .cu files only in a CUDA build.
function(samebits_glob_sources variable)
  set(patterns *.cpp)
  if(SAMEBITS_HAS_CUDA)
    list(APPEND patterns *.cu)
  endif()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  foreach(source IN LISTS sources)
    if(source MATCHES "\\.sm90\\.cu$")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${hopper_targets}")
    elseif(source MATCHES "\\.cu$")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${portable_targets}")
    endif()
  endforeach()
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()
