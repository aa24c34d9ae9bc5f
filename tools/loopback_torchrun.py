"""torchrun itself, with its store listening on loopback only. Left alone, it listens on every interface.

python -m tools.loopback_torchrun --nproc-per-node 2 cli.py train
"""

import functools
import os
import socket
import sys

import torch.distributed.run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    static_tcp_rendezvous.TCPStore = functools.partial(
        static_tcp_rendezvous.TCPStore, master_listen_fd=listener.detach()
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.run.main(["--master-addr", "127.0.0.1", "--master-port", str(port), *sys.argv[1:]])
