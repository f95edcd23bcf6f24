"""Writes the models of the browser's page, tests or benchmark: web_models.py page|tests|benchmark FOLDER

The weights are random, and the known results are ONNX Runtime's.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from cases import Arrays, save_arrays

rng = np.random.default_rng(0)

SILERO = Path("target/published/silero-vad/model.onnx")
LENGTHS = [9, 1, 40, 17, 3, 26, 12, 5]
GATES = {"LSTM": 4, "GRU": 3}
# Batch, steps, features and hidden size.
LAYER_SIZES = [(1, 100, 64, 128), (32, 64, 128, 128), (16, 25, 256, 256)]


def uniform(scale: float, *shape: int) -> np.ndarray:
    return rng.uniform(-scale, scale, shape).astype(np.float32)


def linear(name: str, inputs: int, outputs: int, gain: float = 1) -> Arrays:
    scale = gain * inputs**-0.5
    return {f"{name}_weight": uniform(scale, inputs, outputs), f"{name}_bias": uniform(scale, outputs)}


def recurrent(cell: str, features: int, hidden: int, directions: int = 1) -> Arrays:
    rows, scale = GATES[cell] * hidden, hidden**-0.5
    return {
        "cell_input": uniform(scale, directions, rows, features),
        "cell_hidden": uniform(scale, directions, rows, hidden),
        "cell_bias": uniform(scale, directions, 2 * rows),
    }


def build(text: str, weights: Arrays) -> bytes:
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString()


def tagger(vocabulary: int) -> tuple[bytes, bytes]:
    """The native benchmark's tagger: for one sentence, and for a padded batch."""
    weights = {
        "embedding": uniform(1, vocabulary, 128),
        **recurrent("LSTM", 128, 128, directions=2),
        **linear("middle", 256, 128),
        **linear("head", 128, 48),
    }
    layers = """
        embedded = Gather(embedding, {words})
        both = LSTM<hidden_size = 128, direction = "bidirectional">(
            embedded, cell_input, cell_hidden, cell_bias{lengths})
        beside = Transpose<perm = [0, 2, 1, 3]>(both)
        flat = Constant<value_ints = {flat}>()
        states = Reshape(beside, flat)
        product = MatMul(states, middle_weight)
        middle = Add(product, middle_bias)
        features = Relu(middle)
        raw = MatMul(features, head_weight)
        scores = Add(raw, head_bias)
        tags = LogSoftmax<axis = -1>(scores)
    """
    one = f"""tagger (int64[time] words) => (float[time, 48] tags) {{
        second = Constant<value_ints = [1]>()
        column = Unsqueeze(words, second)
        {layers.format(words="column", lengths="", flat=[0, 256])}
    }}"""
    padded = f"""tagger (int64[time, batch] words, int32[batch] lengths) => (float[time, batch, 48] tags) {{
        {layers.format(words="words", lengths=", lengths", flat=[0, 0, 256])}
    }}"""
    return build(one, weights), build(padded, weights)


def decoder() -> bytes:
    """Reads letters with a GRU, and then writes the likeliest letter until that is 0."""
    text = """decoder (int64[time] letters) => (int64[written] spelling) {
        second = Constant<value_ints = [1]>()
        leading = Constant<value_ints = [0, 1]>()
        column = Unsqueeze(letters, second)
        embedded = Gather(embedding, column)
        all, last = GRU<hidden_size = 32, linear_before_reset = 1>(embedded, cell_input, cell_hidden, cell_bias)
        summary = Squeeze(last, leading)
        most = Constant<value_int = 24>()
        start = Constant<value_int = 1>()
        end = Constant<value_int = 0>()
        yes = Constant<value = bool {1}>()
        final, final_letter, spelling = Loop(most, yes, summary, start) <
            body = step (int64 trip, bool going, float[32] state, int64 letter)
                => (bool goes_on, float[32] next, int64 chosen, int64 written) {
                seen = Gather(embedding, letter)
                product = MatMul(state, step_weight)
                mixed = Sum(product, step_bias, seen)
                next = Tanh(mixed)
                raw = MatMul(next, head_weight)
                scores = Add(raw, head_bias)
                chosen = ArgMax<keepdims = 0>(scores)
                written = Identity(chosen)
                goes_on = Greater(chosen, end)
            }>
    }"""
    weights = {"embedding": uniform(1, 12, 32), **recurrent("GRU", 32, 32)}
    return build(text, {**weights, **linear("step", 32, 32, gain=4), **linear("head", 32, 12)})


def min_gru() -> bytes:
    text = """min_gru (float[time, 64] steps) => (float[time, 128] states) {
        raw_gates = MatMul(steps, gate_weight)
        biased_gates = Add(raw_gates, gate_bias)
        gates = Sigmoid(biased_gates)
        raw_candidates = MatMul(steps, candidate_weight)
        candidates = Add(raw_candidates, candidate_bias)
        last, states = Scan(initial, gates, candidates) <num_scan_inputs = 2,
            body = step (float[128] state, float[128] gate, float[128] candidate)
                => (float[128] next, float[128] shown) {
                gap = Sub(candidate, state)
                change = Mul(gate, gap)
                next = Add(state, change)
                shown = Identity(next)
            }>
    }"""
    return build(text, {"initial": uniform(1, 128), **linear("gate", 64, 128), **linear("candidate", 64, 128)})


def layer(cell: str, features: int, hidden: int) -> bytes:
    variant = ", linear_before_reset = 1" if cell == "GRU" else ""
    text = f"""layer (float[time, batch, {features}] input) => (float[time, 1, batch, {hidden}] output) {{
        output = {cell}<hidden_size = {hidden}{variant}>(input, cell_input, cell_hidden, cell_bias)
    }}"""
    return build(text, recurrent(cell, features, hidden))


def counter(x: str, y: str, size: str) -> bytes:
    """Adds one to `x`, `count` times."""
    text = f"""counter (float["{size}"] "{x}", int64 count) => (float["{size}"] "{y}") {{
        "{y}" = Loop(count, "", "{x}") <
            body = step (int64 trip, bool going, float[?] before) => (bool goes_on, float[?] after) {{
                goes_on = Identity(going)
                after = Add(before, one)
            }}>
    }}"""
    return build(text, {"one": np.array(1, np.float32)})


def write_sample(folder: Path, name: str, model: bytes, examples: list[np.ndarray]) -> None:
    """A model of one input and one output, with the result of each example alone."""
    session = onnxruntime.InferenceSession(model)
    results = [session.run(None, {session.get_inputs()[0].name: example})[0] for example in examples]
    assert len({len(result) for result in results}) > 2, f"the results of {name} are too alike to test batching"
    (folder / f"{name}.onnx").write_bytes(model)
    for kind, arrays in [("inputs", examples), ("expected", results)]:
        save_arrays(folder / f"{name}-{kind}.npz", {str(number): array for number, array in enumerate(arrays)})


def for_page(folder: Path) -> None:
    write_sample(folder, "tagger", tagger(1000)[0], [rng.integers(0, 1000, length) for length in LENGTHS])
    write_sample(folder, "decoder", decoder(), [rng.integers(1, 12, length) for length in LENGTHS])
    write_sample(folder, "min-gru", min_gru(), [uniform(1, 5 * length, 64) for length in LENGTHS])


def voice(pitch: float, chunks: int) -> np.ndarray:
    """Noise, and from halfway on a vowel of sorts, at 16 kHz."""
    time = np.arange(576 * chunks) / 16_000
    phase = 2 * np.pi * pitch * (time + 0.3 * time**2)
    loudness = [sum(np.exp(-(((n * pitch - peak) / 150) ** 2)) for peak in (700, 1200, 2600)) for n in range(1, 30)]
    vowel = sum(size * np.sin(n * phase) for n, size in enumerate(loudness, 1))
    sound = 0.1 * vowel * (time > time[-1] / 2) + rng.normal(0, 0.002, time.shape)
    return sound.astype(np.float32).reshape(chunks, 1, 576)


def for_tests(folder: Path) -> None:
    (folder / "counter.onnx").write_bytes(counter("x", "y", "n"))
    (folder / "markup.onnx").write_bytes(counter("<img src=x>", "<b>y</b>", "<i>n</i>"))
    np.savez_compressed(folder / "compressed.npz", half=np.array([[1.5, -6e-8]], np.float16), flag=np.array(True))
    session = onnxruntime.InferenceSession(SILERO)
    arrays: dict[str, np.ndarray] = {}
    for number, chunks in enumerate([voice(120, 16), voice(210, 10)]):
        state, probabilities = np.zeros((2, 1, 128), np.float32), []
        for chunk in chunks:
            probability, state = session.run(None, {"input": chunk, "state": state, "sr": np.array(16_000)})
            probabilities.append(probability.item())
        arrays |= {f"sound{number}": chunks, f"speech{number}": np.array(probabilities, np.float32)}
    save_arrays(folder / "voices.npz", arrays)


def for_benchmark(folder: Path) -> None:
    for name, model in zip(["tagger", "tagger-padded"], tagger(10_000), strict=True):
        (folder / f"{name}.onnx").write_bytes(model)
    for cell in GATES:
        for sizes in LAYER_SIZES:
            (folder / f"{cell} {','.join(map(str, sizes))}.onnx").write_bytes(layer(cell, *sizes[2:]))


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    target = Path(sys.argv[2])
    target.mkdir(parents=True, exist_ok=True)
    {"page": for_page, "tests": for_tests, "benchmark": for_benchmark}[sys.argv[1]](target)
