cmake_minimum_required(VERSION 3.20)
project(qops_native CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
option(QOPS_SHARED "Build shared libraries, with the PyTorch ops, as the Python package needs" ON)

set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(flags_avx512_vnni ${flags_avx512} -mavx512vnni)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A contracted multiply and add rounds once where eager rounds twice.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)

file(GLOB program_sources CONFIGURE_DEPENDS program/*.cpp program/ops/*.cpp)
file(GLOB movement_sources CONFIGURE_DEPENDS kernels/*.cpp)
file(GLOB product_sources CONFIGURE_DEPENDS kernels/products/*.cpp)
# The general product, of which short_sums.h has a second copy.
set(short_sources fingerprint microkernel pack product_tiles result_writer spills stage)
list(TRANSFORM short_sources REPLACE ".+" "kernels/products/\\0.cpp")

# Compiles sources into the namespace `copy`, which takes what it lacks from the copy `base`.
set(kernel_objects)
macro(add_copy copy base flags)
  add_library(qops_${copy} OBJECT ${ARGN})
  target_include_directories(qops_${copy} PRIVATE include kernels)
  target_compile_definitions(qops_${copy} PRIVATE QOPS_ISA=${copy} QOPS_BASE_ISA=${base})
  target_compile_options(qops_${copy} PRIVATE ${flags_${flags}})
  target_precompile_headers(qops_${copy} PRIVATE kernels/simd.h <algorithm> <cmath> <memory> <vector>)
  list(APPEND kernel_objects $<TARGET_OBJECTS:qops_${copy}>)
endmacro()

# The linker keeps the first copy of a shared inline function, so narrow ISAs must come first.
add_copy(portable portable portable ${movement_sources} ${product_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(isa avx2 avx512)
    add_copy(${isa} ${isa} ${isa} ${movement_sources} ${product_sources})
    add_copy(${isa}_short ${isa} ${isa} ${short_sources})
    target_compile_definitions(qops_${isa} PRIVATE QOPS_SHORT_ISA=${isa}_short)
    target_compile_definitions(qops_${isa}_short PRIVATE QOPS_SHORT_SUMS)
  endforeach()
  add_copy(avx512_vnni avx512 avx512_vnni ${product_sources})
endif()

# It only prepares the kernels' calls, so a quick build matters more than its last speed.
add_library(qops_program OBJECT ${program_sources})
target_include_directories(qops_program PRIVATE include kernels program)
target_compile_options(qops_program PRIVATE $<$<CONFIG:Release>:-O2>)
set_target_properties(qops_program PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)

if(QOPS_SHARED)
  add_library(qops_native SHARED ${kernel_objects} $<TARGET_OBJECTS:qops_program>)
  add_subdirectory(torch)
else()
  add_library(qops_native STATIC ${kernel_objects} $<TARGET_OBJECTS:qops_program>)
endif()
target_include_directories(qops_native INTERFACE include)
