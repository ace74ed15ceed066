"""Builds the seccomp filter for what namespaces leave open.

That is the user's kernel keyring, sockets that ignore network namespaces, memory that belongs to no process, new
namespaces with file systems of their own, and access to another process's memory.
"""

import errno
import platform
import socket
import struct

from rlcore.sandbox.interface import SandboxError

# For each processor: its value in the kernel's audit.h, and its column in the tables of system call numbers below.
_ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_SOCKET = (41, 198)
_CLONE = (56, 220)
_REFUSED = {
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "unshare": (272, 97),
    "clone3": (435, 435),  # a filter cannot read its flags, and the C library falls back on `clone`
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "io_uring_setup": (425, 425),  # its operations bypass the filter
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "syslog": (103, 116),
}
_CLONE_NEWUSER = 0x10000000
_FIRST_X32_CALL = 0x40000000

# Classic BPF's opcodes, and the offsets of the fields of `struct seccomp_data`.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16


def seccomp_filter() -> bytes:
    """Returns the compiled filter for this processor, as bubblewrap's `--seccomp` reads it."""
    if platform.machine() not in _ARCHITECTURES:
        raise SandboxError(
            f"The local code sandbox needs an x86-64 or ARM64 processor, and this is {platform.machine()}.\n"
            "Set reward.sandbox_fusion.url to a SandboxFusion server."
        )
    architecture, column = _ARCHITECTURES[platform.machine()]
    allow = _instruction(_RETURN, 0x7FFF0000)
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        _instruction(_IF_EQUAL, architecture, skip_if_true=1),
        _fail_with(errno.ENOSYS),
        _instruction(_LOAD, _NUMBER),
        _instruction(_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_false=1),
        _fail_with(errno.ENOSYS),
    ]
    for numbers in _REFUSED.values():
        program += [_instruction(_IF_EQUAL, numbers[column], skip_if_false=1), _fail_with(errno.ENOSYS)]
    program += [
        _instruction(_IF_EQUAL, _SOCKET[column], skip_if_false=4),
        _instruction(_LOAD, _FIRST_ARGUMENT),
        _instruction(_IF_EQUAL, socket.AF_UNIX, skip_if_true=1),
        _fail_with(errno.ENETUNREACH),
        allow,
        _instruction(_IF_EQUAL, _CLONE[column], skip_if_false=3),
        _instruction(_LOAD, _FIRST_ARGUMENT),
        _instruction(_IF_ANY_BIT, _CLONE_NEWUSER, skip_if_false=1),
        _fail_with(errno.EPERM),
        allow,
    ]
    return b"".join(program)


def _instruction(opcode: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", opcode, skip_if_true, skip_if_false, operand)


def _fail_with(error_number: int) -> bytes:
    return _instruction(_RETURN, 0x00050000 | error_number)
