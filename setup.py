"""Builds the native libraries with CMake. Everything else is in pyproject.toml."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

LIBRARIES = ("libqops_native", "libqops_torch")


class BuildWithCMake(build_ext):
    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + (".dll" if os.name == "nt" else ".so")

    def build_extension(self, extension):
        build = "build/native"  # Kept, so that the next build is incremental.
        # The kernels use GCC's vector types, which MSVC lacks. Clang has them, and PyTorch's ABI.
        tools = ["-GNinja", "-DCMAKE_CXX_COMPILER=clang++"] if os.name == "nt" else []
        subprocess.run(["cmake", "-S", "qops/native/csrc", "-B", build, *tools], check=True)
        subprocess.run(["cmake", "--build", build, "-j", str(os.cpu_count())], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(build, target.name), target)


class WheelForAnyPython(bdist_wheel):
    """The libraries use no Python interface, so they depend on the platform alone."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(f"qops.native.{name}", sources=[]) for name in LIBRARIES],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
)
