#include "memory/imports.hpp"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <span>
#include <string>
#include <utility>

namespace rondel {
namespace {

struct Library {
  std::string suffix;
  std::uintptr_t base = 0;
  const Elf64_Dyn* dynamic = nullptr;
  // The loader has made these pages read-only, once it had filled them.
  std::uintptr_t sealed_start = 0, sealed_end = 0;

  std::uintptr_t entry(Elf64_Sxword tag) const {
    for (const Elf64_Dyn* each = dynamic; each->d_tag != DT_NULL; ++each)
      if (each->d_tag == tag) return each->d_un.d_val;
    return 0;
  }

  // Some loaders add the base to the addresses in the dynamic section, and others do not.
  template <class T>
  const T* table(Elf64_Sxword tag) const {
    const std::uintptr_t address = entry(tag);
    return reinterpret_cast<const T*>(address < base ? base + address : address);
  }
};

std::uintptr_t page_of(std::uintptr_t address) { return address / getpagesize() * getpagesize(); }

int describe_if_sought(dl_phdr_info* info, std::size_t, void* sought) {
  Library& library = *static_cast<Library*>(sought);
  if (!std::string_view(info->dlpi_name).ends_with(library.suffix)) return 0;
  library.base = info->dlpi_addr;
  for (const Elf64_Phdr& header : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
    const std::uintptr_t start = library.base + header.p_vaddr;
    if (header.p_type == PT_DYNAMIC) library.dynamic = reinterpret_cast<const Elf64_Dyn*>(start);
    if (header.p_type == PT_GNU_RELRO) {
      library.sealed_start = page_of(start);
      library.sealed_end = page_of(start + header.p_memsz);
    }
  }
  return 1;
}

bool write_slot(const Library& library, std::uintptr_t slot, void* value) {
  void* const page = reinterpret_cast<void*>(page_of(slot));
  const bool is_sealed = library.sealed_start <= slot && slot < library.sealed_end;
  if (is_sealed && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE) != 0) return false;
  __atomic_store_n(reinterpret_cast<void**>(slot), value, __ATOMIC_RELEASE);
  if (is_sealed) mprotect(page, getpagesize(), PROT_READ);
  return true;
}

}  // namespace

bool redirect_import(std::string_view file, std::string_view function, void* replacement) {
  Library library{.suffix = "/" + std::string(file)};
  if (dl_iterate_phdr(describe_if_sought, &library) == 0 || !library.dynamic) return false;
  const auto* symbols = library.table<Elf64_Sym>(DT_SYMTAB);
  const auto* names = library.table<char>(DT_STRTAB);
  bool is_redirected = false;
  for (const auto& [start, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const std::size_t count = library.entry(bytes) / sizeof(Elf64_Rela);
    for (const Elf64_Rela& relocation : std::span(library.table<Elf64_Rela>(start), count))
      if (function == names + symbols[ELF64_R_SYM(relocation.r_info)].st_name)
        is_redirected |= write_slot(library, library.base + relocation.r_offset, replacement);
  }
  return is_redirected;
}

}  // namespace rondel
