// A libamdhip64 with two devices. It hands loads and launches to the test, which checks them.
#include <cstddef>
#include <cstring>

// The parts of hipDeviceProp_tR0600 that twin8 reads, at their offsets in HIP's ABI.
struct Properties {
  char name[256];
  char before_units[388 - 256];
  int multiProcessorCount;
  char before_arch[1160 - 392];
  char gcnArchName[256];
};

static thread_local int current_device, last_error;

static int remember(int error) { return error ? last_error = error : 0; }

extern "C" {

int (*on_load)(const void* image, void** module);
int (*on_get_function)(void* module, const char* name);
int (*on_launch)(void* function, const unsigned* shape, void* stream, const void* arguments,
                 std::size_t bytes);

int hipGetDeviceCount(int* count) { return *count = 2, 0; }
int hipGetDevice(int* device) { return *device = current_device, 0; }
int hipSetDevice(int device) { return device < 2 ? (current_device = device, 0) : remember(101); }
int hipPeekAtLastError() { return last_error; }

int hipGetLastError() {
  const int error = last_error;
  last_error = 0;
  return error;
}

const char* hipGetErrorString(int) { return "the stand-in's own words"; }

int hipGetDevicePropertiesR0600(Properties* properties, int device) {
  if (device >= 2) return remember(101);
  std::strcpy(properties->name, device ? "AMD Instinct MI300A" : "AMD Instinct MI300X");
  std::strcpy(properties->gcnArchName, "gfx942:sramecc+:xnack-");
  properties->multiProcessorCount = device ? 228 : 304;
  return 0;
}

int hipModuleLoadData(void** module, const void* image) { return remember(on_load(image, module)); }

int hipModuleGetFunction(void** function, void* module, const char* name) {
  *function = module;
  return remember(on_get_function(module, name));
}

int hipModuleLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                          void* stream, void** params, void** extra) {
  if (params || !extra || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4] != (void*)3) {
    return remember(1);
  }
  const unsigned shape[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared};
  return remember(on_launch(function, shape, stream, extra[1], *(std::size_t*)extra[3]));
}

// Graphs. Each handle has its own value, and a call that gets another fails.
static void *const kStream = (void*)0x7000'0000'3000, *const kNodes = (void*)16, *const kGraph = (void*)32;
int live_handles, graph_launches, capture_error;

int hipStreamCreateWithFlags(void** stream, unsigned flags) { return *stream = kStream, remember(flags != 1); }
int hipStreamBeginCapture(void* stream, int mode) { return remember(stream != kStream || mode != 2); }

int hipStreamEndCapture(void* stream, void** nodes) {
  if (capture_error || stream != kStream) return remember(capture_error ? capture_error : 1);
  return *nodes = kNodes, ++live_handles, 0;
}

int hipGraphInstantiateWithFlags(void** graph, void* nodes, unsigned long long) {
  return *graph = kGraph, ++live_handles, remember(nodes != kNodes);
}

int hipGraphLaunch(void* graph, void*) { return ++graph_launches, remember(graph != kGraph); }
int hipGraphDestroy(void* nodes) { return --live_handles, remember(nodes != kNodes); }
int hipGraphExecDestroy(void* graph) { return --live_handles, remember(graph != kGraph); }

}  // extern "C"
