"""A training that never lets its GPU rest. It ends at the step that the file `last` names.

A thread copies to and from the GPU all along, and the allocator's cache is emptied now and then.
With `graph` as its argument, each step is the replay of a CUDA graph.
"""

import itertools
import sys
import threading
import time
from pathlib import Path

from torch_common import DEVICE, print_weights, torch

WIDTH = 4096 if DEVICE == "cuda" else 64


def copy_about() -> None:
    data = torch.arange(WIDTH**2 // 4)
    with torch.cuda.stream(torch.cuda.Stream() if DEVICE == "cuda" else None):
        while not done.is_set():
            copies.append(torch.equal(data.to(DEVICE).cpu(), data))


def take_step() -> torch.Tensor:
    batch = torch.randn(WIDTH // 2, WIDTH, device=DEVICE)
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


layers = ((torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()) for _ in range(4))
model = torch.nn.Sequential(*itertools.chain(*layers)).to(DEVICE)
graph = torch.cuda.CUDAGraph() if "graph" in sys.argv and DEVICE == "cuda" else None
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, capturable=bool(graph))
if graph:
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        take_step()
    with torch.cuda.graph(graph):
        loss = take_step()
done, copies = threading.Event(), []
(copier := threading.Thread(target=copy_about, daemon=True)).start()
for step in itertools.count(1):
    if graph:
        graph.replay()
    else:
        loss = take_step()
    print(f"step {step} {loss.item().hex()} {time.monotonic()}\n", end="", flush=True)
    if step % 16 == 0:
        torch.cuda.empty_cache()
    if step >= int(Path("last").read_text()):
        break
done.set()
copier.join()
assert all(copies), "a copy came back changed"
print_weights(model)
