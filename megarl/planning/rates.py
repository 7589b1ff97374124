"""Holds the speeds that modelled times assume: those of H100 SXM GPUs, with a 400 Gb/s link each.

They are typical of well-tuned kernels, and were not measured for megarl.
"""

# In FLOP/s.
PEAK = 989e12  # the data sheet's, for bfloat16. MFU refers to it
GEMM = 680e12
GROUPED_GEMM = 550e12
FLOAT32_GEMM = 45e12
ATTENTION = 330e12  # FlashAttention 2

# In bytes a second, for each GPU.
MEMORY = 2.6e12
NVLINK = 300e9
NETWORK = 45e9
HOST_LINK = 25e9  # PCIe, while all of a node's GPUs use it

# In seconds.
SHORTEST_KERNEL = 2.5e-6
SHORTEST_COLLECTIVE = 1e-5


def collective_seconds(size: float, ranks: int, nodes: int) -> float:
    """Model an all-gather or a reduce-scatter. An all-reduce takes twice as long.

    Args:
        size: the bytes of the larger of a rank's input and output.
        nodes: how many nodes the `ranks` are spread over.
    """
    if ranks == 1:
        return 0.0
    # A ring uses the network links of all of a node's ranks.
    link = NVLINK if nodes == 1 else min(NETWORK * ranks / nodes, NVLINK)
    return size * (ranks - 1) / ranks / link + SHORTEST_COLLECTIVE


def all_to_all_seconds(size: float, ranks: int, nodes: int) -> float:
    """Model an all-to-all, in which all that a rank sends to other nodes passes its own link."""
    across_nodes = size * (nodes - 1) / nodes / NETWORK
    return max(collective_seconds(size, ranks, nodes=1), across_nodes)
