// Stops the Go core at the end of the process.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "shim.h"

namespace torchtpu {

namespace {

int (*stop_core)(int);

// A compile cannot be stopped, and would crash once the plugin's static destructors had run, so the
// core may ask to leave before those.
void stop_and_leave(int status, void*) {
  if (is_forked()) return;
  // Python's faulthandler has by now freed this thread's signal stack, on which Go counts.
  std::thread([&] { status = stop_core(status & 0xff); }).join();
  if (status >= 0) {
    std::fflush(nullptr);
    _exit(status);
  }
}

}  // namespace

// The last handler to be registered runs first, and the plugin registers destructors whenever it
// first compiles something. So ours is registered only once Python has shut down, with all the exit
// handlers of the script. `after_python` is Py_AtExit.
TORCHTPU_EXPORT void torchtpu_stop_at_exit(int (*stop)(int), void* after_python) {
  stop_core = stop;
  reinterpret_cast<int (*)(void (*)())>(after_python)([] { on_exit(stop_and_leave, nullptr); });
}

}  // namespace torchtpu
