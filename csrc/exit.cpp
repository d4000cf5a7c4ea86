// Ends the process while a plugin is still at work.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "shim.h"

namespace torchtpu {

// A compile cannot be stopped, and would crash once the plugin's static destructors had run. The
// last handler to be registered runs first, and by then Python has shut down in order.
TORCHTPU_EXPORT void torchtpu_exit_before_destructors() {
  on_exit(
      [](int status, void*) {
        std::fflush(nullptr);
        _exit(status);
      },
      nullptr);
}

}  // namespace torchtpu
