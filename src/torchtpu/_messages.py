"""The records in the commands to the Go core and in its answers.

They are declared in cmd/libtorchtpu/commands.go, whose types explain their fields. The build fails
if these differ from those, and mypy holds their users to these.
"""

from typing import Any, NotRequired, TypedDict


class World(TypedDict):
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    metadata: str


class Host(TypedDict):
    environment: dict[str, str]
    plugins: dict[str, str]
    nvidia_folders: list[str]
    wheels: dict[str, str]
    onednn: str
    lapack: str
    threads: int
    jax_exporter: list[str]
    tpus: list[str]
    closed_tpus: int
    gpus: int
    world: NotRequired[World]
    version: str
    default_cache: str


class Choices(TypedDict, total=False):
    eager_mode: int
    precision: int
    padding: int
    dry: bool
    options: dict[str, str]
    scope: str


class Backend(TypedDict):
    name: str
    reason: str
    is_on_host: bool


class Chip(TypedDict):
    kind: str
    cores: int


class Properties(TypedDict):
    name: str
    total_memory: int
    place: list[int] | None


class Description(TypedDict):
    platform: str
    devices: list[Properties]
    verifies: bool


class CacheSummary(TypedDict):
    folder: str
    limit: int
    entries: int
    bytes: int
    removed: int
    damaged: list[str]


class Event(TypedDict):
    kind: str
    site: int
    cause: str
    count: int
    seconds: float


class Verdict(TypedDict):
    is_steady: bool | None
    changes: list[Event]


class Explanation(TypedDict):
    events: list[Event]
    verdict: Verdict


class Exported(TypedDict):
    module: str
    for_tpu: str
    dtypes: list[str]
    sizes: list[list[int]]
    donated: list[int]


class Interval(TypedDict):
    name: str
    is_launch: bool
    start: int
    end: int


class NodeFacts(TypedDict):
    id: int
    takes: list[int]
    device: str
    picks: bool
    is_view: bool
    writes: bool
    is_pure: bool


class Part(TypedDict):
    nodes: list[int]
    is_segment: bool
    inputs: list[int]
    written: list[int]
    needed: list[int]
    outputs: list[int]
    aliases: list[int]


class Script(TypedDict):
    recomputing: dict[str, int]
    command: str
    dry: bool
    raised: bool
    lines: list[str]
    parameter_dtypes: list[str]
    ranks: int
    distributed: bool
    host_seconds: list[float]


class Candidate(TypedDict):
    topology: str
    ranks: int
    price: float


class PlanRequest(TypedDict):
    candidates: list[Candidate]
    estimator: str


class PlanStatus(TypedDict):
    done: int
    total: int
    reports: list[dict[str, Any]] | None


class Server(TypedDict):
    model: str
    weights: int
    expert_weights: int
    active_experts: float
    head_weights: int
    other_weights: int
    layers: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    weight_size: int
    cache_size: int
    prompt_tokens: int
    answer_tokens: int
    most_requests: int


class Presentation(TypedDict):
    text: str
    html: str
    json: str
    passes: bool
