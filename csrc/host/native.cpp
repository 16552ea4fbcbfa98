// The two host paths that are too hot for Python: launching a kernel and waiting for its answer.
// The driver's entry points arrive as addresses, so this builds with no CUDA toolkit.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace py = pybind11;

namespace {

using Word = std::uint64_t;
using Clock = std::chrono::steady_clock;

using LaunchKernel = int (*)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, void* stream, void** parameters, void** extra);
using GetContext = int (*)(void** context);
using SetContext = int (*)(void* context);

// The driver copies as many bytes as the kernel declares, so both parameters are padded with zeros.
constexpr std::size_t kMaxFixedWords = 4096;
constexpr std::size_t kMaxCallWords = 256;

void unpack(const py::tuple& items, Word* words, std::size_t capacity) {
  const std::size_t count = items.size();
  if (count > capacity)
    throw py::value_error("a kernel parameter has " + std::to_string(count) +
                          " words, but at most " + std::to_string(capacity) + " fit");
  for (std::size_t i = 0; i < count; ++i) {
    words[i] = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(items.ptr(), i));
    if (words[i] == ~Word{0} && PyErr_Occurred()) throw py::error_already_set();
  }
}

class Launcher {
 public:
  Launcher(Word launch, Word function, unsigned blocks, unsigned threads, unsigned shared_bytes,
           const py::tuple& fixed, Word context, Word get_context, Word set_context)
      : launch_(reinterpret_cast<LaunchKernel>(launch)),
        function_(reinterpret_cast<void*>(function)),
        blocks_(blocks),
        threads_(threads),
        shared_bytes_(shared_bytes),
        fixed_(kMaxFixedWords),
        context_(reinterpret_cast<void*>(context)),
        get_context_(reinterpret_cast<GetContext>(get_context)),
        set_context_(reinterpret_cast<SetContext>(set_context)) {
    if (!launch || !function || (context && !(get_context && set_context)))
      throw py::value_error("a launcher needs non-null entry points");
    unpack(fixed, fixed_.data(), fixed_.size());
  }

  void call(Word stream, const py::tuple& items) {
    if (!function_) throw std::runtime_error("this kernel's module has been closed");
    Word words[kMaxCallWords] = {};
    unpack(items, words, kMaxCallWords);
    void* function = function_;
    int result;
    {
      // A launch blocks while the driver's queue is full, and a watchdog must still run then.
      py::gil_scoped_release released;
      result = launch_in_context(function, reinterpret_cast<void*>(stream), words);
    }
    if (result != 0)
      throw std::runtime_error("the kernel launch failed with CUDA error " +
                               std::to_string(result));
  }

  void close() { function_ = nullptr; }

 private:
  int launch_in_context(void* function, void* stream, Word* words) {
    void* previous = context_;
    if (context_) {
      if (int result = get_context_(&previous)) return result;
      if (previous != context_)
        if (int result = set_context_(context_)) return result;
    }
    void* parameters[] = {fixed_.data(), words};
    const int result = launch_(function, blocks_, 1, 1, threads_, 1, 1, shared_bytes_, stream,
                               parameters, nullptr);
    // The context is also the thread's current device, which is the caller's to choose.
    if (previous && previous != context_) set_context_(previous);
    return result;
  }

  LaunchKernel launch_;
  void* function_;
  unsigned blocks_, threads_, shared_bytes_;
  std::vector<Word> fixed_;
  void* context_;
  GetContext get_context_;
  SetContext set_context_;
};

Word load(Word address) {
  return __atomic_load_n(reinterpret_cast<const Word*>(address), __ATOMIC_ACQUIRE);
}

// Spins while the answer may be microseconds away, then leaves the core to others.
void back_off(double waited) {
  if (waited > 20e-3)
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  else if (waited > 200e-6)
    std::this_thread::yield();
}

bool wait_word(Word address, Word value, Word abort_address, double timeout) {
  constexpr double kSecondsPerSignalCheck = 0.05;
  if (load(address) == value) return true;
  const auto began = Clock::now();
  for (double waited = 0;;) {
    {
      py::gil_scoped_release released;
      for (const double until = waited + kSecondsPerSignalCheck; waited < until; back_off(waited)) {
        waited = std::chrono::duration<double>(Clock::now() - began).count();
        const bool over = !(waited < timeout) || (abort_address && load(abort_address));
        if (load(address) == value) return true;
        if (over) return false;
      }
    }
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
}

}  // namespace

PYBIND11_MODULE(native, module) {
  using py::arg;
  py::class_<Launcher>(module, "Launcher")
      .def(py::init<Word, Word, unsigned, unsigned, unsigned, const py::tuple&, Word, Word, Word>(),
           arg("launch"), arg("function"), arg("blocks"), arg("threads"), arg("shared_bytes"),
           arg("fixed"), arg("context") = 0, arg("get_context") = 0, arg("set_context") = 0)
      .def("__call__", &Launcher::call, arg("stream"), arg("words"))
      .def("close", &Launcher::close);
  module.def("wait_word", &wait_word, arg("address"), arg("value"), arg("abort_address"),
             arg("timeout"));
}
