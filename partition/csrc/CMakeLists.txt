# The target qops::delegate. An app that links it can run programs lowered by QopsPartitioner.
cmake_minimum_required(VERSION 3.20)
project(qops_delegate CXX)

# ExecuTorch's source tree and its installed package name the runtime differently.
if(TARGET executorch_core)
  set(runtime executorch_core $<TARGET_NAME_IF_EXISTS:extension_threadpool>)
else()
  cmake_minimum_required(VERSION 3.28)  # Below this, the wheel defines no targets.
  find_package(executorch CONFIG REQUIRED)
  set(runtime executorch::runtime)
endif()

set(QOPS_KERNELS "" CACHE FILEPATH "A built libqops_native to link, which saves compiling it")
if(QOPS_KERNELS)
  add_library(qops_native UNKNOWN IMPORTED GLOBAL)
  set_target_properties(qops_native PROPERTIES IMPORTED_LOCATION ${QOPS_KERNELS})
  target_include_directories(qops_native INTERFACE ../../qops/native/csrc/include)
elseif(NOT TARGET qops_native)
  option(QOPS_SHARED "Build the kernels as a shared library" OFF)
  add_subdirectory(../../qops/native/csrc qops_native)
endif()

# An object library, since a linker would drop the backend's static registration from an archive.
add_library(qops_delegate OBJECT backend.cpp)
add_library(qops::delegate ALIAS qops_delegate)
set_target_properties(qops_delegate PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(qops_delegate PRIVATE cxx_std_17)
target_link_libraries(qops_delegate PUBLIC ${runtime} qops_native)
