// Stops the Go core at the end of the process.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "shim.h"

namespace torchtpu {

// The last handler to be registered runs first, and by then Python has shut down in order, with all
// the exit handlers of the script. A compile cannot be stopped, and would crash once the plugin's
// static destructors had run, so the core may ask to leave before those.
TORCHTPU_EXPORT void torchtpu_stop_at_exit(int (*stop)(int)) {
  on_exit(
      [](int status, void* stop) {
        if (is_forked()) return;
        // Python's faulthandler has by now freed this thread's signal stack, on which Go counts.
        std::thread([&] { status = reinterpret_cast<int (*)(int)>(stop)(status & 0xff); }).join();
        if (status >= 0) {
          std::fflush(nullptr);
          _exit(status);
        }
      },
      reinterpret_cast<void*>(stop));
}

}  // namespace torchtpu
