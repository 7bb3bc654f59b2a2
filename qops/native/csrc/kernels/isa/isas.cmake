# Compiles the kernels once for each instruction set. program/isas.cpp says which features each needs.
include(CheckCXXSourceCompiles)

file(GLOB movement_sources CONFIGURE_DEPENDS kernels/*.cpp)
file(GLOB product_sources CONFIGURE_DEPENDS kernels/products/*.cpp)
file(GLOB short_sources CONFIGURE_DEPENDS kernels/products/short/*.cpp)
foreach(name code_writer fingerprint pack placement product_tiles result_writer row_program stage)
  list(APPEND short_sources kernels/products/${name}.cpp)
endforeach()

# Compiles sources into the namespace `copy`, which takes what it lacks from the copy `base`.
macro(add_copy copy base file flags)
  add_library(qops_${copy} OBJECT ${ARGN})
  target_include_directories(qops_${copy} PRIVATE include kernels)
  target_compile_definitions(qops_${copy} PRIVATE QOPS_ISA=${copy} QOPS_BASE_ISA=${base}
                             QOPS_ISA_FILE="isa/${file}")
  target_compile_options(qops_${copy} PRIVATE ${flags})
  target_precompile_headers(qops_${copy} PRIVATE kernels/simd.h <algorithm> <cmath> <memory> <vector>)
  list(APPEND kernel_objects $<TARGET_OBJECTS:qops_${copy}>)
endmacro()

# A set that is its own base has all kernels, and the others only the products. One whose
# `instruction` the assembler does not know is left out, as it is by -DQOPS_BUILDS_<name>=OFF.
macro(add_isa name base file flags instruction)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${flags})
  check_cxx_source_compiles("void f() { asm(\"${instruction}\"); }" QOPS_BUILDS_${name})
  set(built_base ${base})
  if(NOT QOPS_BUILDS_${base})  # As in a quick build that tests only this set's products.
    set(built_base portable)
  endif()
  if(QOPS_BUILDS_${name})
    add_copy(${name} ${built_base} ${file} "${flags}" ${product_sources})
    string(APPEND built_isas " X(${name})")
    if("${name}" STREQUAL "${base}")
      target_sources(qops_${name} PRIVATE ${movement_sources})
    endif()
  endif()
endmacro()

macro(add_short_sums base flags)
  if(TARGET qops_${base})
    add_copy(${base}_short ${base} avx_short_sums.h "${flags}" ${short_sources})
    target_compile_definitions(qops_${base} PRIVATE QOPS_SHORT_ISA=${base}_short)
  endif()
endmacro()

set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()

# The linker keeps the first copy of a shared inline function, so narrow sets must come first.
add_isa(portable portable portable.h "" "")
if(processor MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma)
  if(NOT QOPS_AVX512_FLAGS)  # The tests emulate it with other flags.
    set(QOPS_AVX512_FLAGS -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
  set(avx512 ${avx2} ${QOPS_AVX512_FLAGS})
  add_isa(avx2 avx2 avx.h "${avx2}" "")
  add_short_sums(avx2 "${avx2}")
  add_isa(avx_vnni avx2 vnni.h "${avx2}" "{vex} vpdpbusd %ymm0, %ymm0, %ymm0")
  add_isa(avx512 avx512 avx.h "${avx512}" "")
  add_short_sums(avx512 "${avx512}")
  add_isa(avx512_vnni avx512 vnni.h "${avx512}" "vpdpbusd %zmm0, %zmm0, %zmm0")
  add_isa(amx avx512 amx.h "${avx512}" "tilerelease")
elseif(processor MATCHES "^(aarch64|arm64|ARM64)$")
  set(dot -march=armv8.2-a+dotprod)
  add_isa(neon_dot portable neon_dot.h ${dot} "sdot v0.4s, v0.16b, v0.16b")
  add_isa(neon_i8mm portable neon_i8mm.h ${dot}+i8mm "smmla v0.4s, v0.16b, v0.16b")
endif()
file(CONFIGURE OUTPUT built_isas.h CONTENT "#define QOPS_FOR_EACH_BUILT_ISA(X)${built_isas}\n")
