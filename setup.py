"""Adds one step to setuptools' build: compiling the C libraries. Everything else is in pyproject.toml."""

import logging
import sys
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

SOURCE = Path(__file__).parent.absolute() / "src"
FOLDER = Path("kernelyard/backends/c/native/prebuilt")


class BuildLibraries(Command):
    """An editable install keeps them in the checkout."""

    editable_mode = False

    def initialize_options(self):
        self.build_lib = None

    def finalize_options(self):
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    def run(self):
        sys.path.insert(0, str(SOURCE))
        from kernelyard.backends.base.errors import SetupError
        from kernelyard.backends.c.prebuild import prebuild

        try:
            prebuild(Path(SOURCE if self.editable_mode else self.build_lib, FOLDER))
        except SetupError as error:
            self.announce(f"some C libraries will be compiled on first use, since {error}", logging.WARNING)

    def get_output_mapping(self):
        files = (SOURCE / FOLDER).glob("*.so") if self.editable_mode else ()
        return {str(Path(self.build_lib, FOLDER, it.name)): str(it) for it in files}

    def get_outputs(self):
        return [*self.get_output_mapping()] or [str(it) for it in Path(self.build_lib, FOLDER).glob("*.so")]


class Build(build):
    sub_commands = (*build.sub_commands, ("build_libraries", None))


class PlatformDistribution(Distribution):
    def has_ext_modules(self):
        return True


class PlatformWheel(bdist_wheel):
    def get_tag(self):
        """The libraries use no header of Python's, so they suit every version."""
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=PlatformDistribution,
    cmdclass={"build": Build, "build_libraries": BuildLibraries, "bdist_wheel": PlatformWheel},
)
