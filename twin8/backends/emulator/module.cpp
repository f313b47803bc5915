// The executor as a Python module.
#include "executor.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace py = pybind11;
using namespace twin8::host;

PYBIND11_MODULE(_executor, module) {
  module.attr("machine_version") = kMachineVersion;
  module.def(
      "execute",
      [](std::uintptr_t kernel, std::uintptr_t arguments, unsigned argument_bytes, unsigned blocks,
         unsigned threads, unsigned wave, unsigned shared_limit, bool reverse,
         std::vector<Range> buffers) {
        execute({reinterpret_cast<const Kernel*>(kernel), reinterpret_cast<const char*>(arguments),
                 argument_bytes, blocks, threads, wave, shared_limit, reverse, std::move(buffers)});
      },
      py::arg("kernel"), py::arg("arguments"), py::arg("argument_bytes"), py::arg("blocks"),
      py::arg("threads"), py::arg("wave"), py::arg("shared_limit"), py::arg("reverse"),
      py::arg("buffers"), py::call_guard<py::gil_scoped_release>());
}
