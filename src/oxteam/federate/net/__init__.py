"""gRPC over TLS between the coordinator and each party, carrying data only."""

from collections.abc import Callable

from oxteam.report.progress import Progress
from oxteam.timeouts import TIMEOUTS

SERVICE = "oxteam.Federation"
SECRET_HEADER = "oxteam-invite"


def channel_options() -> list[tuple[str, int]]:
    """For both ends. Pings find a peer that has vanished or frozen, even while both ends compute."""
    ping, silence = round(1000 * TIMEOUTS.party_ping), round(1000 * TIMEOUTS.party_silence)
    return [
        ("grpc.keepalive_time_ms", ping),
        ("grpc.keepalive_timeout_ms", silence),
        ("grpc.http2.ping_timeout_ms", silence),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", ping // 2),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def printable(text: str) -> str:
    """Text from a peer, made safe for a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


def status_printer(progress: bool) -> Callable[[str], None]:
    """Prints lines that may quote a peer, if `progress` is wanted."""
    printer = Progress(progress)
    return lambda text: printer.status(printable(text))
