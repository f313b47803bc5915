// The executor as a Python module.
#include "executor.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace py = pybind11;
using namespace twin8::host;
using Pair = std::pair<unsigned, unsigned>;

PYBIND11_MODULE(_executor, module) {
  module.attr("machine_version") = kMachineVersion;
  module.def(
      "execute",
      [](std::uintptr_t kernel, std::uintptr_t arguments, unsigned argument_bytes, unsigned blocks,
         unsigned threads, unsigned wave, unsigned shared_limit, bool reverse,
         std::vector<Range> buffers, Pair grid_yz, Pair block_yz, std::uintptr_t attach,
         std::vector<SharedArray> shared_arrays, bool count_banks, bool pairs_lanes) {
        return execute(
            {reinterpret_cast<const Kernel*>(kernel), reinterpret_cast<const char*>(arguments),
             argument_bytes, {blocks, grid_yz.first, grid_yz.second},
             {threads, block_yz.first, block_yz.second}, wave, shared_limit, reverse,
             std::move(buffers), reinterpret_cast<Attach>(attach), std::move(shared_arrays),
             count_banks, pairs_lanes});
      },
      py::arg("kernel"), py::arg("arguments"), py::arg("argument_bytes"), py::arg("blocks"),
      py::arg("threads"), py::arg("wave"), py::arg("shared_limit"), py::arg("reverse"),
      py::arg("buffers"), py::arg("grid_yz") = Pair(1, 1), py::arg("block_yz") = Pair(1, 1),
      py::arg("attach") = 0, py::arg("shared_arrays") = std::vector<SharedArray>(),
      py::arg("count_banks") = false, py::arg("pairs_lanes") = false,
      py::call_guard<py::gil_scoped_release>());
}
