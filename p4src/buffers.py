"""The socket buffers that a switch in software asks for, each way, and how to allow them."""

SERVER_BUFFER_BYTES = 32 << 20
SERVER_BUFFER_CURE = (
    f"sysctl -w net.core.rmem_max={SERVER_BUFFER_BYTES} net.core.wmem_max={SERVER_BUFFER_BYTES}"
)
