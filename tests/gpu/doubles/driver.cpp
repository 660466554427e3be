// A test double for libcuda with an Orin's limits, for the real cuda-bindings to call. Device memory is host memory.
// Work is queued until its stream is synchronized, so a missing synchronization gives incorrect values.
// A "cubin" is the path of a library built with device.h.
#include "fibers.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string>

using Work = std::vector<std::function<void()>>;
using Entry = int (*)(void**);
struct Stream { Work queued, *capture = nullptr; bool invalidated = false, faulted = false; };
struct Function { Entry invoke; unsigned shared_limit = 48 << 10; };

enum {
    OK = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, TOO_LARGE = 720,
    CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901,
};
static int multiprocessors = 8, shared_bytes = 163 << 10;
static thread_local int context_depth;

static int submit(Stream* stream, std::function<void()> work) {
    if (!context_depth) return INVALID_CONTEXT;
    if (stream->invalidated) return CAPTURE_INVALIDATED;
    (stream->capture ? *stream->capture : stream->queued).push_back(work);
    return OK;
}

static int launch(Function* function, fibers::Launch shape, Stream* stream, void*** arguments) {
    if (shape.shared_bytes > function->shared_limit || shape.threads > 1024 || shape.threads % 32) return INVALID_VALUE;
    if (shape.cooperative && int(shape.grid.x * shape.grid.y) > multiprocessors) return TOO_LARGE;
    std::vector<void*> values;
    for (int i = 0; i < function->invoke(nullptr); ++i) values.push_back(*arguments[i]);
    return submit(stream, [=]() mutable {
        stream->faulted |= !fibers::run_grid(shape, [&] { function->invoke(values.data()); });
    });
}

extern "C" {
int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuDeviceGet(int* device, int) { return *device = 0, OK; }
int cuDeviceGetName(char* name, int size, int) { return std::strncpy(name, "Emulated Orin", size), OK; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
    return *value = std::map<int, int>{{16, multiprocessors}, {75, 8}, {76, 7}, {97, shared_bytes}}.at(attribute), OK;
}
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = new char, OK; }
int cuCtxPushCurrent(void*) { return ++context_depth, OK; }
int cuCtxPopCurrent(void** context) { return *context = nullptr, context_depth-- ? OK : INVALID_CONTEXT; }

int cuMemAlloc(void** address, size_t size) {
    if (!context_depth || !size) return context_depth ? INVALID_VALUE : INVALID_CONTEXT;
    *address = std::memset(std::malloc(size), 0xCD, size);
    return loads::allocations[static_cast<char*>(*address)] = size, OK;
}
int cuMemAllocHost(void** address, size_t size) { return cuMemAlloc(address, size); }
int cuMemFree(void*) { return OK; }  // queued work may still use it, and a real driver waits for that
int cuMemFreeHost(void*) { return OK; }
int cuMemcpyDtoH(void* to, void* from, size_t size) { return std::memcpy(to, from, size), OK; }
int cuMemcpyHtoDAsync(void* to, void* from, size_t size, Stream* s) { return submit(s, [=] { std::memcpy(to, from, size); }); }
int cuMemcpyDtoHAsync(void* to, void* from, size_t size, Stream* s) { return cuMemcpyHtoDAsync(to, from, size, s); }
int cuMemsetD8Async(void* to, unsigned char byte, size_t size, Stream* s) { return submit(s, [=] { std::memset(to, byte, size); }); }

int cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, OK; }
int cuStreamDestroy(Stream* stream) { return delete stream, OK; }
int cuStreamSynchronize(Stream* stream) {
    if (stream->capture) return stream->invalidated = true, CAPTURE_UNSUPPORTED;
    for (auto& work : std::exchange(stream->queued, {})) work();
    return stream->faulted ? ILLEGAL_ADDRESS : OK;
}
int cuStreamBeginCapture(Stream* stream, int) { return stream->capture = new Work, OK; }
int cuStreamEndCapture(Stream* stream, Work** graph) {
    *graph = std::exchange(stream->capture, nullptr);
    return std::exchange(stream->invalidated, false) ? CAPTURE_INVALIDATED : OK;
}
int cuGraphInstantiateWithFlags(Work** executable, Work* graph, unsigned long long) { return *executable = new Work(*graph), OK; }
int cuGraphDestroy(Work* graph) { return delete graph, OK; }
int cuGraphExecDestroy(Work* executable) { return delete executable, OK; }
int cuGraphLaunch(Work* executable, Stream* stream) { return submit(stream, [all = *executable] { for (auto& work : all) work(); }); }

int cuModuleLoadData(void** module, const char* path) { return (*module = dlopen(path, RTLD_NOW)) ? OK : NOT_FOUND; }
int cuModuleGetFunction(Function** function, void* module, const char* name) {
    *function = new Function{reinterpret_cast<Entry>(dlsym(module, (std::string("enter_") + name).c_str()))};
    return (*function)->invoke ? OK : NOT_FOUND;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
    return function->shared_limit = value, attribute == 8 && value <= shared_bytes ? OK : INVALID_VALUE;
}
int cuLaunchKernel(Function* f, unsigned x, unsigned y, unsigned, unsigned threads, unsigned, unsigned, unsigned shared,
                   Stream* stream, void*** arguments, void**) {
    return launch(f, {{x, y}, threads, shared, false}, stream, arguments);
}
int cuLaunchCooperativeKernel(Function* f, unsigned x, unsigned y, unsigned, unsigned threads, unsigned, unsigned,
                              unsigned shared, Stream* stream, void*** arguments) {
    return launch(f, {{x, y}, threads, shared, true}, stream, arguments);
}

// For emulator.py and the TensorRT double.
int queue_callback(Stream* stream, void (*callback)()) { return submit(stream, callback); }
void set_limits(int count, int bytes) { multiprocessors = count, shared_bytes = bytes; }
long long pop_loaded_bytes() { return loads::total_bytes.exchange(0); }

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, void*) {
    return *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name), OK;
}
}
