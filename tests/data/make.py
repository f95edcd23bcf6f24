"""Writes the fixtures in this folder with PyTorch: random modules, inputs, and what PyTorch gives in float64."""

import os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

os.chdir(Path(__file__).parent)
torch.manual_seed(0)
torch.set_grad_enabled(False)
lengths = torch.tensor([2, 5, 1])
weights: dict[str, torch.Tensor] = {}
results = {"lengths": lengths}


def keep(name: str, module: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
    module = module.to(dtype).eval()
    weights.update({f"{name}.{key}": value.clone() for key, value in module.state_dict().items()})
    return module.double()


def given(name: str, *shape: int) -> torch.Tensor:
    results[name] = torch.randn(shape)
    return results[name].double()


x = given("input", 6, 3, 4)
recurrent = {
    "lstm": (nn.LSTM(4, 5, 2, bidirectional=True, dropout=0.5), torch.float32),
    "projected": (nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3), torch.float64),
    "gru": (nn.GRU(4, 5, 2, bias=False), torch.bfloat16),
    "tanh": (nn.RNN(4, 5), torch.float16),
    "relu": (nn.RNN(4, 5, bidirectional=True, nonlinearity="relu"), torch.float32),
}
for name, (module, dtype) in recurrent.items():
    count, is_lstm = module.num_layers * (1 + module.bidirectional), isinstance(module, nn.LSTM)
    h0 = given(f"{name}.h0", count, 3, module.proj_size or 5)
    state = (h0, given(f"{name}.c0", count, 3, 5)) if is_lstm else h0
    y, last = keep(name, module, dtype)(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
    results[f"{name}.output"] = pad_packed_sequence(y, total_length=6)[0]
    results.update({f"{name}.h_n": last[0], f"{name}.c_n": last[1]} if is_lstm else {f"{name}.h_n": last})

image, h, c = given("image", 2, 4, 7, 6), given("h", 3, 5), given("c", 3, 5)
batch_norm, layer_norm = nn.BatchNorm2d(4, eps=1e-3), nn.LayerNorm([7, 6])
for tensor in [*batch_norm.parameters(), *layer_norm.parameters(), *list(batch_norm.buffers())[:2]]:
    tensor.uniform_(0.5, 1.5)
results["batch_norm"] = keep("batch_norm", batch_norm)(image)
results["layer_norm"] = keep("layer_norm", layer_norm)(image)
results["conv2d"] = keep("conv2d", nn.Conv2d(4, 8, (3, 2), (2, 1), (1, 2), (1, 2), groups=2))(image)
results["conv1d"] = keep("conv1d", nn.Conv1d(7, 3, 3, padding=1, bias=False))(image[0, 0])
results["max_pool"] = nn.MaxPool2d(3, 2, 1)(image)
results["average_pool"] = nn.AvgPool2d((2, 3), padding=1)(image)
results["linear"] = keep("linear", nn.Linear(6, 2))(image)
results["embedding"] = keep("embedding", nn.Embedding(6, 2))(lengths)
results["lstm_cell.0"], results["lstm_cell.1"] = keep("lstm_cell", nn.LSTMCell(4, 5))(x[0], (h, c))
results["gru_cell"] = keep("gru_cell", nn.GRUCell(4, 5))(x[0], h)
results["rnn_cell"] = keep("rnn_cell", nn.RNNCell(4, 5, nonlinearity="relu"))(x[0], h)

save_file(weights, "modules.safetensors")
save_file({name: tensor.contiguous() for name, tensor in results.items()}, "results.safetensors")
# For the examples in the docs.
save_file(nn.LSTM(4, 8).state_dict(), "lstm.safetensors")
np.savez("batch.npz", input=results["input"].numpy(), lengths=lengths.numpy())
np.save("fortran.npy", np.asfortranarray(np.arange(24).reshape(2, 3, 4).astype(">u2")))
np.save("objects.npy", np.array([[1], [2, 3]], dtype=object))

rng = np.random.default_rng(0)
np.savez("examples.npz", *[rng.standard_normal((steps, 4), dtype=np.float32) for steps in (5, 1, 3)])
