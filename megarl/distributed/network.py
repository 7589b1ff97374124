"""Chooses the network interface that a job's ranks listen on: loopback, or one between hosts.

gloo listens on the address of the host's name. On Debian and Ubuntu that is often 127.0.1.1,
which no other host can reach. NCCL skips loopback by itself.
"""

import ipaddress
import json
import os
import re
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from megarl.utils.errors import UserError

_CONNECT_TIMEOUT_S = 10


def may_span_hosts(size: int) -> bool:
    """Return whether the job's ranks may be on several hosts.

    They are not if one torchrun started them all, or if they did not meet through MASTER_ADDR.
    """
    has_master = "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
    return has_master and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) < size


def loopback_store(timeout: timedelta) -> dist.Store | None:
    """On rank 0, start the job's TCP store on loopback if MASTER_ADDR is a loopback address.

    torch's own store would listen on all interfaces. In any other case the result is None.
    """
    master = os.environ.get("MASTER_ADDR", "")
    is_first = int(os.environ["RANK"]) == 0
    if not is_first or not re.fullmatch(r"localhost|127\.[\d.]+|::1", master):
        return None
    family = socket.AF_INET6 if ":" in master else socket.AF_INET
    port = int(os.environ["MASTER_PORT"])
    size = int(os.environ["WORLD_SIZE"])
    listener = socket.create_server((master, port), family=family).detach()
    return dist.TCPStore(master, port, size, True, timeout, master_listen_fd=listener)


def listen_on_loopback() -> None:
    """Make gloo and NCCL listen on loopback, since a job on one host needs no network."""
    loopback = (name for name, found in _interfaces().items() if _is_loopback(found[0]))
    name = next(loopback, None)
    if name:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def route_to_master() -> tuple[str, str]:
    """Connect to the job's TCP store, and return this host's IP address and the master's."""
    master = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    try:
        with socket.create_connection((master, port), _CONNECT_TIMEOUT_S) as connection:
            return connection.getsockname()[0], connection.getpeername()[0]
    except OSError as error:
        raise UserError(
            f"{socket.gethostname()} cannot reach MASTER_ADDR={master} on port {port}: {error}. "
            "Give each torchrun --local-addr=ADDRESS, with an address or name of its host that "
            "the other hosts can reach."
        ) from None


def choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Set GLOO_SOCKET_IFNAME if it is needed, and check that the hosts can reach each other.

    All ranks call this together, before any gloo group exists.
    """
    own, master = route_to_master()
    is_on_master = own == master or _is_loopback(master)
    seen = _all_gather(store, "master", rank, size, None if is_on_master else master)
    if not any(seen):
        listen_on_loopback()
        return
    if is_on_master:  # it may know itself only as loopback, so it takes the others' word
        own = next(filter(None, seen))
    routed = next((name for name, found in _interfaces().items() if own in found), None)
    if routed and not os.environ.get("GLOO_SOCKET_IFNAME") and _is_loopback(_gloo_address()):
        os.environ["GLOO_SOCKET_IFNAME"] = routed
    os.environ.setdefault("VLLM_HOST_IP", own)  # vLLM's guess needs a route to the internet
    _check_ring(store, rank, size, routed)


def _check_ring(store: dist.Store, rank: int, size: int, routed: str | None) -> None:
    """Have each rank dial the next at gloo's address, and raise UserError if any cannot.

    gloo itself would wait for the job's timeout.
    """
    host = socket.gethostname()
    address = _gloo_address()
    if routed:
        fix = f"On {host} set GLOO_SOCKET_IFNAME={routed}, which reaches the job's other hosts."
    else:
        fix = f"On {host} set GLOO_SOCKET_IFNAME to one of {', '.join(_interfaces())}."
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as server:
        listeners = _all_gather(store, "listener", rank, size, (host, server.getsockname(), fix))
        peer, (peer_address, port, *_), peer_fix = listeners[(rank + 1) % size]
        failure = None
        try:
            socket.create_connection((peer_address, port), _CONNECT_TIMEOUT_S).close()
        except OSError as error:
            failure = f"{host} cannot reach {peer} at {peer_address}: {error}. {peer_fix}"
        failures = list(filter(None, _all_gather(store, "reached", rank, size, failure)))
        if failures:
            raise UserError("gloo cannot connect the job's hosts.\n" + "\n".join(failures[:4]))


def _gloo_address() -> str:
    """Return the address on which gloo will listen. Like gloo, fall back to loopback."""
    interfaces = _interfaces()
    names = os.environ.get("GLOO_SOCKET_IFNAME")
    if names:
        unknown = [name for name in names.split(",") if name not in interfaces]
        if unknown:
            known = ", ".join(f"{name} ({found[0]})" for name, found in interfaces.items())
            raise UserError(
                f"GLOO_SOCKET_IFNAME: {socket.gethostname()} has no interface {unknown[0]} with "
                f"an address. Unset it, or name one of {known}."
            )
        return interfaces[names.split(",")[0]][0]
    try:
        candidates = [str(info[4][0]) for info in socket.getaddrinfo(socket.gethostname(), None)]
    except socket.gaierror:
        candidates = []
    own = {address for found in interfaces.values() for address in found}
    return next((c for c in candidates if c in own or _is_loopback(c)), "127.0.0.1")


def _interfaces() -> dict[str, list[str]]:
    """Return each network interface's IP addresses, IPv4 first, without link-local IPv6 ones."""
    families = (socket.AF_INET, socket.AF_INET6)
    interfaces = {}
    for name, entries in psutil.net_if_addrs().items():
        found = [e.address for e in entries if e.family in families and "%" not in e.address]
        if found:
            interfaces[name] = found
    return interfaces


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _all_gather(store: dist.Store, topic: str, rank: int, size: int, value: Any) -> list[Any]:
    """Gather a JSON value from each rank through the TCP store, before any process group exists."""
    store.set(f"network/{topic}/{rank}", json.dumps(value))
    return [json.loads(v) for v in store.multi_get([f"network/{topic}/{r}" for r in range(size)])]
