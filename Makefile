# Each target but `gpu` and `generate` installs what it needs into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
NATIVE_SOURCES := $(shell find qops/native/csrc -type f)
OUT ?= bench/results
TARGETS ?= sm_86 sm_90

# Compiling all of PyTorch to bytecode takes minutes, so Python caches what it imports instead.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test long lint generate sanitize sanitized-tests bench sweep native ptx gpu emulate

demo: $(VENV)/demo.installed
	$(BIN)/python examples/upscale.py $(if $(PHOTO),"$(PHOTO)")

# Leaves out whole networks, most of the quantizer, C++ builds, the simulator and the interpreter.
quick: $(VENV)/test.installed
	OMP_NUM_THREADS=1 $(PYTEST) -q -n auto --maxprocesses 8 --dist worksteal -m "not slow"

# Triton reads TRITON_INTERPRET when it is imported, so the interpreter needs a run of its own.
test: $(VENV)/test.installed
	OMP_NUM_THREADS=1 $(PYTEST) -q -n auto --maxprocesses 8 --dist worksteal
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 $(PYTEST) -q -n auto --maxprocesses 8 --dist worksteal \
		-m interpreted

# Adds the tests that would take CI past 25 minutes.
long:
	PYTEST_ADDOPTS="--long $(PYTEST_ADDOPTS)" $(MAKE) test

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes what follows from the ops' descriptions. It uses $(VENV) as it is, since a native build
# would fail until the headers are written.
generate:
	$(BIN)/python -m tools.generate

sanitize: $(VENV)/test.installed
	cmake -S qops/native/csrc -B build/sanitize -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	cmake --build build/sanitize -j $(shell nproc)
	$(MAKE) sanitized-tests LIBRARY=build/sanitize/libqops_native.so \
		TESTS="tests/ops tests/native tests/partition/test_fuzz.py tests/quantizer/test_file_fuzz.py"

# Python itself has no sanitizer, so the runtime is preloaded, and it leaks by design.
sanitized-tests:
	LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 QOPS_NATIVE_LIBRARY=$(LIBRARY) OMP_NUM_THREADS=1 \
		$(PYTEST) -q -n auto --maxprocesses 8 --dist worksteal --capture sys --long $(TESTS)

# Tests the x86 instruction sets that this processor lacks. It needs AVX2 and Linux.
emulate:
	cmake -S tests/native/csrc -B build/emulated -DEMULATE=ON
	cmake --build build/emulated -j $(shell nproc)
	for isa in avx_vnni avx512 avx512_vnni amx; do build/emulated/kernel_test $$isa || exit; done

bench: $(VENV)/bench.installed
	$(PYTEST) -q bench
	$(BIN)/python -m bench.report page
	$(BIN)/python -m bench.report compare

sweep: $(VENV)/bench.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m bench.sweep

native: $(VENV)/demo.installed

# Every test of the Triton kernels, as compiled PTX in the simulator. TARGETS= picks among them.
ptx: $(VENV)/test.installed
	OMP_NUM_THREADS=1 $(PYTEST) -q -n auto --dist worksteal $(addprefix --ptx=,$(TARGETS))

# Uses $(PYTHON)'s packages as they are, and needs neither a network nor the native library.
gpu:
	$(PYTHON) -m bench.gpu --out "$(OUT)" $(FLAGS)

# In an isolated build, scikit-build-core would compile every file again each time. Without the
# isolation, a dependency that comes as source needs `wheel` here.
$(VENV)/%.installed: pyproject.toml $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile scikit-build-core "cmake>=3.28" ninja wheel
	$(BIN)/pip install --quiet --no-compile --no-build-isolation --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
