"""The parts of XLA's foreign function interface that kernels use, from `xla/ffi/api/c_api.h` in jaxlib."""

from ctypes import c_int32, c_int64, c_void_p

from jaxrnn.backends.cpu.builder import structure

API_VERSION = 0, 3  # the oldest that supported jaxlibs ship; later ones only append to these structures
METADATA_EXTENSION = 1

_HEADER = {"struct_size": c_int64, "extension_start": c_void_p}

Version = structure("Version", **_HEADER, major_version=c_int32, minor_version=c_int32)
Metadata = structure("Metadata", struct_size=c_int64, api_version=Version, traits=c_int32)
MetadataExtension = structure("MetadataExtension", struct_size=c_int64, type=c_int32, next=c_void_p, metadata=c_void_p)
Buffer = structure("Buffer", **_HEADER, dtype=c_int32, data=c_void_p, rank=c_int64, dims=c_void_p)
Buffers = structure("Buffers", **_HEADER, size=c_int64, types=c_void_p, items=c_void_p)
CallFrame = structure("CallFrame", **_HEADER, api=c_void_p, ctx=c_void_p, stage=c_int32, args=Buffers, rets=Buffers)
ScheduleArgs = structure("ScheduleArgs", **_HEADER, ctx=c_void_p, task=c_void_p, data=c_void_p)
DestroyArgs = structure("DestroyArgs", **_HEADER, error=c_void_p)

_FUNCTIONS = (
    "error_create",
    "error_message",
    "error_destroy",
    "handler_register",
    "stream_get",
    "type_register",
    "context_get",
    "state_set",
    "state_get",
    "memory_allocate",
    "memory_free",
    "schedule",
)
Api = structure("Api", **_HEADER, api_version=Version, internal_api=c_void_p, **dict.fromkeys(_FUNCTIONS, c_void_p))
