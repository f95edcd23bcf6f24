"""Captures PyTorch code as an ONNX graph, by running it once on tensors that have sizes and no content.

From the bottom up:

- `graph` records ONNX nodes in nested blocks, and `sizes` ties PyTorch's symbolic numbers to its values.
- `tensor` is what the user's code holds, with views and writes. `lowering` turns ATen's operators into nodes, and
  `dispatch` sends every other operator through PyTorch's own decompositions until it gets there.
- `heap` finds what a branch or a loop's body changes, and `forms` turns that into the values that an `If` or a `Loop`
  hands on. `control` builds those nodes, with `loops`. A list whose length only the run knows holds a `standins.Run`.
- `rewrite` has malt turn `if`, `while` and `for` into calls of `operators`, and every call into one of `calls`, which
  rewrites the callee in turn, or takes its stand-in from `overloads`, `functions` or `prelude`.
- `trace` captures one call, and `verify` compares the result with PyTorch. `sampling` has both sides of random draws.
"""
