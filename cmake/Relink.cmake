# Adds `target`, an EXECUTABLE, a SHARED library or a MODULE, from the objects of the other arguments, which are
# targets. So nothing is compiled twice.
function(samebits_relink target type)
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  if(type STREQUAL "EXECUTABLE")
    add_executable(${target} ${objects})
  else()
    add_library(${target} ${type} ${objects})
  endif()
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  add_dependencies(${target} ${ARGN})
endfunction()
