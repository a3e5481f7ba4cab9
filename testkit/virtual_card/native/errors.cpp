// Error codes, and the faults that a test plants.
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "card.h"

namespace {

thread_local cudaError_t last_error = cudaSuccess;
std::atomic<cudaError_t> sticky_error = cudaSuccess;

void log(const std::string& line) { fprintf(stderr, "virtual card: %s\n", line.c_str()); }

const char* describe(int error) {
    switch (error) {
        case cudaSuccess: return "no error";
        case cudaErrorInvalidValue: return "invalid argument";
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorInsufficientDriver: return "CUDA driver version is insufficient for CUDA runtime version";
        case cudaErrorNoKernelImageForDevice: return "no kernel image is available for execution on the device";
        case cudaErrorSymbolNotFound: return "named symbol not found";
        case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
        case cudaErrorSystemDriverMismatch: return "system has unsupported display driver / cuda driver combination";
        case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
        case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
        default: return "refused by the virtual card";
    }
}

}  // namespace

std::recursive_mutex& state_mutex() {
    static auto* mutex = new std::recursive_mutex;  // never destroyed: torch calls in while the process exits
    return *mutex;
}

cudaError_t report(cudaError_t error) { return last_error = error; }

cudaError_t refuse(cudaError_t error, const std::string& why) {
    log(why);
    return report(error);
}

void fault_device(const std::string& why) {
    log(why);
    sticky_error = cudaErrorIllegalAddress;
}

cudaError_t device_status() { return sticky_error; }

bool is_planted(const char* fault) { return access((machine().folder + "/" + fault).c_str(), F_OK) == 0; }
bool take_planted(const char* fault) { return unlink((machine().folder + "/" + fault).c_str()) == 0; }

extern "C" {

// Every function that torch or CuPy imports and that no file here defines comes to this one: see build.py.
int virtual_card_lacks(const char* function) {
    return refuse(cudaErrorNotSupported, std::string(function) + " is not implemented");
}

cudaError_t cudaPeekAtLastError() { return last_error ? last_error : device_status(); }

cudaError_t cudaGetLastError() {
    cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

const char* cudaGetErrorString(cudaError_t error) { return describe(error); }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }

// The driver's codes are the same numbers as the runtime's.
CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = describe(error);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult, const char** name) {
    *name = "CUDA_ERROR";
    return CUDA_SUCCESS;
}

}
