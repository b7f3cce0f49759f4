"""Runs networks. A network is a graph of ONNX operators, and `engines.py` chooses one of three engines for it:

- `on_onnxruntime.py` is the one for a CPU, since it is fast there and keeps torch out of the base install.
- `on_torch.py` is the one for a GPU, since torch can be held to deterministic kernels there.
- `portable/` is slower than both, but gives the same bits on any processor.

The last two interpret the graph with the table in `operators.py`. Each adds its own version of the operators that
round, such as products and `exp`, because that is where they must differ. On a CPU, `incremental.py` takes over the
convolutions of an image, and hands the engine only the parts that have changed.

A network that is someone's Python code has no graph, so it is called as it is: a library's model by `TorchNetwork`,
and the user's own by `python/network.py`, which cannot assume that its outputs are float tensors.
"""
