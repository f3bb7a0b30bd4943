"""What must change in Horovod 0.28.1's source, and why."""

from dataclasses import dataclass
from pathlib import Path

from twinrun.shared.errors import InputError


@dataclass(frozen=True)
class Edit:
    """A text replacement in one file. Its `repr` is part of the wheel's cache key."""

    file: str
    old: str
    new: str

    def apply(self, source: Path) -> None:
        path = source / self.file
        text = path.read_text()
        if self.old not in text:
            raise InputError(f"Horovod's {self.file} lacks the text to be edited: {self.old!r}")
        path.write_text(text.replace(self.old, self.new))


_GLOO = "third_party/gloo/CMakeLists.txt"
_TENSORFLOW = "horovod/tensorflow/CMakeLists.txt"
_TORCH = "horovod/torch/CMakeLists.txt"
_TF_OPS = "horovod/tensorflow/mpi_ops.cc"

EDITS = (
    # PyTorch's headers need C++20.
    Edit(_TORCH, "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    # Gloo below C++17 defines kDefaultTimeout a second time. One C++17 Gloo serves both sides.
    Edit(_GLOO, "-std=c++11", "-std=c++17"),
    Edit(_TENSORFLOW, "TF_LINKER_LIBS compatible17_gloo", "TF_LINKER_LIBS gloo"),
    Edit("CMakeLists.txt", "(DEFINED Tensorflow_CXX17 AND Tensorflow_CXX17)", "FALSE"),
    # CMake 4 refuses so old a minimum version.
    Edit(_GLOO, "VERSION 2.8.12 FATAL_ERROR)", "VERSION 3.5)\nset(CMAKE_CXX_STANDARD 17)"),
    # These ops use XLA internals that are gone, so Horovod cannot reduce inside an XLA function.
    Edit(_TENSORFLOW, "tensorflow/xla_mpi_ops.cc", "tensorflow/mpi_ops.cc"),
    # The context that carries the tensors ignores the chosen interface, and takes the host name's.
    Edit(
        "horovod/common/gloo/gloo_context.cc",
        "}\n\n  attr device_attr;\n  device_attr.iface = gloo_iface_;",
        "}\n\n  attr device_attr;\n  device_attr.iface = global_context.gloo_iface_;",
    ),
    # The timeline's writer would spin on a core for the rest of the run.
    Edit(
        "horovod/common/timeline.cc",
        "std::this_thread::yield();",
        "std::this_thread::sleep_for(std::chrono::milliseconds(5));",
    ),
    # Any nvcc on the PATH would otherwise turn CUDA on in a CPU build.
    Edit(
        "cmake/Modules/FindPytorch.cmake",
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
        "set(Pytorch_CUDA ${HAVE_CUDA})",
    ),
    # Debug information doubles the build time. GCC 13 no longer includes these headers implicitly.
    Edit(
        "CMakeLists.txt",
        'string(REPLACE "-O2" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO'
        ' "${CMAKE_CXX_FLAGS_RELWITHDEBINFO}")',
        'set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG -w")\n'
        'add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:SHELL:'
        '-include cstdint -include array -include stdexcept>")',
    ),
)

NCCL_EDITS = (
    # CUDA 13's headers need C++17.
    Edit("horovod/common/ops/cuda/CMakeLists.txt", "CUDA_STANDARD 11)", "CUDA_STANDARD 17)"),
    # NCCL's wheel has no libnccl.so beside libnccl.so.2.
    Edit("cmake/Modules/FindNCCL.cmake", 'NCCL_LIBNAME "nccl")', "NCCL_LIBNAME nccl libnccl.so.2)"),
    # TensorFlow has moved this header, and no longer exports the function.
    Edit(_TF_OPS, "GpuStreamHandle AsGpuStreamValue(Stream* stream);", ""),
    Edit(
        _TF_OPS,
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        '#include "xla/stream_executor/stream.h"\n'
        "namespace stream_executor::gpu {\n"
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}}",
    ),
)
