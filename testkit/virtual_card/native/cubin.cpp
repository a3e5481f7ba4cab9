// What a driver reads from a cubin, which is an ELF file: its architecture, and each kernel's parameters and limits.
#include <elf.h>

#include <algorithm>

#include "card.h"

namespace {

// A section `.nv.info.KERNEL` is a row of attributes. One of the sized format has `size` bytes of words behind it.
struct Attribute {
    uint8_t format, key;
    uint16_t size;
};
constexpr uint8_t SIZED_FORMAT = 4, MAX_THREADS = 0x05, PARAMETER = 0x17;
constexpr int RESERVED_SHARED = 1024;  // from sm_90 on, a kernel's shared section counts the system's bytes too

std::optional<std::string_view> find_section(const std::string& file, const std::string& name) {
    auto* header = reinterpret_cast<const Elf64_Ehdr*>(file.data());
    auto* sections = reinterpret_cast<const Elf64_Shdr*>(file.data() + header->e_shoff);
    const char* names = file.data() + sections[header->e_shstrndx].sh_offset;
    for (auto* section = sections; section < sections + header->e_shnum; section++)
        if (names + section->sh_name == name) return std::string_view(file.data() + section->sh_offset, section->sh_size);
    return {};
}

void read_attribute(const Attribute* attribute, KernelInfo& kernel) {
    auto* words = reinterpret_cast<const uint32_t*>(attribute + 1);
    if (attribute->key == MAX_THREADS) kernel.max_threads = words[0] * words[1] * words[2];
    if (attribute->key == PARAMETER) {
        size_t index = words[1] & 0xffff;
        kernel.parameters.resize(std::max(kernel.parameters.size(), index + 1));
        kernel.parameters[index] = {.offset = words[1] >> 16, .size = words[2] >> 18};
    }
}

}  // namespace

std::optional<Cubin> Cubin::read(const void* image) {
    if (memcmp(image, ELFMAG, SELFMAG)) return {};
    auto* header = static_cast<const Elf64_Ehdr*>(image);
    size_t size = std::max(header->e_phoff + header->e_phnum * header->e_phentsize,
                           header->e_shoff + header->e_shnum * header->e_shentsize);
    int arch = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
    return Cubin{std::string(static_cast<const char*>(image), size), arch};
}

std::optional<KernelInfo> Cubin::find(const std::string& name) const {
    auto attributes = find_section(bytes, ".nv.info." + name);
    if (!attributes) return {};
    KernelInfo kernel = {.code = *find_section(bytes, ".text." + name)};
    for (size_t at = 0; at < attributes->size(); at += sizeof(Attribute)) {
        auto* attribute = reinterpret_cast<const Attribute*>(attributes->data() + at);
        if (attribute->format != SIZED_FORMAT) continue;
        read_attribute(attribute, kernel);
        at += attribute->size;
    }
    if (auto shared = find_section(bytes, ".nv.shared." + name))
        kernel.static_shared = std::max<int>(0, shared->size() - RESERVED_SHARED * (arch >= 90));
    return kernel;
}
