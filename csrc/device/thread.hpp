#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>

namespace rondel {

// A thread of the core. It inherits a mask that leaves signals to Python's threads.
template <class Function>
std::thread start_thread(const char* name, Function function) {
  sigset_t all, before;
  sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread(std::move(function));
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace rondel
