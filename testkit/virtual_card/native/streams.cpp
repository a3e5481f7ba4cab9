// Streams, events, capture and graphs.
//
// All streams share one queue, and its work runs only when the host waits for it. So a program that reads a result
// too early, or reuses a pinned buffer too early, always gets it wrong, where on a real card it might be lucky.
#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <set>
#include <utility>

#include "card.h"

// These complete the types that NVIDIA's headers leave opaque.

struct CUgraph_st {
    std::vector<Work> nodes;
    std::vector<void*> operands;
};

struct CUgraphExec_st {
    std::shared_ptr<CUgraph_st> graph;  // a replay in the queue outlives its handle
};

struct CUstream_st {
    cudaGraph_t graph = nullptr;  // while it captures
    cudaStreamCaptureMode mode;
    unsigned long long capture_id;
    bool is_spoilt;
};

struct CUevent_st {
    size_t place = 0;  // in the queue
    int polls = 0;
    bool is_captured = false;
    std::chrono::steady_clock::time_point time;
};

namespace {

constexpr size_t QUEUE_DEPTH = 1024;  // a real launch also blocks at some depth
// A caller that keeps polling an event is waiting for it. torch's allocators poll only now and then, and hold a
// lock under which queued Python code must not run.
constexpr int POLLS_OF_A_WAIT = 200;

auto& queue = *new std::deque<Work>;
std::atomic<size_t> queued = 0, finished = 0;
auto& running_mutex = *new std::recursive_mutex;
auto& capturing_streams = *new std::set<cudaStream_t>;
thread_local cudaStream_t own_capture = nullptr;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

void run_until(size_t place) {
    std::lock_guard<std::recursive_mutex> running(running_mutex);
    while (finished < place) {
        Work work;
        {
            LOCK_STATE;
            if (queue.empty()) return;
            work = std::move(queue.front());
            queue.pop_front();
        }
        if (!device_status()) work();
        finished++;
    }
}

cudaError_t check_waitable(cudaEvent_t event) {
    CHECK(forbid_in_capture("waiting for an event"));
    return event->is_captured ? refuse(cudaErrorCapturedEvent, "waiting for a captured event") : cudaSuccess;
}

cudaError_t capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                         cudaGraph_t* graph, const cudaGraphNode_t** dependencies, size_t* count) {
    cudaStreamIsCapturing(stream, status);
    if (is_capturing(stream) && id) *id = stream->capture_id;
    if (is_capturing(stream) && graph) *graph = stream->graph;
    if (dependencies) *dependencies = nullptr;
    if (count) *count = 0;
    return cudaSuccess;
}

}  // namespace

bool is_capturing(cudaStream_t stream) {
    LOCK_STATE;
    return capturing_streams.count(stream);
}

cudaError_t spoil_capture(cudaStream_t stream, const std::string& why) {
    stream->is_spoilt = true;
    return refuse(cudaErrorStreamCaptureUnsupported, why + " during a capture");
}

cudaError_t forbid_in_capture(const char* what) {
    LOCK_STATE;
    if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    for (cudaStream_t stream : capturing_streams) {
        bool is_own = stream == own_capture && stream->mode != cudaStreamCaptureModeRelaxed;
        bool is_global = thread_mode == cudaStreamCaptureModeGlobal && stream->mode == cudaStreamCaptureModeGlobal;
        if (is_own || is_global) return spoil_capture(stream, what);
    }
    return cudaSuccess;
}

cudaError_t submit(cudaStream_t stream, const std::string& what, Work work, std::vector<void*> operands) {
    CHECK(device_status());
    {
        LOCK_STATE;
        if (is_capturing(stream)) {
            if (is_planted("failing capture")) stream->is_spoilt = true;
            if (stream->is_spoilt) return report(cudaErrorStreamCaptureInvalidated);
            stream->graph->nodes.push_back(std::move(work));
            stream->graph->operands.insert(stream->graph->operands.end(), operands.begin(), operands.end());
            return cudaSuccess;
        }
        // This is stricter than CUDA, where such work runs once and is missing from the graph.
        if (own_capture) return spoil_capture(own_capture, what + " on another stream");
        queue.push_back(std::move(work));
        queued++;
    }
    if (queued - finished > QUEUE_DEPTH) finish_work();
    return cudaSuccess;
}

void finish_work() { run_until(queued); }

extern "C" {

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    *stream = new CUstream_st;
    return enter_context();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return device_status(); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    CHECK(enter_context());
    if (is_capturing(stream)) return spoil_capture(stream, "waiting for the stream");
    CHECK(forbid_in_capture("waiting for a stream"));
    finish_work();
    return device_status();
}

cudaError_t cudaDeviceSynchronize() {
    CHECK(enter_context());
    {
        LOCK_STATE;
        if (!capturing_streams.empty()) return spoil_capture(*capturing_streams.begin(), "waiting for the device");
    }
    finish_work();
    return device_status();
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    *event = new CUevent_st;
    return enter_context();
}

cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }  // it is kept, as the queue may still point to it

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    *event = {.place = queued + 1, .is_captured = is_capturing(stream)};
    return submit(stream, "an event", [event] { event->time = std::chrono::steady_clock::now(); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    CHECK(check_waitable(event));
    run_until(event->place);
    return device_status();
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    CHECK(check_waitable(event));
    CHECK(device_status());
    if (finished >= event->place) return cudaSuccess;
    return ++event->polls < POLLS_OF_A_WAIT ? report(cudaErrorNotReady) : cudaEventSynchronize(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (finished < start->place || finished < end->place) return report(cudaErrorNotReady);
    *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
    return device_status();
}

// Capture

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(thread_mode, *mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    static unsigned long long captures = 0;
    CHECK(device_status());
    LOCK_STATE;
    if (!stream || stream == cudaStreamLegacy || is_capturing(stream))
        return refuse(cudaErrorStreamCaptureUnsupported, "capturing the default stream, or one that captures already");
    *stream = {.graph = new CUgraph_st, .mode = mode, .capture_id = ++captures, .is_spoilt = false};
    capturing_streams.insert(own_capture = stream);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    LOCK_STATE;
    if (!own_capture || stream != own_capture)
        return refuse(cudaErrorStreamCaptureWrongThread, "ending a capture that this thread did not begin");
    capturing_streams.erase(std::exchange(own_capture, nullptr));
    *graph = stream->is_spoilt ? nullptr : stream->graph;
    return *graph ? cudaSuccess : report(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    *status = !is_capturing(stream) ? cudaStreamCaptureStatusNone
              : stream->is_spoilt   ? cudaStreamCaptureStatusInvalidated
                                    : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
    if (edges) *edges = nullptr;
    return capture_info(stream, status, id, graph, dependencies, count);
}
#else
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies, size_t* count) {
    return capture_info(stream, status, id, graph, dependencies, count);
}
#endif

// Graphs

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    *count = graph->nodes.size();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
    auto& nodes = (*executable)->graph->nodes;
    if (current_device() == 0 && is_planted("graph that loses a launch")) nodes.erase(nodes.begin());
    return device_status();
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    CHECK(forbid_in_capture("destroying a graph"));
    delete executable;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (own_capture) return spoil_capture(own_capture, "replaying a graph");
    bool faults = take_planted("illegal address");
    return submit(stream, "a graph", [faults, graph = executable->graph] {
        if (faults) return fault_device("the planted illegal address");
        for (void* operand : graph->operands)
            if (!find_allocation(operand)) return fault_device("a graph's kernel points to freed memory");
        for (const Work& node : graph->nodes)
            if (!device_status()) node();
    });
}

}
