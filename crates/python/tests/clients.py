"""Prints what published packages answer, as JSON: clients.py onnxruntime|unspool"""

import json
import os
import sys
from unittest import mock

import numpy as np

if sys.argv[1] == "unspool":
    import unspool.onnxruntime

    sys.modules["onnxruntime"] = unspool.onnxruntime
# faster-whisper imports these for its recogniser, and its VAD uses none.
sys.modules.update({name: mock.Mock() for name in ("av", "ctranslate2", "huggingface_hub", "tokenizers")})
os.environ.update(PYTHAINLP_OFFLINE="1", PYTHAINLP_READ_ONLY="1")


def hum() -> np.ndarray:
    """Something like vowels, between two silences."""
    time = np.arange(512 * 48) / 16_000
    pitch = 120 + 18 * np.sin(2 * np.pi * 1.3 * time)
    phase, sway = 2 * np.pi * pitch.cumsum() / 16_000, np.sin(2 * np.pi * 4 * time)
    voice = np.zeros_like(time)
    for harmonic in range(1, 30):
        for formant in 550 + 250 * sway, 1500 - 500 * sway, 2600:
            voice += np.sin(harmonic * phase) / harmonic / (1 + ((harmonic * pitch - formant) / 80) ** 2)
    noise = np.random.default_rng(0).normal(0, 0.003, len(time))
    return (0.5 * voice * (abs(time - 0.75) < 0.45) + noise).astype("float32")


def silero() -> dict[str, object]:
    import silero_vad
    import torch

    model, audio = silero_vad.load_silero_vad(onnx=True), torch.from_numpy(hum())
    spans = silero_vad.get_speech_timestamps(audio, model, min_speech_duration_ms=30)
    return {"silero": model.audio_forward(audio, 16_000)[0].tolist(), "silero spans": str(spans)}


def whisper() -> dict[str, object]:
    from faster_whisper import vad

    return {
        "whisper": vad.get_vad_model()(hum()).ravel().tolist(),
        "whisper spans": str(vad.get_speech_timestamps(hum())),
    }


def captchas() -> dict[str, object]:
    import ddddocr
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (110, 40), "white")
    ImageDraw.Draw(image).text((8, 2), "k7w3", "black", font_size=32)
    return {
        f"ddddocr {beta=}": ddddocr.DdddOcr(beta=beta, show_ad=False).classification(image) for beta in (False, True)
    }


def hebrew() -> dict[str, object]:
    from nakdimon import config, predict

    return {"nakdimon": predict.predict("שלום עולם", config.MAIN_MODEL, maxlen=40)}


def thai() -> dict[str, object]:
    from pythainlp.transliterate import romanize

    return {"thai2rom": " ".join(romanize(word, engine="thai2rom_onnx") for word in ("แมว", "กรุงเทพมหานคร"))}


print(json.dumps(silero() | whisper() | captchas() | hebrew() | thai()))
