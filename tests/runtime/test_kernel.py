"""Ordinary source gives PyTorch's results on each backend, and compiles for each vendor."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import twin8
from examples import fused_rms_norm
from tests.support import ROOT, llvm_tool, python, require_toolchain
from twin8.common.errors import KernelError

with_kernels = pytest.mark.parametrize(
    "backend",
    ["gfx942", "sm_90", pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)
both_targets = pytest.mark.parametrize("target", ["gfx942", "sm_90"])

SOURCE = r"""
#include <cuda_runtime.h>
#include <cstdint>
#include <float.h>
#include <math.h>

// __global__ void axpy(int decoy) {}
/* extern "C" __global__ void
   transpose(double* decoy) { */
extern "C" __global__ void axpy(const float* __restrict__ x,  // the input, (with a comma
                                float* __restrict__ y, float a, int64_t n) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}

__global__ void transpose(const float*, float*, int, int);
__global__ void __launch_bounds__((16 * 16), 1)
transpose(const float* x, float* y, int rows, int cols) {
  __shared__ float tile[16][17];
  x += blockIdx.z * rows * cols, y += blockIdx.z * rows * cols;
  int row = blockIdx.y * 16 + threadIdx.y, col = blockIdx.x * 16 + threadIdx.x;
  if (row < rows && col < cols) tile[threadIdx.y][threadIdx.x] = x[row * cols + col];
  __syncthreads();
  row = blockIdx.y * 16 + threadIdx.x, col = blockIdx.x * 16 + threadIdx.y;
  if (row < rows && col < cols) y[col * rows + row] = tile[threadIdx.x][threadIdx.y];
}

namespace ops {
__global__ void places(int4* out) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] =
      make_int4(threadIdx.x, threadIdx.y, threadIdx.z, gridDim.z * 100 + blockIdx.z);
}
}

template <class T> __device__ T* dynamic() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

__global__ void reverse(float* x, int n) {
  extern __shared__ float staged[];
  static __shared__ float first;
  for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
  if (threadIdx.x == 0) first = x[0];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = dynamic<float>()[n - 1 - i] - first;
}

__global__ void histogram(const uint8_t* x, int* counts, int* most, float* total, size_t n) {
  __shared__ int own[256];
  for (int i = threadIdx.x; i < 256; i += blockDim.x) own[i] = 0;
  __syncthreads();
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    atomicAdd(&own[x[i]], 1);
    atomicMax(most, x[i]);
    atomicAdd(total, x[i]);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(counts + i, own[i]);
}

__constant__ float kSteps[2] = {0.5f, 2.0f};
__global__ void maths(const float* in, float* out) {
  const float x = in[threadIdx.x], y1 = kSteps[threadIdx.x % 2];
  const float all[] = {expf(x), __expf(x), exp(x), logf(x), log1pf(x), sqrtf(x), rsqrtf(x),
                       tanhf(x), erff(x), sinf(x), powf(x, y1), fmaxf(x, -INFINITY), min(x, 1.0f),
                       fabsf(-x), floorf(x), fmaf(x, x, y1), fminf(x, FLT_MAX) + isnan(x)};
  for (int i = 0; i < 17; ++i) out[i * blockDim.x + threadIdx.x] = all[i];
}

#define KERNEL(name, ...) __global__ void name(__VA_ARGS__)
KERNEL(scalars, double* out, bool flag, signed char small, double wide, unsigned short count,
       long long large, const void* optional) {
  out[0] = flag, out[1] = small, out[2] = wide, out[3] = count, out[4] = large, out[5] = !optional;
}

__global__ void spills(float* x, int n) {
  float local[512];
  for (int i = 0; i < 512; ++i) local[i] = x[i];
  for (int i = 0; i < n; ++i) local[int(x[i]) & 511] += 1;
  x[0] = local[n];
}
"""
EVERYTHING = """
#include <hip/hip_runtime.h>
#include <climits>
typedef unsigned char uint8_t;
__host__ __device__ __forceinline__ float twice(float x) { return 2 * x; }
__device__ __noinline__ float thrice(float x) { return 3 * x; }
__global__ void everything(float* x, int32_t* n, uint64_t* wide) {
  __shared__ __align__(16) float s[16];
  constexpr float kLeast = -INFINITY;
  const float4 v = __ldg(reinterpret_cast<const float4*>(x));
  s[n[0]] = twice(v.x) + thrice(v.y) + __fdividef(v.z, v.w) + exp2f(v.x) + pow(v.x, 2) + abs(v.x);
  __syncthreads();
  __threadfence();
  atomicAdd(x, s[0] + max(n[0], 1) + __int_as_float(__float_as_int(v.x)) + isinf(v.x));
  atomicAdd(n, 1), atomicMax(n, 1), atomicMin(n, 1), atomicAnd(n, 1), atomicOr(n, 1);
  atomicXor(n, 1), atomicExch(n, 1), atomicCAS(n, 1, 2), atomicAdd(wide, 1ull);
  x[1] = kLeast, x[2] = NAN, x[3] = FLT_MAX, n[1] = INT_MAX;
}
"""
FILL = """
template <class T> __device__ T twice(T value) { return value + value; }
__global__ void fill(T* out, long long* numbers) {
  out[0] = twice(1.5f);
#if FLAG
  numbers[0] = 1-N;
#endif
  numbers[1] = LEAST, numbers[2] = sizeof(T);
}
"""


def kernel(name):
    return twin8.Kernel(SOURCE, name)


@with_kernels
def test_an_elementwise_kernel_with_blocks_that_are_not_whole_waves(backend):
    x, y = (backend.randn(1001, dtype=torch.float32, seed=seed) for seed in (0, 1))
    expected = y + 2 * x
    kernel("axpy")(x, y, 2, 1001, grid=11, block=100)
    assert torch.equal(y, expected)


@with_kernels
def test_a_shared_tile_in_a_three_dimensional_grid(backend):
    x = backend.randn(3, 37, 50, dtype=torch.float32)
    y = x.new_zeros(3, 50, 37)
    kernel("transpose")(x, y, 37, 50, grid=(4, 3, 3), block=[16, 16])
    assert torch.equal(y, x.mT)


@with_kernels
def test_three_dimensional_blocks_in_a_namespace(backend):
    out = torch.zeros(2, 6, 3, 4, 5, 4, dtype=torch.int32, device=backend.device)
    kernel("ops::places")(out, grid=(2, 3, 2), block=(5, 4, 3))
    layer, _, z, y, x = torch.meshgrid(*map(torch.arange, out.shape[:-1]), indexing="ij")
    assert out.tolist() == torch.stack([x, y, z, 200 + layer], -1).tolist()


@with_kernels
@pytest.mark.parametrize("n", [300, 12 * 1024, 15 * 1024], ids=["small", "48 KiB", "60 KiB"])
def test_dynamic_shared_memory(backend, n):
    x = backend.randn(n, dtype=torch.float32)
    expected = x.flip(0) - x[0]
    kernel("reverse")(x, n, grid=1, block=128, shared_bytes=4 * n)
    assert torch.equal(x, expected)


@with_kernels
def test_atomics_in_shared_and_global_memory(backend):
    x = torch.randint(200, (5000,), dtype=torch.uint8).to(backend.device)
    counts, most = backend.tensor([0] * 256, torch.int32), backend.tensor(0, torch.int32)
    total = backend.tensor(0)
    kernel("histogram")(x, counts, most, total, len(x), grid=3, block=96)
    assert counts.tolist() == x.bincount(minlength=256).tolist()
    assert (most.item(), total.item()) == (x.max().item(), x.sum().item())


@with_kernels
def test_float_maths(backend):
    x, out = torch.linspace(0.1, 3, 64).to(backend.device), backend.tensor([[0] * 64] * 17)
    kernel("maths")(x, out, grid=1, block=64)
    y = backend.tensor([0.5, 2] * 32)
    expected = [x.exp()] * 3 + [x.log(), x.log1p(), x.sqrt(), x.rsqrt(), x.tanh(), x.erf(), x.sin()]
    expected += [x**y, x, x.clamp(max=1), x, x.floor(), x * x + y, x]
    torch.testing.assert_close(out, torch.stack(expected))


@with_kernels
def test_scalars_and_none_reach_a_kernel_that_a_macro_declares(backend):
    out = backend.tensor([0] * 6, torch.float64)
    kernel("scalars")(out, True, -128, 0.1, 65535, -(2**40), None, grid=1, block=1)
    assert out.tolist() == [1, -128, 0.1, 65535, -(2**40), 1]


@with_kernels
@pytest.mark.parametrize(
    ("dtype", "flag"),
    [(torch.bfloat16, True), (torch.float16, False), (torch.int64, True), (torch.float64, True)],
)
def test_constants(backend, dtype, flag):
    out, numbers = backend.tensor([0], dtype), backend.tensor([0] * 3, torch.int64)
    twin8.Kernel(FILL, "fill", T=dtype, FLAG=flag, N=-5, LEAST=-(2**63))(
        out, numbers, grid=1, block=1
    )
    assert (out.item(), numbers.tolist()) == (3, [6 * flag, -(2**63), dtype.itemsize])


@with_kernels
def test_an_empty_grid_launches_nothing(backend):
    y = backend.tensor([1])
    kernel("axpy")(y, y, 1.0, 1, grid=(1, 0), block=1)
    assert y.item() == 1


@with_kernels
def test_a_path_includes_its_neighbours_and_sees_their_edits(backend, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/value.cuh").write_text("#pragma once\nconstexpr int kValue = 1;")
    (tmp_path / "inner/outer.cuh").write_text('  # include "value.cuh" // beside this file')
    (tmp_path / "put.cu").write_text(
        '#if 0\n#include "inner/value.cuh"\n#include "absent.cuh"\n#endif\n'
        '#include "inner/outer.cuh"\n#include "inner/value.cuh"\n'
        "__global__ void put(float* out) { *out = kValue; }"
    )
    out = backend.tensor(0)
    twin8.Kernel(tmp_path / "put.cu", "put")(out, grid=1, block=1)
    assert out.item() == 1
    (tmp_path / "inner/value.cuh").write_text("#pragma once\nconstexpr int kValue = 2;")
    twin8.Kernel(tmp_path / "put.cu", "put")(out, grid=1, block=1)
    assert out.item() == 2


@both_targets
@pytest.mark.parametrize(
    ("name", "shared_bytes"), [("axpy", 0), ("transpose", 16 * 17 * 4), ("ops::places", 0)]
)
def test_compile_reports_the_named_kernel_among_several(target, name, shared_bytes):
    require_toolchain(target)
    built = kernel(name).compile(target)
    assert built.binary.startswith(b"\x7fELF")
    assert (built.shared_bytes, built.scratch_bytes) == (shared_bytes, 0)
    assert 0 < built.registers < 40


@both_targets
def test_all_that_the_manual_lists_is_accepted_everywhere(target):
    require_toolchain(target)
    require_toolchain("emulator")
    everything = twin8.Kernel(EVERYTHING, "everything")
    assert everything.compile(target).shared_bytes >= 64
    x, n = torch.full((4,), 0.5), torch.zeros(2, dtype=torch.int32)
    with twin8.emulate(target):
        everything(x, n, torch.zeros(1, dtype=torch.uint64), grid=1, block=1)
    assert (x[1].item(), n[1].item()) == (-torch.inf, 2**31 - 1)


@both_targets
def test_kernels_of_one_name_or_of_internal_linkage_are_told_apart(target):
    require_toolchain(target)

    def body(size):
        return f"(int* x) {{ __shared__ int s[{size}]; s[*x] = 1; __syncthreads(); *x = s[0]; }}"

    source = f"""
    extern "C" __global__ void k{body(4)}
    namespace a {{ __global__ void k{body(8)} }}
    namespace {{ __global__ void k2{body(12)} }}
    static __global__ void k3{body(16)}
    """
    names = ("k", "a::k", "k2", "k3")
    sizes = [twin8.Kernel(source, name).compile(target).shared_bytes for name in names]
    assert sizes == [16, 32, 48, 64]


@both_targets
def test_compile_reports_scratch_memory(target):
    require_toolchain(target)
    assert kernel("spills").compile(target).scratch_bytes >= 512 * 4


@both_targets
@pytest.mark.parametrize("emulated", [False, True], ids=["compiled", "emulated"])
def test_a_compile_error_names_the_users_file_and_line(target, emulated, tmp_path):
    require_toolchain("emulator" if emulated else target)

    def build(source):
        broken = twin8.Kernel(source, "broken", N=1, T=torch.half)
        if not emulated:
            return broken.compile(target)
        with twin8.emulate(target):
            return broken(torch.zeros(1), grid=1, block=1)

    (tmp_path / "good.cuh").write_text("// one\n// two\n// three\n")
    (tmp_path / "bad.cuh").write_text("\n__device__ int f() { return first_typo; }\n")
    (tmp_path / "mine.cu").write_text(
        '#include "twin8.cuh"\n#include "bad.cuh"\n#if 0\n#include "good.cuh"\n#endif\n'
        "__global__ void broken(float* x) {\n  *x = second_typo;\n}"
    )
    with pytest.raises(KernelError, match=r"(?s)bad.cuh[:(]2\b.*first_typo.*mine.cu[:(]7\b"):
        build(tmp_path / "mine.cu")
    with pytest.raises(KernelError, match=r"broken.cu[:(]3\b.*typo"):
        build('#include "twin8.cuh"\n__global__ void broken(float* x) {\n  *x = typo;\n}')


@with_kernels
def test_threads_share_a_kernel(backend):
    reverse = kernel("reverse")

    def work(n):
        x = torch.arange(n, device=backend.device).float()
        on_cpu = backend.device.type == "cpu"
        with twin8.emulate(backend.name) if on_cpu else torch.no_grad():
            for _ in range(51):
                reverse(x, n, grid=1, block=32, shared_bytes=4 * n)
        return x.tolist()

    def expected(n):
        x = torch.arange(n).float()
        for _ in range(51):
            x = x.flip(0) - x[0]
        return x.tolist()

    sizes = range(100, 108)
    assert list(ThreadPoolExecutor(4).map(work, sizes)) == list(map(expected, sizes))


@with_kernels
def test_a_kernel_can_be_copied_after_it_ran(backend):
    axpy, y = kernel("axpy"), backend.tensor([1])
    axpy(y.clone(), y, 1, 1, grid=1, block=1)
    for each in (copy.deepcopy(axpy), pickle.loads(pickle.dumps(axpy))):
        each(y.clone(), y, 1, 1, grid=1, block=1)
    assert y.item() == 8


@with_kernels
def test_a_direct_launch_in_a_compiled_function_breaks_the_graph(backend):
    axpy = kernel("axpy")

    @torch.compile(backend="aot_eager")
    def function(x):
        y = x + 1
        axpy(x, y, 2.0, 2, grid=1, block=2)
        return y * 2

    assert function(backend.tensor([1, 2])).tolist() == [8, 14]


@pytest.mark.usefixtures("emulator")
def test_clang_builds_it_too(sources, monkeypatch):
    monkeypatch.setenv("CXX", llvm_tool("clang++"))
    x = torch.arange(70.0)
    with twin8.emulate("gfx942"):
        kernel("reverse")(x, 70, grid=1, block=64, shared_bytes=280)
        assert torch.equal(x, torch.arange(70.0).flip(0))
        with pytest.raises(KernelError, match="out-of-bounds 4-byte store"):
            kernel("reverse")(x, 70, grid=1, block=64, shared_bytes=276)


@pytest.mark.usefixtures("emulator")
def test_the_manuals_programs_run():
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)
    assert all("assert" in program for program in programs)
    assert len(programs) == 2
    exec("".join(programs), {})


@with_kernels
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_example_op_and_its_gradients(backend, compiled):
    x, weight, dy = (
        backend.randn(*shape, dtype=torch.float32, seed=seed).requires_grad_()
        for seed, shape in enumerate([(2, 3, 300), (300,), (2, 3, 300)])
    )

    def function(x, weight):
        return fused_rms_norm.rms_norm_silu(x + 1, weight, 1e-5) * 2

    if compiled:
        compiler = "inductor" if backend.name == "gpu" else "aot_eager"
        function = torch.compile(function, fullgraph=True, backend=compiler)
    got, want = function(x, weight), F.silu(F.rms_norm(x + 1, (300,), weight, 1e-5)) * 2
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y, (x, weight), dy)) for y in (got, want)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.heavy
@pytest.mark.usefixtures("emulator")
def test_the_example_runs_as_a_script():
    require_toolchain("gfx942")
    options = ("--emulate", "gfx942", "--compile", "gfx942")
    done = python("examples/fused_rms_norm.py", *options, PYTHONPATH=ROOT)
    assert "match PyTorch's" in done.stdout
    assert "backward on gfx942" in done.stdout
