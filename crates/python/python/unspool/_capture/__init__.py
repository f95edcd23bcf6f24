"""Captures PyTorch code as an ONNX graph, by calling it once on tensors that have sizes and no content.

"The run" is always a later call of the finished model, which knows the sizes and the data that the capture does not.
Start reading at `driver`. From the bottom up:

- `graph` records ONNX nodes in nested blocks, and `sizes` ties PyTorch's symbolic numbers to its values. `origin` finds
  the user's line for each node and each error.
- `tensor` is what the user's code holds, with views and writes. `lowering` turns ATen's operators into nodes, and
  `dispatch` sends every other operator through `complexes`, `sampling` or PyTorch's decompositions until it gets there.
- `proxies` stand in variables and lists: a `Maybe` for what only some paths have set, and a `Segment` for a number of
  items that only the run knows. `lists` and `uncertain_keys` are Python's operations on containers that hold them.
- `heap` finds what a branch or a loop's body changes, and `forms` says what of that varies. `packing` puts it into the
  `slots` that an `If` or a `Loop` hands on. `control` builds those nodes, with `loop_nodes`, and `statements` decides
  which loops are unrolled instead.
- `rewrite` has malt, helped by `desugar`, turn `if`, `while` and `for` into calls of `operators`, and every call into
  one of `calls`. That rewrites the callee in turn, or takes its stand-in from `overloads`, `arithmetic`,
  `torch_functions` or `prelude`.
- `signature` names the inputs, `trace` captures one call, and `verify` compares the result with PyTorch.
"""
