"""What an operator can set. The same fields are the options of `actserve serve`, and their help."""

from dataclasses import dataclass
from pathlib import Path

from actserve_policy.errors import InvalidInput

MIB = 2**20
_RANGES = {
    "workers": (1, 1024),
    "threads": (1, 1024),
    "max_message_mib": (1, 2047),
    "max_body_mib": (1, 2047),
    "max_memory_mib": (32, 2**24),
    "max_batch_rows": (1, 2**24),
    "max_in_flight": (1, 2**20),
    "max_streams": (1, 2**20),
    "cached_versions": (0, 2**20),
    "max_connection_age": (1, 10**6),
    "drain": (0, 3600),
    "grace": (0, 3600),
    "decisions_percent": (0.001, 100),
    "decisions_max_days": (0.01, 36500),
    "decisions_flush": (0.01, 3600),
    "decisions_queue_mib": (1, 1024),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    models: str = "models"
    """The store: a folder, or a bucket as s3://, gs:// or az://BUCKET/PREFIX."""
    address: str = "127.0.0.1:50051"
    """HOST:PORT for gRPC. Port 0 picks a free one."""
    http_address: str | None = None
    """HOST:PORT for the JSON API. Default: none."""
    metrics_address: str | None = None
    """HOST:PORT for Prometheus's /metrics, and for /ready and /live. Default: none."""
    workers: int = 1
    """Processes that share the port."""
    threads: int | None = None
    """Threads that a worker computes on. Default: the CPU quota divided by the workers."""

    decisions: str | None = None
    """Log every decision and reward to this folder or bucket, as Parquet. Default: no log, and rewards are refused."""
    decisions_percent: float = 100
    """The share of episodes that the log keeps, each of them whole."""
    decisions_max_days: float | None = None
    """Delete the log's files once they are this old. Default: never."""
    decisions_no_merge: bool = False
    """Leave the log's files as they were written. Default: each closed hour is merged into a few files."""
    decisions_flush: float = 1
    """Seconds of decisions that make one file of the log. A server that is killed loses that much."""
    decisions_queue_mib: int = 64
    """What a worker keeps of decisions, and of rewards, that the log has not stored yet. More decisions are dropped."""

    tls_cert: Path | None = None
    """The server's certificate chain, in PEM. Turns TLS on."""
    tls_key: Path | None = None
    """The private key of --tls-cert, in PEM."""
    tls_client_ca: Path | None = None
    """Accept only clients with a certificate from this authority."""
    token_file: Path | None = None
    """A file of bearer tokens, one a line. A call must send one of them. ACTSERVE_TOKEN can hold a token instead."""

    max_message_mib: int = 32
    """The largest gRPC request, in MiB."""
    max_body_mib: int = 4
    """The largest HTTP body, in MiB. JSON takes far longer to read than protobuf, and other calls wait meanwhile."""
    max_memory_mib: int | None = None
    """The memory that a worker's calls may hold, in MiB. Default: 288, or more if the limits on requests are raised."""
    max_batch_rows: int = 65536
    """The most observations in one batch."""
    max_in_flight: int = 128
    """The most calls that a worker has in progress; more are refused. Small calls do not count."""
    max_streams: int = 4096
    """The most open streams on a worker."""
    cached_versions: int = 8
    """How many versions a worker keeps loaded besides the live ones and the canaries."""
    max_connection_age: float | None = None
    """Seconds after which a gRPC client is asked to reconnect, and so finds new replicas. Default: never."""
    drain: float = 0.5
    """Seconds between turning not-ready and taking no more calls, on SIGTERM."""
    grace: float = 8
    """Seconds that started calls then have to finish."""

    @property
    def memory_budget(self) -> int:
        """In bytes. The default has room for the largest request in all its forms, for every stream and every row."""
        default = max(
            288, 9 * self.max_message_mib, 72 * self.max_body_mib, self.max_streams // 32, self.max_batch_rows // 2048
        )
        return (self.max_memory_mib or default) * MIB

    def __post_init__(self) -> None:
        for field, (low, high) in _RANGES.items():
            value = getattr(self, field)
            if value is not None and not low <= value <= high:
                raise InvalidInput(f"--{field.replace('_', '-')} is {value}, but {low} to {high} fit")
        if (self.tls_cert is None) != (self.tls_key is None) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidInput("TLS needs both --tls-cert and --tls-key")
        if Path(self.models).is_file():
            raise InvalidInput(f"{self.models} is a file, but --models takes a folder of policies")
