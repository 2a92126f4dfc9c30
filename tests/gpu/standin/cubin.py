"""Read from a cubin, which is an ELF file, where each kernel expects its arguments."""

import ctypes
import struct

_SIZED, _PARAMETER_INFO = 4, 0x17


def image_at(address):
    header = ctypes.string_at(address, 64)
    if header[:4] != b"\x7fELF":
        return None
    programs, sections = struct.unpack_from("<QQ", header, 32)
    program_size, program_count, section_size, section_count = struct.unpack_from("<4H", header, 54)
    ends = (programs + program_size * program_count, sections + section_size * section_count)
    return ctypes.string_at(address, max(ends))


def _sections(image):
    (table,), (size, count, names) = (
        struct.unpack_from("<Q", image, 40),
        struct.unpack_from("<3H", image, 58),
    )
    headers = [struct.unpack_from("<I20xQQ", image, table + size * i) for i in range(count)]
    strings = image[headers[names][1] :]
    for name, start, length in headers:
        yield strings[name : strings.index(0, name)].decode(), image[start : start + length]


def parameter_layouts(image):
    """For each kernel's name, the (offset, size) of its parameters in order."""
    layouts = {}
    for name, content in _sections(image):
        if name.startswith(".nv.info."):
            found, at = {}, 0
            while at < len(content):
                form, attribute, length = struct.unpack_from("<BBH", content, at)
                if attribute == _PARAMETER_INFO:
                    ordinal, offset, flags = struct.unpack_from("<4xHHI", content, at + 4)
                    found[ordinal] = (offset, flags >> 18)
                at += 4 + length * (form == _SIZED)
            layouts[name.removeprefix(".nv.info.")] = [found[i] for i in range(len(found))]
    return layouts
