from kvbaton.wire.v1 import generation_pb2 as _generation_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ("cache",)
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: CacheCursor
    def __init__(self, cache: _Optional[_Union[CacheCursor, _Mapping]] = ...) -> None: ...

class CacheCursor(_message.Message):
    __slots__ = ("log", "offset")
    LOG_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    log: int
    offset: int
    def __init__(self, log: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class CacheReport(_message.Message):
    __slots__ = ("start", "changes", "has_more")
    START_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    start: CacheCursor
    changes: _containers.RepeatedScalarFieldContainer[int]
    has_more: bool
    def __init__(self, start: _Optional[_Union[CacheCursor, _Mapping]] = ..., changes: _Optional[_Iterable[int]] = ..., has_more: bool = ...) -> None: ...

class SetRoleRequest(_message.Message):
    __slots__ = ("role",)
    ROLE_FIELD_NUMBER: _ClassVar[int]
    role: str
    def __init__(self, role: _Optional[str] = ...) -> None: ...

class SetPausedRequest(_message.Message):
    __slots__ = ("paused",)
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    paused: bool
    def __init__(self, paused: bool = ...) -> None: ...

class ResetPrefixCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StageWeightsRequest(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...

class SwapWeightsRequest(_message.Message):
    __slots__ = ("weights",)
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    weights: str
    def __init__(self, weights: _Optional[str] = ...) -> None: ...

class NodeInfo(_message.Message):
    __slots__ = ("role", "state", "pid", "http_port", "fabric_address", "config_digest", "max_model_len", "max_num_seqs", "pages_total", "pages_in_use", "page_size", "caches_prefixes", "weights", "broken_paths", "load", "fixes_placement", "current_role", "version", "paused", "updating", "has_requests", "staged_weights", "cache", "pulls", "host_pages_total")
    class BrokenPathsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    HTTP_PORT_FIELD_NUMBER: _ClassVar[int]
    FABRIC_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    PAGES_TOTAL_FIELD_NUMBER: _ClassVar[int]
    PAGES_IN_USE_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    CACHES_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BROKEN_PATHS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    FIXES_PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    CURRENT_ROLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    HAS_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    STAGED_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    PULLS_FIELD_NUMBER: _ClassVar[int]
    HOST_PAGES_TOTAL_FIELD_NUMBER: _ClassVar[int]
    role: str
    state: str
    pid: int
    http_port: int
    fabric_address: str
    config_digest: str
    max_model_len: int
    max_num_seqs: int
    pages_total: int
    pages_in_use: int
    page_size: int
    caches_prefixes: bool
    weights: str
    broken_paths: _containers.ScalarMap[str, str]
    load: LoadReport
    fixes_placement: bool
    current_role: str
    version: str
    paused: bool
    updating: bool
    has_requests: bool
    staged_weights: str
    cache: CacheReport
    pulls: bool
    host_pages_total: int
    def __init__(self, role: _Optional[str] = ..., state: _Optional[str] = ..., pid: _Optional[int] = ..., http_port: _Optional[int] = ..., fabric_address: _Optional[str] = ..., config_digest: _Optional[str] = ..., max_model_len: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., pages_total: _Optional[int] = ..., pages_in_use: _Optional[int] = ..., page_size: _Optional[int] = ..., caches_prefixes: bool = ..., weights: _Optional[str] = ..., broken_paths: _Optional[_Mapping[str, str]] = ..., load: _Optional[_Union[LoadReport, _Mapping]] = ..., fixes_placement: bool = ..., current_role: _Optional[str] = ..., version: _Optional[str] = ..., paused: bool = ..., updating: bool = ..., has_requests: bool = ..., staged_weights: _Optional[str] = ..., cache: _Optional[_Union[CacheReport, _Mapping]] = ..., pulls: bool = ..., host_pages_total: _Optional[int] = ...) -> None: ...

class LoadReport(_message.Message):
    __slots__ = ("backlog_tokens", "step_tokens", "token_seconds", "link_token_seconds", "fullness", "role_seconds", "step_overhead", "stream_seconds")
    BACKLOG_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LINK_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FULLNESS_FIELD_NUMBER: _ClassVar[int]
    ROLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_OVERHEAD_FIELD_NUMBER: _ClassVar[int]
    STREAM_SECONDS_FIELD_NUMBER: _ClassVar[int]
    backlog_tokens: int
    step_tokens: int
    token_seconds: float
    link_token_seconds: float
    fullness: float
    role_seconds: float
    step_overhead: float
    stream_seconds: float
    def __init__(self, backlog_tokens: _Optional[int] = ..., step_tokens: _Optional[int] = ..., token_seconds: _Optional[float] = ..., link_token_seconds: _Optional[float] = ..., fullness: _Optional[float] = ..., role_seconds: _Optional[float] = ..., step_overhead: _Optional[float] = ..., stream_seconds: _Optional[float] = ...) -> None: ...

class Commands(_message.Message):
    __slots__ = ("submits", "cancels")
    SUBMITS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    submits: _containers.RepeatedCompositeFieldContainer[Submit]
    cancels: _containers.RepeatedCompositeFieldContainer[Cancel]
    def __init__(self, submits: _Optional[_Iterable[_Union[Submit, _Mapping]]] = ..., cancels: _Optional[_Iterable[_Union[Cancel, _Mapping]]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("request", "prompt", "sampling", "prefiller", "first_sample", "output", "request_id", "adapter", "images", "weights", "head", "streams_prompt_logprobs", "traceparent", "continues_call", "cache_scope", "holder", "prefetch")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    PREFILLER_FIELD_NUMBER: _ClassVar[int]
    FIRST_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    STREAMS_PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_CALL_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    request: int
    prompt: _containers.RepeatedScalarFieldContainer[int]
    sampling: _generation_pb2.Sampling
    prefiller: str
    first_sample: int
    output: _containers.RepeatedScalarFieldContainer[int]
    request_id: str
    adapter: Adapter
    images: _containers.RepeatedCompositeFieldContainer[Image]
    weights: str
    head: int
    streams_prompt_logprobs: bool
    traceparent: str
    continues_call: bool
    cache_scope: bytes
    holder: Holder
    prefetch: bool
    def __init__(self, request: _Optional[int] = ..., prompt: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[_generation_pb2.Sampling, _Mapping]] = ..., prefiller: _Optional[str] = ..., first_sample: _Optional[int] = ..., output: _Optional[_Iterable[int]] = ..., request_id: _Optional[str] = ..., adapter: _Optional[_Union[Adapter, _Mapping]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., weights: _Optional[str] = ..., head: _Optional[int] = ..., streams_prompt_logprobs: bool = ..., traceparent: _Optional[str] = ..., continues_call: bool = ..., cache_scope: _Optional[bytes] = ..., holder: _Optional[_Union[Holder, _Mapping]] = ..., prefetch: bool = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("address", "tokens")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    address: str
    tokens: int
    def __init__(self, address: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("data", "edge", "tiles")
    DATA_FIELD_NUMBER: _ClassVar[int]
    EDGE_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    edge: int
    tiles: int
    def __init__(self, data: _Optional[bytes] = ..., edge: _Optional[int] = ..., tiles: _Optional[int] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("path", "digest")
    PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    path: str
    digest: str
    def __init__(self, path: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("request", "sample")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    request: int
    sample: int
    def __init__(self, request: _Optional[int] = ..., sample: _Optional[int] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("tokens", "failures", "progressing", "prompt_logprobs", "prefetched", "crowded")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    PROGRESSING_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PREFETCHED_FIELD_NUMBER: _ClassVar[int]
    CROWDED_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    progressing: _containers.RepeatedScalarFieldContainer[int]
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[PromptLogprobs]
    prefetched: _containers.RepeatedCompositeFieldContainer[Prefetched]
    crowded: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., progressing: _Optional[_Iterable[int]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[PromptLogprobs, _Mapping]]] = ..., prefetched: _Optional[_Iterable[_Union[Prefetched, _Mapping]]] = ..., crowded: _Optional[_Iterable[int]] = ...) -> None: ...

class Prefetched(_message.Message):
    __slots__ = ("request", "is_whole")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    IS_WHOLE_FIELD_NUMBER: _ClassVar[int]
    request: int
    is_whole: bool
    def __init__(self, request: _Optional[int] = ..., is_whole: bool = ...) -> None: ...

class PromptLogprobs(_message.Message):
    __slots__ = ("request", "start", "rows")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    request: int
    start: int
    rows: _containers.RepeatedCompositeFieldContainer[_generation_pb2.Logprobs]
    def __init__(self, request: _Optional[int] = ..., start: _Optional[int] = ..., rows: _Optional[_Iterable[_Union[_generation_pb2.Logprobs, _Mapping]]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("request", "sample", "token_id", "finish_reason", "logprobs", "prompt_logprobs", "is_stop_token", "cached_tokens")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    IS_STOP_TOKEN_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    request: int
    sample: int
    token_id: int
    finish_reason: _generation_pb2.FinishReason
    logprobs: _generation_pb2.Logprobs
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[_generation_pb2.Logprobs]
    is_stop_token: bool
    cached_tokens: int
    def __init__(self, request: _Optional[int] = ..., sample: _Optional[int] = ..., token_id: _Optional[int] = ..., finish_reason: _Optional[_Union[_generation_pb2.FinishReason, str]] = ..., logprobs: _Optional[_Union[_generation_pb2.Logprobs, _Mapping]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[_generation_pb2.Logprobs, _Mapping]]] = ..., is_stop_token: bool = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("request", "code", "message")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    request: int
    code: int
    message: str
    def __init__(self, request: _Optional[int] = ..., code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
