"""A job on one host keeps its collectives off the network."""

import os
from unittest import mock

from megarl.distributed import network


def test_one_host_listens_on_loopback_unless_the_user_names_an_interface(monkeypatch):
    monkeypatch.setattr(network, "_interfaces", lambda: {"eth0": ["10.0.0.2"], "lo": ["127.0.0.1"]})
    for given in ({}, {"NCCL_SOCKET_IFNAME": "ib0"}):
        with mock.patch.dict(os.environ, given, clear=True):
            network.listen_on_loopback()
            assert os.environ == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | given
