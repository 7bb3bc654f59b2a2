# An app as the manual describes it.
cmake_minimum_required(VERSION 3.28)
project(qops_app CXX)

find_package(executorch CONFIG REQUIRED)

# Compiling the kernels takes minutes, so the test lends its own.
if(KERNELS)
  add_library(qops_native SHARED IMPORTED)
  set_target_properties(qops_native PROPERTIES IMPORTED_LOCATION ${KERNELS})
  target_include_directories(qops_native INTERFACE ${QOPS_DIR}/qops/native/csrc/include)
endif()

add_subdirectory(${QOPS_DIR}/partition/csrc qops)
add_executable(app app.cpp)
target_link_libraries(app PRIVATE qops::delegate executorch::kernels_optimized)
