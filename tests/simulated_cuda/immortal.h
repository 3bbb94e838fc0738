/* Globals that outlive the process's exit handlers. */
#ifndef SIMULATED_CUDA_IMMORTAL_H
#define SIMULATED_CUDA_IMMORTAL_H

#include <cstdlib>
#include <new>

namespace simulated {

/* Makes a global that is never destroyed, because threads may call in while the process exits. */
template <class T> T &immortal() noexcept {
    T *object = new (std::nothrow) T();
    if (!object) abort();
    return *object;
}

} // namespace simulated

#endif
