cmake_minimum_required(VERSION 3.20)
project(qops_native CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
option(QOPS_SHARED "Build shared libraries, with the PyTorch ops, as the Python package needs" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A contracted multiply and add rounds once where eager rounds twice.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Werror=switch -Wno-psabi)

if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC does not align the stack for wide vectors there.
  add_compile_options(-Wa,-muse-unaligned-vector-move)
endif()
if(QOPS_SHARED)
  add_compile_definitions(QOPS_EXPORTS)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Interleaves the epilogues' long chains, which otherwise wait for their own results.
  set_source_files_properties(kernels/products/code_writer.cpp kernels/products/row_program.cpp
    PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
  # There, the same would push sums out of the registers.
  set_source_files_properties(kernels/products/microkernel.cpp kernels/products/product_depthwise.cpp
    PROPERTIES COMPILE_OPTIONS -fno-schedule-insns)
endif()

include(kernels/isa/isas.cmake)

file(GLOB program_sources CONFIGURE_DEPENDS program/*.cpp program/ops/*.cpp)
# It only prepares the kernels' calls, so a quick build matters more than its last speed.
add_library(qops_program OBJECT ${program_sources})
target_include_directories(qops_program PRIVATE include kernels program ${PROJECT_BINARY_DIR})
target_compile_options(qops_program PRIVATE $<$<CONFIG:Release>:-O2>)
set_target_properties(qops_program PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
# The system's headers define macros that the others must not see.
set_source_files_properties(program/processor.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(QOPS_SHARED)
  add_library(qops_native SHARED ${kernel_objects} $<TARGET_OBJECTS:qops_program>)
  add_subdirectory(torch)
  # Beside the Python that loads them: in the wheel, or in a checkout, where apps link them too.
  set(destination qops/native)
  if(SKBUILD_STATE STREQUAL "editable")
    get_filename_component(destination ${CMAKE_CURRENT_SOURCE_DIR} DIRECTORY)
  endif()
  install(TARGETS qops_native qops_torch LIBRARY DESTINATION ${destination}
          RUNTIME DESTINATION ${destination} ARCHIVE EXCLUDE_FROM_ALL)
else()
  add_library(qops_native STATIC ${kernel_objects} $<TARGET_OBJECTS:qops_program>)
endif()
target_include_directories(qops_native INTERFACE include)
