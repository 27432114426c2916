"""What is installed, and whether what stands in for NVIDIA's headers and compiler agrees with them."""

import ctypes
import re
import runpy
import shutil

import pytest

import cobia as cb
from cobia.driver import libraries
from tests.capi.building import CAPI, NATIVE, compile_cpp, in_wheels, run
from tests.capi.caller import bind, problem_of
from tests.capi.table import CALLS, NAMES
from tests.conftest import REAL_GPU

OTHERS = ["last_error", "version", "set_tf32"]
OTHERS += [f"conv_plan_{name}" for name in ("create", "workspace_size", "engine", "run", "destroy")]
OTHERS += ["dtype_name", "dtype_size"]
OTHERS += [
    f"program_{name}" for name in ("load", "load_memory", "destroy", "entry_count", "entry", "find_entry")
]
OTHERS += [f"program_{name}" for name in ("metadata", "shared_bytes", "instance_bytes", "replaced_engines")]
OTHERS += [
    f"instance_{name}"
    for name in ("create", "run", "bind", "unbind", "synchronize", "reset", "seed", "destroy")
]


def test_exports(built):
    def exported(prefix):
        table = run("nm", "-D", "--defined-only", built / prefix / "lib/libcobia.so")
        return {tuple(line.split()[1:]) for line in table.splitlines()}

    ours = {("T", f"cobia_{name}") for name in [*NAMES, *OTHERS]}
    assert len(NAMES) == 120
    assert exported("plain") == ours
    assert exported("aliased") == ours | {("T", f"baracuda_kernels_{name}") for name in NAMES}


def test_it_has_a_soname_and_links_to_no_cuda(built):
    section = run("readelf", "-d", built / "plain/lib/libcobia.so")
    assert "[libcobia.so.1]" in section and not re.search(r"\[lib(cu|nv|python|xxhash)", section)
    assert (built / "plain/lib/libcobia.so").stat().st_size < 2_000_000


def flags_of(prefix):
    file = prefix / "lib/pkgconfig/cobia.pc"
    if shutil.which("pkg-config"):
        return run("pkg-config", "--cflags", "--libs", "cobia", env={"PKG_CONFIG_PATH": file.parent}).split()
    values = {"pcfiledir": str(file.parent)}
    for name, value in re.findall(r"^(\w+)[=:] ?(.*)", file.read_text(), re.MULTILINE):
        values[name] = re.sub(r"\$\{(\w+)}", lambda match: values[match[1]], value)
    return f"{values['Cflags']} {values['Libs']}".split()


@pytest.fixture(scope="module")
def example(built, tmp_path_factory):
    """Runs the example, compiled as strict C99 against the installation, with cuDNN from a folder."""
    program = tmp_path_factory.mktemp("example") / "example"
    driver = built / "stand-ins/libcuda.so.1"
    if REAL_GPU:
        with open("/proc/self/maps") as mappings:
            driver = re.search(r"/\S*/libcuda\.so\S*", mappings.read())[0]
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    paths = [f"-Wl,-rpath,{built / folder}" for folder in ("plain/lib", "stand-ins")]
    run("gcc", *strict, CAPI / "example.c", *flags_of(built / "plain"), driver, *paths, "-o", program)
    return lambda cudnn: run(program, env={"CUDNN_PATH": cudnn})


def test_example(example, built):
    printed = example(in_wheels("cudnn") if REAL_GPU else built / "stand-ins")
    _, version, *values = printed.split()
    assert version == cb.__version__ and list(map(float, values)) == [0, 4, 0, 4]


def test_a_library_that_is_not_cudnn_9(example, tmp_path):
    run("gcc", "-shared", "-x", "c", "-", "-o", tmp_path / "libcudnn.so.9", input=b"int nothing;")
    with pytest.raises(AssertionError, match=r"cobia_conv_2d_fw_f32_run: .*cudnnGetVersion.*needs cuDNN 9"):
        example(tmp_path)


@pytest.mark.emulator
def test_no_gpu_is_a_failure_with_a_reason(built):
    library, problem = bind(built / "plain/lib/libcobia.so"), problem_of(*CALLS[0])
    assert library.cobia_conv_plan_create(problem, ctypes.byref(ctypes.c_void_p())) == 5
    assert re.search(rb"needs an NVIDIA driver|cuInit failed", library.cobia_last_error())


def test_declarations_match_the_headers(tmp_path):
    constants = re.findall(r"^  (CU\w+) =", (CAPI / "src/declarations.h").read_text(), re.MULTILINE)
    assert len(constants) > 80
    structures = {
        ("MemoryPoolProperties", "CUmemPoolProps"): "allocation_type:allocType handle_types:handleTypes "
        "location_type:location.type device:location.id",
        ("LaunchAttribute", "CUlaunchAttribute"): "id:id words:value",
        (
            "LaunchConfig",
            "CUlaunchConfig",
        ): "grid:gridDimX block:blockDimX shared:sharedMemBytes stream:hStream "
        "attributes:attrs attribute_count:numAttrs",
        (
            "HeuristicResult",
            "cublasLtMatmulHeuristicResult_t",
        ): "algorithm:algo workspace:workspaceSize state:state",
    }
    facts = [f"int(cobia::{name}) == int({name})" for name in constants]
    for (ours, theirs), fields in structures.items():
        facts.append(f"sizeof(cobia::{ours}) == sizeof({theirs})")
        for a, b in (pair.split(":") for pair in fields.split()):
            facts.append(f"offsetof(cobia::{ours}, {a}) == offsetof({theirs}, {b})")
    lines = ["#define __CUDA_FP16_H__", "#define __CUDA_BF16_H__", "struct __half; struct __nv_bfloat16;"]
    lines += [f"#include <{name}.h>" for name in ("declarations", "cuda", "cudnn", "cublasLt", "same_abi")]
    lines.append("using cobia::DeviceAddress;")
    lines += [
        f"COBIA_{each}_FUNCTIONS(SAME_ABI)" for each in ("DRIVER", "RECENT_DRIVER", "CUDNN", "CUBLASLT")
    ]
    (tmp_path / "check.cpp").write_text("\n".join([*lines, *(f"static_assert({fact});" for fact in facts)]))
    compile_cpp("-fsyntax-only", tmp_path / "check.cpp")


@pytest.mark.emulator
def test_the_real_cudnn_accepts_every_graph(built, tmp_path):
    compile_cpp(
        NATIVE / "finalize.cpp", *built.glob("build/**/cobia.dir/**/*layers*.o"), "-o", tmp_path / "finalize"
    )
    problems = [bytes(problem_of(*call)) for call in CALLS if not call[0].pools]
    printed = run(tmp_path / "finalize", input=b"".join(problems), env={"CUDNN_PATH": in_wheels("cudnn")})
    assert int(printed) == len(problems)


def test_the_ptx_is_up_to_date():
    first_line = runpy.run_path(str(CAPI / "generate_ptx.py"))["first_line"]()
    assert (CAPI / "src/kernels.ptx").read_text().startswith(first_line), "run capi/generate_ptx.py"


@pytest.mark.emulator
def test_the_ptx_assembles():
    from cuda.bindings import nvjitlink

    libraries.find("nvJitLink", "nvJitLink")
    ptx = (CAPI / "src/kernels.ptx").read_bytes() + b"\0"
    assert not re.search(rb"^\.(func|global|const|extern)", ptx, re.MULTILINE), "each kernel must stand alone"
    linker = nvjitlink.create(2, ["-arch=sm_90", "-Xptxas=-O0"])
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernels.ptx")
    nvjitlink.complete(linker)
    assert nvjitlink.get_linked_cubin_size(linker) > 0
    nvjitlink.destroy(linker)
