"""A mismatch between Python, C++ and Go fails the build or the load."""

import copy
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import check_protocol
from torchtpu import _abi, _shim
from torchtpu._runtime import ask, command

ROOT = Path(__file__).parent.parent
SOURCES = check_protocol.read_sources()


@pytest.fixture(scope="module")
def declared():
    return check_protocol.ask_core()


def test_the_source_agrees_with_the_core(declared):
    assert check_protocol.mismatches(SOURCES, declared) == []


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("_blocks.py", '"end_block"', '"leave_block"', "no command 'leave_block'"),
        ("_blocks.py", "id=block", "number=block", "takes ['id'], not ['number']"),
        ("tpu/shapes.py", "OFF = 1", "OFF = 4", "Padding.OFF is 4, but in Go it is 1"),
        ("tpu/numerics.py", "HIGH = 1", "MEDIUM = 1", "Precision.HIGH is missing"),
        ("tpu/programs.py", "code_bytes:", "code:", "ProgramCost.code_bytes is missing"),
        ("_messages.py", "gpus: int", "gpus: list[int]", "gpus is list[int], but in Go it is int"),
        ("_groups.py", "torchtpu_set_rank", "torchtpu_rank", "does not declare torchtpu_rank"),
        ("_groups.py", "torchtpu_set_rank(rank)", "torchtpu_set_rank()", "takes ['rank']"),
        ("_runtime.py", "core.torchtpu_watch", "core.torchtpu_free", "torchtpu_attach takes"),
        ("_groups.py", "torchtpu.make_group", "torchtpu.new_group", "no op torchtpu::new_group"),
        ("_registration.py", '"call_site()', '"site()', "core.cpp: there is no op"),
        ("abi.h", "TT_UNSHARE,", "TT_UNSHARE, TT_NOVEL,", "TT_NOVEL has no Go constant"),
        ("abi.go", "C.TT_UPLOAD", "C.TT_DOWNLOAD", "TT_UPLOAD has no Go constant"),
    ],
)
def test_the_build_finds_a_mismatch(file, old, new, message, declared):
    (path,) = (path for path in SOURCES if path.endswith(f"/{file}"))
    changed = {**SOURCES, path: SOURCES[path].replace(old, new)}
    assert message in "\n".join(check_protocol.mismatches(changed, declared))


def test_the_build_finds_a_field_that_go_has_renamed(declared):
    changed = copy.deepcopy(declared)
    fields = changed["classes"]["_messages.Interval"]
    fields["begin"] = fields.pop("start")
    assert len(check_protocol.mismatches(SOURCES, changed)) == 2


@pytest.mark.parametrize(("parameter", "compiles"), [("int", True), ("int64_t", False)])
def test_the_compiler_holds_the_shim_to_the_header(parameter, compiles):
    source = f'namespace torchtpu {{ extern "C" void torchtpu_set_rank({parameter}) {{}} }}'
    compiler = ["c++", "-fsyntax-only", "-include", _abi.HEADER, "-x", "c++", "-"]
    result = subprocess.run(compiler, input=source, capture_output=True, text=True)
    assert (result.returncode == 0) == compiles, result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("uint64_t seed, offset", "uint64_t offset, seed", "cannot use"),
        ("torchtpu_watch(int64_t is_full)", "torchtpu_watch(int is_full)", "conflicting types"),
    ],
)
@pytest.mark.slow
def test_the_compiler_holds_go_to_the_header(old, new, message, tmp_path):
    ignored = shutil.ignore_patterns("*_test.go")
    for folder in ("cmd", "internal"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=ignored)
    for file in ("go.mod", "go.sum"):
        shutil.copy(ROOT / file, tmp_path)
    # Only the last package sees the change, so that the others come from Go's cache.
    header = SOURCES["internal/abi/abi.h"].replace(old, new)
    (tmp_path / "cmd/libtorchtpu/abi.h").write_text(header)
    main = tmp_path / "cmd/libtorchtpu/main.go"
    main.write_text(main.read_text().replace("/../../internal/abi", ""))
    build = ["go", "build", "-trimpath", "-buildmode=c-shared", "./cmd/libtorchtpu"]
    environment = {**os.environ, "CGO_ENABLED": "1"}
    result = subprocess.run(build, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert message in result.stderr


def test_a_library_from_another_header_is_not_loaded(monkeypatch, tmp_path):
    changed = tmp_path / "abi.h"
    changed.write_text(_abi.HEADER.read_text().replace("torchtpu_set_rank", "torchtpu_rank"))
    monkeypatch.setattr(_abi, "HEADER", changed)
    with pytest.raises(OSError, match="lacks torchtpu_rank"):
        _abi.load(Path(_shim.shim()._name), "shim")
    with pytest.raises(OSError, match="built from another"):
        _abi.load(_shim.NATIVE / "libtorchtpu.so", "core")


def test_the_core_refuses_what_it_does_not_declare():
    with pytest.raises(RuntimeError, match=r"takes \[id\], but got \[wet\]"):
        command("end_block", wet=True)
    with pytest.raises(RuntimeError, match='unknown field "colour"'):
        command("group_nodes", nodes=[{"colour": 1}], needed=[])
    with pytest.raises(RuntimeError, match="in action"):
        ask("cache", action=1)
