// Runs kernels for qemu.py. The arguments are the shared memory's file descriptor, address and size, and the threads.
// A request is four lines (library, operation, implementation, bytes of arguments) and the arguments. A reply is a
// byte.
#include <sys/mman.h>

#include <iostream>

#include "host/command_list.h"

int main(int, char** argv) {
  void* const address = reinterpret_cast<void*>(std::stoull(argv[2]));
  const size_t bytes = std::stoull(argv[3]), guard_bytes = sysconf(_SC_PAGESIZE);
  if (mmap(address, bytes + guard_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != address ||
      mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, std::stoi(argv[1]), 0) != address)
    throw std::runtime_error("the shared memory's address is taken");

  strata::Queue queue(0, std::stoi(argv[4]), false, false);
  const auto next_line = [](std::string& line) { return bool(std::getline(std::cin, line)); };
  std::string library, operation, name, size;
  while (next_line(library) && next_line(operation) && next_line(name) && next_line(size)) {
    std::vector<char> arguments(std::stoul(size));
    std::cin.read(arguments.data(), arguments.size());
    strata::Call(strata::find_entry(library, operation, name), arguments.data(), arguments.size()).enqueue(queue);
    std::cout.put('.').flush();
  }
}
