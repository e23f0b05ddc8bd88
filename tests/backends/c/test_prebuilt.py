"""A prebuilt library stands in for a compile only when it is as good, whether or not this checkout has any."""

import shutil
import sys

import pytest
from compilers import chain
from graphs import assert_right, sketch, write

import kernelyard
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.c import family, isa, prebuild, prebuilt
from kernelyard.backends.c.libraries import EMBEDDED, PRODUCTS, RECIPES, RUNTIME, STANDALONE, Recipe
from kernelyard.backends.c.prebuilt import LibrarySource
from kernelyard.backends.c.toolchain import Toolchain
from kernelyard.cache.memory import MEMORY
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.diagnostics.explain import explain_paths

TARGET = "cpu:baseline"
SOURCE = LibrarySource.of(RUNTIME, isa.BASELINE)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the runtime alone."""
    folder = tmp_path_factory.mktemp("prebuilt")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CC", raising=False)
        patch.setattr(prebuild, "RECIPES", {RUNTIME: RECIPES[RUNTIME]})
        if not Toolchain.from_environment().is_one_binary():
            pytest.skip("cc is a script")
        prebuild.prebuild(folder, [isa.BASELINE])
    return folder


@pytest.fixture
def file(installed, tmp_path, monkeypatch):
    """The prebuilt runtime, in a folder that takes the package's place."""
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(prebuilt, "FOLDER", shutil.copytree(installed, tmp_path / "prebuilt"))
    monkeypatch.setattr(prebuild, "RECIPES", {RUNTIME: RECIPES[RUNTIME]})
    [path] = prebuilt.FOLDER.iterdir()
    return path


@pytest.fixture
def compiled(installed, monkeypatch):
    """The libraries that the compiler is asked for. To save time, each is answered with the prebuilt runtime."""
    names, real = [], Toolchain.compile

    def compile(self, text, flags, symbols, limits):
        if not symbols[0].startswith("ky_"):
            return real(self, text, flags, symbols, limits)
        names.extend(symbols)
        return next(installed.iterdir()).read_bytes()

    monkeypatch.setattr(Toolchain, "compile", compile)
    return names


def build(folder, **options):
    MEMORY.reset()
    paths = write(folder, {"g": sketch(chain("Exp"))})
    [program] = kernelyard.build(paths, TARGET, cache_dir=folder / "cache", executor="local", **options).programs
    assert_right(program)


def found(toolchain=None, identity="another", library=RUNTIME, chosen=isa.BASELINE):
    return prebuilt.find(library, chosen, toolchain or Toolchain.from_environment(), identity)


def replace_code(path, code):
    """With a name that vouches for it."""
    path.unlink()
    path.with_name(path.name.rsplit(".", 2)[0] + prebuilt.suffix(code)).write_bytes(code)


def test_it_is_used_and_cached_like_one_that_was_compiled(file, compiled, tmp_path):
    build(tmp_path)
    file.unlink()
    build(tmp_path, toolchain="any")
    assert compiled == []


def test_explain_calls_it_a_miss_only_if_it_would_be_compiled(file, tmp_path):
    paths, options = write(tmp_path, {"g": sketch(chain("Exp"))}), Options(target=TARGET, cache_dir=tmp_path / "cache")
    assert explain_paths(paths, options).libraries == {}
    file.unlink()
    assert list(explain_paths(paths, options).libraries) == [RUNTIME.name]


def test_one_that_does_not_load_is_compiled_and_then_left_alone(file, compiled, tmp_path, caplog):
    replace_code(file, file.read_bytes().replace(b"libc.so", b"libq.so"))
    build(tmp_path)
    assert "libq.so" in caplog.text
    build(tmp_path)
    assert compiled == [RUNTIME.name]


def test_a_damaged_one_is_not_used_and_is_made_again(file, compiled):
    code = file.read_bytes()
    assert (found(), prebuild.prebuild(file.parent, [isa.BASELINE])) == (code, 0)
    file.write_bytes(code[:-1] + b"x")
    assert found() is None
    assert (prebuild.prebuild(file.parent, [isa.BASELINE]), found(), len([*file.parent.iterdir()])) == (1, code, 1)


def test_one_that_needs_a_newer_c_library_is_not_used(file):
    replace_code(file, file.read_bytes() + b"\0GLIBC_2.999\0")
    assert found() is None


def test_it_serves_only_its_own_library_flags_and_family(file, monkeypatch):
    assert found(library=PRODUCTS) is found(chosen=isa.choose("avx2")) is None
    assert len({LibrarySource.of(STANDALONE, isa.choose(it)).stem for it in ("avx512", "avx2", "neon")}) == 2
    monkeypatch.setattr(prebuilt, "COMMON_FLAGS", (*prebuilt.COMMON_FLAGS, "-g"))
    assert found() is None


def test_a_chosen_compiler_gets_only_its_own_work(file):
    usual = Toolchain.from_environment()
    by_path, with_flags = Toolchain((shutil.which(usual.command[0]),)), Toolchain((*usual.command, "-DX"))
    assert found(by_path, by_path.identity()) == file.read_bytes()
    assert found(by_path) is found(with_flags, with_flags.identity()) is None


def test_a_script_called_cc_is_a_chosen_compiler(file, tmp_path, monkeypatch):
    (script := tmp_path / "cc").write_text(f'#!/bin/sh\nexec {shutil.which("cc")} -DX "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert found() is None
    with pytest.raises(SetupError, match="may add flags"):
        prebuild.prebuild(file.parent, [isa.BASELINE])


def test_a_digest_covers_what_the_library_includes_and_nothing_else(tmp_path, monkeypatch):
    native = shutil.copytree(prebuilt.NATIVE, tmp_path / "native", ignore=shutil.ignore_patterns("prebuilt"))
    monkeypatch.setattr(prebuilt, "NATIVE", native)

    def outdated_by(name):
        before = {it: LibrarySource.of(it, isa.BASELINE).digest() for it in RECIPES}
        (native / name).write_text((native / name).read_text() + "\n")
        return {it for it in RECIPES if LibrarySource.of(it, isa.BASELINE).digest() != before[it]}

    assert outdated_by("nest.h") == set(RECIPES)
    assert outdated_by("threads.c") == {RUNTIME, EMBEDDED}
    assert outdated_by("python.c") == {RUNTIME}


def test_an_outdated_one_is_replaced_and_a_foreign_one_removed(file, compiled):
    file.rename(file.with_name(file.name.replace(SOURCE.digest(), "0" * 16)))
    (file.parent / "ky_gone.so").touch()
    assert (found(), prebuild.prebuild(file.parent, [isa.BASELINE]), [*file.parent.iterdir()]) == (None, 1, [file])


def test_one_that_fails_does_not_stop_the_others(file, monkeypatch):
    monkeypatch.setitem(RECIPES, PRODUCTS, Recipe(("absent.c",), 100))
    monkeypatch.setitem(prebuild.RECIPES, PRODUCTS, RECIPES[PRODUCTS])
    with pytest.raises(SetupError, match=r"absent\.c"):
        prebuild.prebuild(folder := file.parent.with_name("other"), [isa.BASELINE])
    assert [it.name for it in folder.iterdir()] == [file.name]


def test_doctor_says_which_are_missing(file, monkeypatch):
    [probe] = [it for it in family.GENERIC.probes if it.name == "libraries"]
    with pytest.raises(SetupError, match=r"ky_products, (?!.*ky_runtime).*prebuild baseline$"):
        probe.run([TARGET], 1)
    monkeypatch.setattr(family, "RECIPES", [RUNTIME])
    assert probe.run([TARGET], 1) == "prebuilt for cpu:baseline"


def test_the_command_says_why_it_cannot(file, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(sys, "argv", ["prebuild", "cpu:baseline"])
    with pytest.raises(SystemExit, match="there is no C compiler"):
        prebuild.main()
